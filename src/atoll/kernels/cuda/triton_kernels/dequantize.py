# mypy: allow-untyped-defs
"""Expands quantized weights in one launch, where torch's unpacking takes 10 to 30 and writes fp32 between them.

The layouts are those of `kernels/quantized/block_types.py`. Blocks are read by the byte, so they need no alignment.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.cuda.checks import empty_output
from atoll.kernels.quantized.block_types import IQ4_LEVELS, MXFP4_LEVELS, NF4_LEVELS, BlockType
from atoll.kernels.quantized.int4 import GROUP_SIZE, TILE_ROWS, Int4Matrix

_RUN = 16
"""In every type, so many weights in a row share their scale."""
_RUNS_PER_PROGRAM = 128
_GROUPS_PER_PROGRAM = 8
_LEVELS = {"IQ4_NL": IQ4_LEVELS, "IQ4_XS": IQ4_LEVELS, "MXFP4": MXFP4_LEVELS, "NF4": NF4_LEVELS}


def dequantize(blocks: Tensor, block_type: BlockType, out: Tensor) -> None:
    """Both tensors are contiguous."""
    num_runs = out.numel() // _RUN
    _dequantize[(triton.cdiv(num_runs, _RUNS_PER_PROGRAM),)](
        blocks,
        _levels(block_type.name, blocks.device),
        out,
        num_runs,
        TYPE=block_type.name,
        SIZE=block_type.size,
        BYTES=block_type.num_bytes,
        RUN=_RUN,
        RUNS=_RUNS_PER_PROGRAM,
        num_warps=8,
    )


def expand_int4(matrix: Int4Matrix, rows: slice) -> Tensor:
    """From the layout that torch's int4 matmul has on CUDA."""
    num_groups, num_outputs, _ = matrix.scales.shape
    out = empty_output((rows.stop - rows.start, num_groups * GROUP_SIZE), matrix.scales.dtype, matrix.scales.device)
    _expand_int4[len(out) // TILE_ROWS, triton.cdiv(num_groups, _GROUPS_PER_PROGRAM)](
        matrix.codes,
        matrix.scales,
        out,
        rows.start,
        num_outputs,
        NUM_GROUPS=num_groups,
        LANE_WORDS=matrix.codes.shape[3],
        GROUPS=_GROUPS_PER_PROGRAM,
        num_warps=8,
    )
    return out


@cache
def _levels(name: str, device: torch.device) -> Tensor | None:
    with torch.inference_mode(False):
        if name == "FP8":  # Before sm_89, Triton has no such type.
            return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)
        return torch.tensor(_LEVELS[name], dtype=torch.float32).to(device) if name in _LEVELS else None


@triton.jit
def _byte(data):
    return tl.load(data).to(tl.int32)


@triton.jit
def _signed(data):
    return (_byte(data) ^ 128) - 128


