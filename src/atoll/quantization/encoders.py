"""What each block type can represent, and how its numbers are packed into bytes: the inverse of `BlockType.unpack`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from atoll.kernels.quantized import block_types as types
from atoll.kernels.quantized.block_types import IQ4_LEVELS, BlockType

_FP16_MAX = 65504.0
_FP16_TINY = 2.0**-24
_TABLE_ZERO = 256
"""A table of levels has an entry for each half from -128 on, since their midpoints are whole halves."""


class Fields(NamedTuple):
    """The fields of some blocks, each as uint8 (blocks, count). Codes and factors count from their lowest value."""

    codes: Tensor
    halves: Tensor
    """The bytes of the block's fp16 numbers."""
    factors: Tensor
    offset_factors: Tensor


@dataclass(frozen=True)
class Encoder:
    """A weight is `level * scale + offset`, with a scale, and in some types an offset, for each group of weights.

    In a block of one group these are fp16 numbers. In a larger block each is an integer factor times an fp16 unit.
    """

    block_type: BlockType
    levels: range | tuple[int, ...]
    pack: Callable[[Fields], list[Tensor]]
    group_size: int = 32
    has_offset: bool = False
    factors: range | None = None
    halves_start: int = 0
    """The byte at which a block's fp16 numbers begin."""

    def round_(self, values: Tensor) -> Tensor:
        """The nearest level to each value. It overwrites `values`."""
        if isinstance(self.levels, range):
            return values.round_().clamp_(self.levels[0], self.levels[-1])
        return _look_up(_level_table(self.levels, values.device), values)

    def codes(self, levels: Tensor) -> Tensor:
        if isinstance(self.levels, range):
            return (levels - self.levels[0]).to(torch.uint8)
        return _look_up(_code_table(self.levels, levels.device), levels.clone())

    def storable(self, values: Tensor, units: Tensor | None) -> Tensor:
        """The nearest scales or offsets that a block can hold."""
        if units is None:
            return to_fp16(values)
        return self.factors_of(values, units).mul_(units)

    def factors_of(self, values: Tensor, units: Tensor) -> Tensor:
        assert self.factors
        return (values * reciprocal(units)).round_().clamp_(self.factors[0], self.factors[-1])

    def unit_for(self, largest: Tensor) -> Tensor:
        """The fp16 unit whose highest factor gives `largest`."""
        assert self.factors
        return to_fp16((largest / self.factors[-1]).clamp_(min=_FP16_TINY))

    def read_halves(self, blocks: Tensor) -> Tensor:
        """From (..., bytes of a block) to its one or two fp16 numbers, in fp32."""
        return blocks[..., self._halves].clone(memory_format=torch.contiguous_format).view(torch.float16).float()

    def write_halves(self, blocks: Tensor, halves: Tensor) -> None:
        blocks[..., self._halves] = half_bytes(halves)

    @property
    def _halves(self) -> slice:
        return slice(self.halves_start, self.halves_start + (4 if self.has_offset else 2))


def to_fp16(values: Tensor) -> Tensor:
    """Rounded to finite fp16 numbers, and still in fp32."""
    return values.clamp(-_FP16_MAX, _FP16_MAX).half().float()


def half_bytes(values: Tensor) -> Tensor:
    return to_fp16(values).to(torch.float16, memory_format=torch.contiguous_format).view(torch.uint8)


def reciprocal(values: Tensor) -> Tensor:
    """It is 0 for 0, so that a group of zeros needs no case of its own."""
    return values.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


@cache
def _code_table(levels: tuple[int, ...], device: torch.device) -> Tensor:
    centers = (torch.arange(2 * _TABLE_ZERO) - _TABLE_ZERO + 0.5) / 2
    return (centers[:, None] - torch.tensor(levels)).abs().argmin(1).to(device, torch.uint8)


@cache
def _level_table(levels: tuple[int, ...], device: torch.device) -> Tensor:
    codes = _code_table(levels, torch.device("cpu")).long()
    return torch.tensor(levels, dtype=torch.float32)[codes].to(device)


