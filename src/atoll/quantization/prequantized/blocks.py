"""From codes and scales to the block type that holds them as they are. No weight is rounded to another level."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.kernels.quantized.block_types import FP8, MXFP4, Q4_0, Q4_1, Q8_0
from atoll.quantization.prequantized.base import Conversion, Parts

Codes = Callable[[slice], Tensor]
"""Gives (rows, inputs) in uint8."""

_BLOCK = 32
_FLOAT16_ROUNDING = 2.0**-11
_E8M0_NAN = 255


@dataclass(frozen=True)
class ScaleGrid:
    """Which scale each weight has."""

    shape: tuple[int, ...]
    """Of the weights."""
    scales: Tensor
    """(..., rows of the grid, groups)."""
    rows_per_scale: int
    groups: Tensor
    """The group of each column."""

    @property
    def fits_blocks(self) -> bool:
        """Whether each block of 32 columns has one scale."""
        if len(self.groups) % _BLOCK:
            return False
        by_block = self.groups.view(-1, _BLOCK)
        return bool((by_block == by_block[:, :1]).all())

    def by_weight(self, table: Tensor, rows: slice) -> Tensor:
        """(rows, inputs) in fp32, from a table that has the shape of `scales`."""
        return self._rows_of(table, rows).index_select(1, self.groups)

    def by_block(self, table: Tensor, rows: slice) -> Tensor:
        return self._rows_of(table, rows).index_select(1, self.groups[::_BLOCK])

    def _rows_of(self, table: Tensor, rows: slice) -> Tensor:
        indices = torch.arange(rows.start, rows.stop)
        height = self.shape[-2]
        grid_rows = indices // height * table.shape[-2] + indices % height // self.rows_per_scale
        return table.flatten(0, -2).index_select(0, grid_rows).float()


def tiled_grid(parts: Parts, suffix: str, shape: Sequence[int], tiles: Sequence[tuple[int, int]]) -> ScaleGrid:
    """For one scale per matrix, per row, or per tile of one of the sizes in `tiles`. The last tiles may be partial."""
    scales = parts.scales(suffix)
    *stack, height, width = shape
    for tile_rows, tile_columns in [(height, width), (1, width), *tiles]:
        grid_shape = (*stack, -(-height // tile_rows), -(-width // tile_columns))
        if [size for size in scales.shape if size > 1] == [size for size in grid_shape if size > 1]:
            if scales.ndim == len(shape) and scales.shape != grid_shape:
                continue
            return ScaleGrid(tuple(shape), scales.reshape(grid_shape), tile_rows, torch.arange(width) // tile_columns)
    problem = f"has the shape {tuple(scales.shape)}, which does not fit weights of {tuple(shape)} under config.json"
    raise parts.fault(suffix, problem)


def column_groups(parts: Parts, suffix: str, width: int, num_groups: int) -> Tensor:
    """A `g_idx`, which scatters the groups of a matrix that was quantized in the order of its activations."""
    groups = parts.get(suffix, (torch.int32, torch.int64), (width,))
    if groups.min() < 0 or groups.max() >= num_groups:
        raise parts.fault(suffix, f"names a group outside 0 to {num_groups - 1}")
    return groups


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, as uint8. They lie end to end, from the lowest bit up."""
    data = as_bytes(words)
    step = 1 if 8 % bits else bits
    fields = (data[..., None] >> torch.arange(0, 8, step, dtype=torch.uint8)).bitwise_and_(2**step - 1).flatten(-2)
    if step == bits:
        return fields[..., :count]
    by_bit = fields[..., : count * bits].unflatten(-1, (count, bits))
    return (by_bit << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8).view(*tensor.shape[:-1], -1)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Byte i of each run of 32 codes holds codes i and i + 16."""
    low, high = codes.to(torch.uint8).reshape(len(codes), -1, 2, _BLOCK // 2).unbind(2)
    return low | high << 4


def join_blocks(numbers: Sequence[Tensor], codes: Tensor) -> Tensor:
    """Each block is its `numbers`, which are (rows, blocks), and then its share of the bytes of `codes`."""
    num_rows, num_blocks = numbers[0].shape
    fields = [as_bytes(each).view(num_rows, num_blocks, -1) for each in (*numbers, codes)]
    return torch.cat(fields, 2).flatten(1)


def convert_integers(codes: Codes, bits: int, grid: ScaleGrid, zeros: Tensor | None = None) -> Conversion:
    """A weight is `(code - zero) * scale`. Without `zeros`, the zero is the middle code."""
    scales = grid.scales
    zero_points = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8) if zeros is None else zeros
    lowest = -int(zero_points.max())
    highest = 2**bits - 1 - int(zero_points.min())

    def levels(rows: slice) -> Tensor:
        return codes(rows) - grid.by_weight(zero_points, rows)

    def q4_0(rows: slice) -> Tensor:
        return join_blocks([grid.by_block(scales, rows).half()], pack_nibbles(levels(rows) + 8))

    def q4_1(rows: slice) -> Tensor:
        steps = grid.by_block(scales, rows).half()
        offsets = -grid.by_block(zero_points, rows) * steps
        return join_blocks([steps, offsets.half()], pack_nibbles(codes(rows)))

    def q8_0(rows: slice) -> Tensor:
        return join_blocks([grid.by_block(scales, rows).half()], levels(rows).to(torch.int8))

    def values(rows: slice) -> Tensor:
        return (levels(rows) * grid.by_weight(scales, rows)).to(scales.dtype)

    if grid.fits_blocks and _fits_float16(scales):
        if lowest >= -8 and highest < 8:
            return Conversion(grid.shape, Q4_0, q4_0)
        if bits <= 4:
            return Conversion(grid.shape, Q4_1, q4_1)
        if lowest >= -128 and highest < 128:
            return Conversion(grid.shape, Q8_0, q8_0)
    return Conversion(grid.shape, scales.dtype, values)


def _fits_float16(scales: Tensor) -> bool:
    """Whether the blocks' fp16 scales and offsets change no weight by more than fp16 would round the largest."""
    largest = float(scales.abs().max())
    error = float((scales.half().float() - scales.float()).abs().max())
    return error <= _FLOAT16_ROUNDING * largest and 16 * largest < torch.finfo(torch.float16).max


