# mypy: allow-untyped-defs
"""RoPE of the queries and the keys, and a copy of the values, in one launch.

So forward takes the three out of one matmul's output, and backward puts their gradients into one matmul's input.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.cuda.checks import empty_output

_TILE_PAIRS = 1024


def rotate(qkv: Sequence[Tensor], cos: Tensor, sin: Tensor, is_backward: bool) -> Sequence[Tensor]:
    """As `Backend.rope_qkv`. The inputs need only aligned rows."""
    q, k, v = qkv
    num_tokens, num_queries, head_size = q.shape
    heads = [num_queries, k.shape[1], v.shape[1]]
    outputs: Sequence[Tensor]
    if is_backward:
        outputs = empty_output((num_tokens, sum(heads), head_size), q.dtype, q.device).split(heads, 1)
    else:
        outputs = [empty_output(x.shape, x.dtype, x.device) for x in qkv]
    block = 1 << (head_size // 2 - 1).bit_length()
    rows = max(1, _TILE_PAIRS // block)
    _rope_qkv[(-(-num_tokens * max(heads) // rows), 3)](
        *qkv,
        *outputs,
        cos,
        sin,
        num_tokens,
        *(stride for x in qkv for stride in x.stride()[:2]),
        cos.stride(0),
        sin.stride(0),
        *heads,
        HALF=head_size // 2,
        BLOCK=block,
        ROWS=rows,
        IS_BACKWARD=is_backward,
    )
    return outputs


@triton.jit(do_not_specialize=["num_tokens"])
def _rope_qkv(
    q_ptr,
    k_ptr,
    v_ptr,
    q_out_ptr,
    k_out_ptr,
    v_out_ptr,
    cos_ptr,
    sin_ptr,
    num_tokens,
    Q_TOKEN_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    K_TOKEN_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    V_TOKEN_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    COS_STRIDE: tl.constexpr,
    SIN_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
):
    # A row is one head of one token.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    for part in tl.static_range(3):
        if tl.program_id(1) == part:
            x_ptr = q_ptr if part == 0 else k_ptr if part == 1 else v_ptr
            y_ptr = q_out_ptr if part == 0 else k_out_ptr if part == 1 else v_out_ptr
            num_heads = Q_HEADS if part == 0 else K_HEADS if part == 1 else V_HEADS
            token_stride = Q_TOKEN_STRIDE if part == 0 else K_TOKEN_STRIDE if part == 1 else V_TOKEN_STRIDE
            head_stride = Q_HEAD_STRIDE if part == 0 else K_HEAD_STRIDE if part == 1 else V_HEAD_STRIDE
            tokens = rows // num_heads
            heads = rows % num_heads
            mask = (tokens < num_tokens) & (columns < HALF)
            sources = x_ptr + tokens * token_stride + heads * head_stride + columns
            first = tl.load(sources, mask, other=0.0).to(tl.float32)
            second = tl.load(sources + HALF, mask, other=0.0).to(tl.float32)
            if part < 2:
                cosines = cos_ptr + tokens * COS_STRIDE + columns
                sin = tl.load(sin_ptr + tokens * SIN_STRIDE + columns, mask, other=0.0).to(tl.float32)
                if IS_BACKWARD:
                    sin = -sin
                rotated = first * tl.load(cosines, mask, other=0.0).to(tl.float32) - second * sin
                second = second * tl.load(cosines + HALF, mask, other=0.0).to(tl.float32) + first * sin
                first = rotated
            output_heads = Q_HEADS + K_HEADS + V_HEADS if IS_BACKWARD else num_heads
            targets = y_ptr + (tokens * output_heads + heads) * (2 * HALF) + columns
            tl.store(targets, first.to(y_ptr.dtype.element_ty), mask)
            tl.store(targets + HALF, second.to(y_ptr.dtype.element_ty), mask)
