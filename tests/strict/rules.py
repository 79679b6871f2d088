"""Where CUDA's kernels differ from the CPU's: what they refuse, when they sync, and how many launches they take.

The tables are keyed by op name, without overload. Their functions take the op's arguments.
"""

import math

import torch

from strict.races import is_dense
from strict.settings import settings

INDEXING = {"index", "_index_put_impl_"}
"""Their indices may be on the CPU."""
TAKE_CPU_SCALARS = {
    "fill_",
    "masked_fill_",
    "index_fill_",
    "where",
    "_index_put_impl_",
    "_fused_adam_",
    "_fused_adamw_",
}
"""Besides pointwise ops, these take a CPU tensor of no dimensions."""

_CHUNK_ELEMENTS = 65536
_CHUNKS_PER_LAUNCH = 320
_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)
"""By the number of lists."""
_SMALL_SORT = 4096
_SMALL_EMBEDDING_BACKWARD = 3072
_TENSORS_PER_CAT = 64


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_matmul(*args, **_):
    operand = [arg for arg in args if isinstance(arg, torch.Tensor)][-1]
    if settings().kind == "cuda":
        is_float = operand.is_floating_point() or operand.is_complex()
        require(is_float, f"\"addmm_cuda\" not implemented for '{operand.dtype}'")
        check_bfloat16(operand.dtype)


def check_bfloat16(dtype):
    if dtype == torch.bfloat16 and not settings().is_ampere_or_newer:
        raise RuntimeError("bfloat16 arithmetic requires compute capability 8.0 or higher")


def _check_int_mm(left, right, **_):
    require(len(left) > 16, f"self.size(0) needs to be greater than 16, but got {len(left)}")
    for name, size in (("self.size(1)", left.shape[1]), ("mat2.size(1)", right.shape[1])):
        require(size > 0 and size % 8 == 0, f"{name} needs to be greater than 0 and a multiple of 8, but got {size}")


def have_one_layout(lists, across_dtypes=False):
    """Whether CUDA's kernels for lists of tensors can take these."""
    for tensors in lists:
        dtype = (tensors if across_dtypes else lists[0])[0].dtype
        for tensor, first in zip(tensors, lists[0], strict=True):
            same_order = tensor.stride() == first.stride() or (tensor.is_contiguous() and first.is_contiguous())
            if tensor.dtype != dtype or tensor.shape != first.shape or not same_order or not is_dense(tensor):
                return False
    return True


def _check_fused_adam(weights, gradients, averages, squares, _maxima, steps, *, grad_scale=None, found_inf=None, **_):
    require(
        have_one_layout([weights, gradients, averages, squares]),
        "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout",
    )
    scalars = [tensor for tensor in (*steps, grad_scale, found_inf) if tensor is not None]
    require(not any(tensor.is_cpu for tensor in scalars), "state_steps, grad_scale and found_inf must be on the GPU")
    require(all(tensor.dtype == torch.float32 for tensor in scalars), "The scalars of fused Adam must be float32")
    require(settings().kind == "cuda" or grad_scale is None, "Fused Adam on MPS ignores grad_scale in torch 2.11")


def _check_unscale(gradients, *_):
    has_bfloat16 = any(gradient.dtype == torch.bfloat16 for gradient in gradients)
    require(not has_bfloat16, "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'")


CHECKS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_", "dot"), check_matmul),
    "_int_mm": _check_int_mm,
    "_fused_adam_": _check_fused_adam,
    "_fused_adamw_": _check_fused_adam,
    "_amp_foreach_non_finite_check_and_unscale_": _check_unscale,
}


def _index_sync(_tensor, indices, **_):
    given = [index for index in indices if index is not None]
    if any(index.is_cpu for index in given):
        return "CPU index"
    return "mask" if any(index.dtype in (torch.bool, torch.uint8) for index in given) else None