def convert_int8(weight: Tensor, grid: ScaleGrid, zeros: Tensor | None = None) -> Conversion:
    """For signed weights, a byte each."""
    unsigned_zeros = None if zeros is None else as_bytes(zeros).view(grid.scales.shape) ^ 0x80
    return convert_integers(lambda rows: as_bytes(weight.flatten(0, -2)[rows]) ^ 0x80, 8, grid, unsigned_zeros)


def convert_e4m3(parts: Parts, suffix: str, grid: ScaleGrid) -> Conversion:
    weight = parts.get(suffix, [torch.float8_e4m3fn]).flatten(0, -2)

    def codes(rows: slice) -> Tensor:
        data = as_bytes(weight[rows])
        if ((data & 0x7F) == 0x7F).any():
            raise parts.fault(suffix, "has a weight that is not a number")
        return data

    def blocks(rows: slice) -> Tensor:
        return join_blocks([grid.by_block(grid.scales, rows)], codes(rows))

    def values(rows: slice) -> Tensor:
        return (codes(rows).view(weight.dtype).float() * grid.by_weight(grid.scales, rows)).to(grid.scales.dtype)

    if grid.fits_blocks:
        return Conversion(grid.shape, FP8, blocks)
    return Conversion(grid.shape, grid.scales.dtype, values)


def convert_mxfp4(parts: Parts, suffix: str, packed: Tensor) -> Conversion:
    """`packed` is (..., outputs, inputs / 2), and `suffix` names the exponents."""
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    exponents = parts.get(suffix, [torch.uint8], (*shape[:-1], math.ceil(shape[-1] / _BLOCK))).flatten(0, -2)
    if shape[-1] % _BLOCK or exponents.max() == _E8M0_NAN:
        raise parts.fault(suffix, "does not hold a finite scale for each 32 weights")

    def blocks(rows: slice) -> Tensor:
        return join_blocks([exponents[rows]], pack_nibbles(unpack_fields(packed.flatten(0, -2)[rows], 4, shape[-1])))

    return Conversion(shape, MXFP4, blocks)
