"""Training's Triton kernels. Importing this package imports Triton.

torch has no kernel for RoPE, SwiGLU or a softmax with a soft cap, and its RMSNorm takes one type and no residual.
`torch.compile` would fuse them, but it takes a minute to start and checks its guards on each of a step's 400 calls.

The kernels compute in fp32 and let infinity and NaN through. Widths are compile-time constants and the number of tokens
is not, so one trial covers all calls of a model. Tensors must be `dense`, unless a function says otherwise.
"""

from atoll.kernels.cuda.triton_kernels import adamw8bit, dequantize, norm, rope, softmax, swiglu

__all__ = ["adamw8bit", "dequantize", "norm", "rope", "softmax", "swiglu"]