def _look_up(table: Tensor, values: Tensor) -> Tensor:
    indices = values.mul_(2).add_(_TABLE_ZERO).clamp_(0, len(table) - 1).int()
    return table.index_select(0, indices.flatten()).view(values.shape)


def _bit_fields(values: Tensor, bits: int, run: int) -> Tensor:
    """Packs the lowest `bits` bits of each value. A `run` of bytes takes `run` values in its lowest bits first."""
    planes = (values & 2**bits - 1).reshape(len(values), -1, 8 // bits, run).unbind(2)
    packed = planes[0]
    for index, plane in enumerate(planes[1:], start=1):
        packed = packed | plane << index * bits
    return packed.flatten(1)


def _four_bits(fields: Fields) -> list[Tensor]:
    return [fields.halves, _bit_fields(fields.codes, 4, 16)]


def _five_bits(fields: Fields) -> list[Tensor]:
    return [fields.halves, _bit_fields(fields.codes >> 4, 1, 1), _bit_fields(fields.codes, 4, 16)]


def _q8_0(fields: Fields) -> list[Tensor]:
    return [fields.halves, fields.codes - 127]  # It wraps around to two's complement.


def _q3_k(fields: Fields) -> list[Tensor]:
    codes, halves, factors, _ = fields
    packed_factors = [_bit_fields(factors, 4, 8), _bit_fields(factors >> 4, 2, 4)]
    return [_bit_fields(codes >> 2, 1, 32), _bit_fields(codes, 2, 32), *packed_factors, halves]


def _k_header(fields: Fields) -> list[Tensor]:
    first_scales, last_scales = fields.factors.chunk(2, 1)
    first_offsets, last_offsets = fields.offset_factors.chunk(2, 1)
    return [
        fields.halves,
        first_scales | last_scales >> 4 << 6,
        first_offsets | last_offsets >> 4 << 6,
        last_scales & 15 | last_offsets << 4,
    ]


def _q4_k(fields: Fields) -> list[Tensor]:
    return [*_k_header(fields), _bit_fields(fields.codes, 4, 32)]


def _q5_k(fields: Fields) -> list[Tensor]:
    return [*_k_header(fields), _bit_fields(fields.codes >> 4, 1, 32), _bit_fields(fields.codes, 4, 32)]


def _q6_k(fields: Fields) -> list[Tensor]:
    codes, halves, factors, _ = fields
    return [_bit_fields(codes, 4, 64), _bit_fields(codes >> 4, 2, 32), factors ^ 128, halves]


def _iq4_xs(fields: Fields) -> list[Tensor]:
    codes, halves, factors, _ = fields
    return [halves, _bit_fields(factors >> 4, 2, 1), _bit_fields(factors, 4, 1), _bit_fields(codes, 4, 16)]


ENCODERS = {
    encoder.block_type: encoder
    for encoder in (
        Encoder(types.Q4_0, range(-8, 8), _four_bits),
        Encoder(types.Q4_1, range(16), _four_bits, has_offset=True),
        Encoder(types.Q5_0, range(-16, 16), _five_bits),
        Encoder(types.Q5_1, range(32), _five_bits, has_offset=True),
        # Without -128, which integer kernels cannot negate.
        Encoder(types.Q8_0, range(-127, 128), _q8_0),
        Encoder(types.IQ4_NL, IQ4_LEVELS, _four_bits),
        Encoder(types.IQ4_XS, IQ4_LEVELS, _iq4_xs, factors=range(-32, 32)),
        Encoder(types.Q3_K, range(-4, 4), _q3_k, group_size=16, factors=range(-32, 32), halves_start=108),
        Encoder(types.Q4_K, range(16), _q4_k, has_offset=True, factors=range(64)),
        Encoder(types.Q5_K, range(32), _q5_k, has_offset=True, factors=range(64)),
        Encoder(types.Q6_K, range(-32, 32), _q6_k, group_size=16, factors=range(-128, 128), halves_start=208),
    )
}