@triton.jit
def _half(data):
    return (_byte(data) | _byte(data + 1) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _float(data):
    bits = _byte(data) | _byte(data + 1) << 8 | _byte(data + 2) << 16 | _byte(data + 3) << 24
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _field(data, index, BITS: tl.constexpr, RUN: tl.constexpr):
    """Each `RUN` of bytes gives its lowest `BITS` bits first, then the next, and so on."""
    byte = _byte(data + index // (RUN * 8 // BITS) * RUN + index % RUN)
    return (byte >> (index // RUN % (8 // BITS) * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _k_values(block, group, codes):
    """Of Q4_K and Q5_K. The last four groups have the high bits of their factors in the bytes of the first four."""
    scale_bits = _byte(block + 4 + group % 4)
    minimum_bits = _byte(block + 8 + group % 4)
    low_bits = _byte(block + 12 + group % 4)
    scale = tl.where(group < 4, scale_bits & 63, low_bits & 15 | scale_bits >> 6 << 4)
    minimum = tl.where(group < 4, minimum_bits & 63, low_bits >> 4 | minimum_bits >> 6 << 4)
    return codes * (_half(block) * scale) - _half(block + 2) * minimum


@triton.jit(do_not_specialize=["num_runs"], do_not_specialize_on_alignment=["blocks"])
def _dequantize(
    blocks,
    levels,
    out,
    num_runs,
    TYPE: tl.constexpr,
    SIZE: tl.constexpr,
    BYTES: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
):
    runs = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    columns = tl.arange(0, RUN)[None, :]
    read = tl.minimum(runs, num_runs - 1)  # Runs past the end read the last one, so that no load needs a mask.
    block = blocks + read // (SIZE // RUN) * BYTES
    run = (read % (SIZE // RUN)).to(tl.int32)
    index = run * RUN + columns
    if TYPE == "Q4_0":
        values = (_field(block + 2, index, 4, 16) - 8) * _half(block)
    elif TYPE == "Q4_1":
        values = _field(block + 4, index, 4, 16) * _half(block) + _half(block + 2)
    elif TYPE == "Q5_0":
        values = ((_field(block + 6, index, 4, 16) | _field(block + 2, index, 1, 1) << 4) - 16) * _half(block)
    elif TYPE == "Q5_1":
        codes = _field(block + 8, index, 4, 16) | _field(block + 4, index, 1, 1) << 4
        values = codes * _half(block) + _half(block + 2)
    elif TYPE == "Q8_0":
        values = _signed(block + 2 + index) * _half(block)
    elif TYPE == "Q2_K":
        factors = _byte(block + run)
        scale = _half(block + 80) * (factors & 15)
        values = _field(block + 16, index, 2, 32) * scale - _half(block + 82) * (factors >> 4)
    elif TYPE == "Q3_K":
        codes = _field(block + 32, index, 2, 32) | _field(block, index, 1, 32) << 2
        factors = _field(block + 96, run, 4, 8) | _field(block + 104, run, 2, 4) << 4
        values = (codes - 4) * (_half(block + 108) * (factors - 32))
    elif TYPE == "Q4_K":
        values = _k_values(block, run // 2, _field(block + 16, index, 4, 32))
    elif TYPE == "Q5_K":
        values = _k_values(block, run // 2, _field(block + 48, index, 4, 32) | _field(block + 16, index, 1, 32) << 4)
    elif TYPE == "Q6_K":
        codes = _field(block, index, 4, 64) | _field(block + 128, index, 2, 32) << 4
        values = (codes - 32) * (_half(block + 208) * _signed(block + 192 + run))
    elif TYPE == "IQ4_NL":
        values = tl.load(levels + _field(block + 2, index, 4, 16)) * _half(block)
    elif TYPE == "IQ4_XS":
        factors = _field(block + 4, run // 2, 4, 1) | _field(block + 2, run // 2, 2, 1) << 4
        values = tl.load(levels + _field(block + 8, index, 4, 16)) * (_half(block) * (factors - 32))
    elif TYPE == "MXFP4":
        power = (_byte(block) << 23).to(tl.float32, bitcast=True)
        values = tl.load(levels + _field(block + 1, index, 4, 16)) * (0.5 * power)
    elif TYPE == "NF4":
        values = tl.load(levels + _field(block + 4, index, 4, 16)) * _float(block)
    else:
        tl.static_assert(TYPE == "FP8")
        values = tl.load(levels + _byte(block + 4 + index)) * _float(block)
    tl.store(out + runs * RUN + columns, values.to(out.dtype.element_ty), runs < num_runs)


@triton.jit(do_not_specialize=["first_row", "num_outputs"], do_not_specialize_on_alignment=["codes", "scales"])
def _expand_int4(
    codes, scales, out, first_row, num_outputs, NUM_GROUPS: tl.constexpr, LANE_WORDS: tl.constexpr, GROUPS: tl.constexpr
):
    """A tile of 8 rows is spread over a warp's 32 lanes. A lane's word has a pair of codes from each 8 of a group."""
    places = tl.arange(0, 8 * GROUPS)[:, None]
    out_rows = tl.program_id(0).to(tl.int64) * 8 + places // GROUPS
    out_groups = tl.program_id(1) * GROUPS + places % GROUPS
    columns = tl.arange(0, 32)[None, :]
    rows = first_row + out_rows
    groups = tl.minimum(out_groups, NUM_GROUPS - 1)
    lanes = rows % 8 * 4 + columns % 8 // 2
    tiles = rows // 8 * (NUM_GROUPS // LANE_WORDS) + groups // LANE_WORDS
    words = tl.load(codes + (tiles * 32 + lanes) * LANE_WORDS + groups % LANE_WORDS)
    levels = ((words >> (columns // 8 * 4 + columns % 2 * 16)) & 15) - 8
    numbers = scales + 2 * (groups.to(tl.int64) * num_outputs + rows)
    values = levels * tl.load(numbers).to(tl.float32) + tl.load(numbers + 1).to(tl.float32)
    targets = out + (out_rows * NUM_GROUPS + out_groups) * 32 + columns
    tl.store(targets, values.to(out.dtype.element_ty), out_groups < NUM_GROUPS)
