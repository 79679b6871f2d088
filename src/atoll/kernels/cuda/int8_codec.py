# mypy: allow-untyped-defs
"""The int8 codec in one launch each way, whatever the tensor's size, and with no temporaries.

torch has no kernel for block-wise quantization. `torch.compile` takes tens of seconds at its first call, which would
fall within an exchange that other islands wait for.

A payload is a run of chunks of `chunk_blocks` blocks. Each chunk holds its blocks' fp32 scales, and then their codes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCKS_PER_PROGRAM = 16
_NUM_WARPS = 8


def encode(values: Tensor, payload: Tensor, block: int, chunk_blocks: int) -> None:
    """Fill `payload`. Both tensors are flat and contiguous."""
    _encode_int8[_grid(values, block)](
        values,
        payload.view(torch.float32),
        payload.view(torch.int8),
        len(values),
        BLOCK=block,
        CHUNK_BLOCKS=chunk_blocks,
        ROWS=_BLOCKS_PER_PROGRAM,
        num_warps=_NUM_WARPS,
        enable_fp_fusion=False,  # A fused multiply-add would round some values to another code than a CPU does.
    )


def add_decoded(target: Tensor, payload: Tensor, factor: float, block: int, chunk_blocks: int) -> None:
    """Add the payload's values, times `factor`, to `target`."""
    _add_int8[_grid(target, block)](
        target,
        payload.view(torch.float32),
        payload.view(torch.int8),
        len(target),
        float(factor),
        BLOCK=block,
        CHUNK_BLOCKS=chunk_blocks,
        ROWS=_BLOCKS_PER_PROGRAM,
        num_warps=_NUM_WARPS,
    )


def _grid(values: Tensor, block: int) -> tuple[int]:
    return (triton.cdiv(len(values), block * _BLOCKS_PER_PROGRAM),)


@triton.jit
def _locate(size, BLOCK: tl.constexpr, CHUNK_BLOCKS: tl.constexpr, ROWS: tl.constexpr):
    """For this program's blocks: the offsets of their values, scales and codes, and whether each block exists."""
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    num_blocks = (size + BLOCK - 1) // BLOCK
    in_chunk = block % CHUNK_BLOCKS
    first = block - in_chunk
    chunk_start = first * (4 + BLOCK)
    codes_start = chunk_start + 4 * tl.minimum(num_blocks - first, CHUNK_BLOCKS)
    code_offsets = codes_start + in_chunk * BLOCK + columns
    return block * BLOCK + columns, chunk_start // 4 + in_chunk, code_offsets, block < num_blocks


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["values", "scales", "codes"])
def _encode_int8(
    values, scales, codes, size: tl.int64, BLOCK: tl.constexpr, CHUNK_BLOCKS: tl.constexpr, ROWS: tl.constexpr
):
    value_offsets, scale_offsets, code_offsets, exists = _locate(size, BLOCK, CHUNK_BLOCKS, ROWS)
    x = tl.load(values + value_offsets, mask=value_offsets < size, other=0.0).to(tl.float32)
    # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale. 2**23 is fp32's tiny.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)[:, None]
    scale = tl.maximum(largest, 0x800000).to(tl.float32, bitcast=True)
    scaled = tl.div_rn(x, tl.broadcast_to(scale, (ROWS, BLOCK))) * 127.0
    # Beside 1.5 x 2**23, a sum is rounded to the nearest even integer, which its lowest bits then hold.
    rounded = (scaled + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(scales + scale_offsets, scale, mask=exists)
    tl.store(codes + code_offsets, rounded.to(tl.int8), mask=exists)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["target", "scales", "codes"])
def _add_int8(
    target, scales, codes, size: tl.int64, factor, BLOCK: tl.constexpr, CHUNK_BLOCKS: tl.constexpr, ROWS: tl.constexpr
):
    value_offsets, scale_offsets, code_offsets, exists = _locate(size, BLOCK, CHUNK_BLOCKS, ROWS)
    is_value = value_offsets < size
    scale = tl.load(scales + scale_offsets, mask=exists, other=0.0)
    decoded = tl.load(codes + code_offsets, mask=is_value, other=0).to(tl.float32) / 127.0 * scale
    total = tl.load(target + value_offsets, mask=is_value, other=0.0).to(tl.float32) + factor * decoded
    tl.store(target + value_offsets, total.to(target.dtype.element_ty), mask=is_value)