def _index_put_sync(tensor, indices, values, accumulate=False, *_):
    given = [index for index in indices if index is not None]
    is_one_mask = len(given) == 1 and given[0].dtype == torch.bool and not given[0].is_cpu
    if values.is_cpu and is_one_mask and not accumulate:
        return None  # It becomes masked_fill_.
    return _index_sync(tensor, indices) or ("upload" if values.is_cpu else None)


def _fill_value_sync(*args):
    return "item" if isinstance(args[-1], torch.Tensor) and not args[-1].is_cpu else None


def _always(cause):
    return lambda *_, **__: cause


SYNCS = {
    **{
        name: _always(name) for name in ("nonzero", "masked_select", "equal", "bincount", "_linalg_svd", "_linalg_eigh")
    },
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), _always("unique")),
    "_local_scalar_dense": _always("item"),
    "index": _index_sync,
    "_index_put_impl_": _index_put_sync,
    "masked_fill_": _fill_value_sync,
    "index_fill_": _fill_value_sync,
    "repeat_interleave": lambda _, output_size=None: "repeat_interleave" if output_size is None else None,
    "histc": lambda _, bins=100, low=0, high=0, **__: "histc" if low == high else None,
}
"""The cause of the op's sync, or None if these arguments need none."""


def multi_tensor_launches(*args, **_):
    """A launch has room for the addresses of so many tensors and chunks. These are the limits before CUDA 13."""
    lists = tensor_lists(args)[: len(_TENSORS_PER_LAUNCH)]
    num_chunks = sum(math.ceil(tensor.numel() / _CHUNK_ELEMENTS) for tensor in lists[0])
    return math.ceil(max(len(lists[0]) / _TENSORS_PER_LAUNCH[len(lists) - 1], num_chunks / _CHUNKS_PER_LAUNCH))


def tensor_lists(args):
    return [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]


def _addmm_launches(bias, *_, beta=1, out=None, **__):
    """cuBLASLt adds a vector in its epilogue. A matrix is first copied to the output."""
    return 1 if bias.ndim == 1 or beta == 0 or out is bias else 2


def _flash_backward_launches(head_dim):
    """Three kernels, and two sums over the query heads that share a key head."""
    return lambda _, query, key, *args, **kwargs: 3 if query.shape[head_dim] == key.shape[head_dim] else 5


LAUNCHES = {
    **dict.fromkeys(("resize_", "_local_scalar_dense"), 0),
    **dict.fromkeys(("index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"), 2),
    **dict.fromkeys(("_fused_adam_", "_fused_adamw_"), lambda *args, **_: multi_tensor_launches(*args[:5])),
    "_amp_foreach_non_finite_check_and_unscale_": multi_tensor_launches,
    "_foreach_norm": lambda *args, **_: multi_tensor_launches(*args) + 2,
    "addmm": _addmm_launches,
    "cat": lambda tensors, *_, **__: math.ceil(len(tensors) / _TENSORS_PER_CAT),
    "sort": lambda tensor, dim=-1, **_: 3 if tensor.ndim == 0 or tensor.shape[dim] <= _SMALL_SORT else 10,
    "topk": 2,
    "nonzero": 3,
    "multinomial": 10,
    "_index_put_impl_": lambda _, indices, values, accumulate=False, *__: 10 if accumulate else 1,
    "embedding_dense_backward": lambda _, indices, *__: 2 if indices.numel() <= _SMALL_EMBEDDING_BACKWARD else 15,
    "_grouped_mm": 2,
    "_fused_rms_norm_backward": lambda *args: sum(args[-1]),
    "_flash_attention_backward": _flash_backward_launches(-2),
    "_scaled_dot_product_flash_attention_backward": _flash_backward_launches(1),
    **dict.fromkeys(("_efficient_attention_backward", "_scaled_dot_product_efficient_attention_backward"), 3),
}
"""For ops that are not one launch. Those that rest on CUB, whose launches depend on the sizes, are estimates."""
