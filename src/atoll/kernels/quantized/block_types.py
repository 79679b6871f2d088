"""The block types of quantized weights, and how to unpack them with torch on any device.

A row of a matrix is a run of blocks. A block holds small integers, and a scale for each group of them. The types with
llama.cpp's names have its bytes, so a GGUF file is used as it lies. NF4 and FP8 hold what pre-quantized folders store.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_TRANSPOSED = ".T"
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the values of E2M1."""
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


class Groups(NamedTuple):
    """Unpacked blocks. A weight is `level * scale + offset`."""

    levels: Tensor
    """(blocks, groups, group size). They are integers, except in NF4 and FP8."""
    scales: Tensor
    """(blocks, groups, 1), in fp32."""
    offsets: Tensor | None = None

    def values(self) -> Tensor:
        scaled = self.levels * self.scales
        return scaled if self.offsets is None else scaled.add_(self.offsets)


@dataclass(frozen=True)
class BlockType:
    name: str
    size: int
    """The weights in a block."""
    num_bytes: int
    unpack: Callable[[Tensor], Groups] | None = field(default=None, compare=False, repr=False)
    """From (blocks, bytes). Rare types have none, and the gguf package decodes them on the CPU."""

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.num_bytes / self.size

    @property
    def is_transposed(self) -> bool:
        """Whether a tensor of this type is the transpose of the matrices that its blocks hold.

        gpt-oss's experts are such: blocks run along the inputs, and transformers has them as (inputs, outputs).
        """
        return self.name.endswith(_TRANSPOSED)

    def transposed(self) -> "BlockType":
        name = self.name.removesuffix(_TRANSPOSED) if self.is_transposed else self.name + _TRANSPOSED
        return replace(self, name=name)

    def blocks_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """From the shape of the weights."""
        *rows, width = _swap_last(shape) if self.is_transposed else shape
        return (*rows, width // self.size * self.num_bytes)

    def weights_shape(self, blocks_shape: Sequence[int]) -> tuple[int, ...]:
        shape = (*blocks_shape[:-1], blocks_shape[-1] // self.num_bytes * self.size)
        return _swap_last(shape) if self.is_transposed else shape

    def dequantize(self, blocks: Tensor) -> Tensor:
        """From (..., bytes) to (..., weights) in fp32."""
        shape = (*blocks.shape[:-1], blocks.shape[-1] // self.num_bytes * self.size)
        flat = blocks.reshape(-1, self.num_bytes)
        if not len(flat) or blocks.is_meta:
            return torch.empty(shape, device=blocks.device)
        if self.unpack:
            return self.unpack(flat).values().view(shape)
        import gguf

        values = gguf.dequantize(flat.cpu().numpy(), gguf.GGMLQuantizationType[self.name])
        return torch.from_numpy(values).to(blocks.device).view(shape)

    def __reduce__(self) -> tuple[Callable[[str], "BlockType"], tuple[str]]:
        return block_type_named, (self.name,)


def _swap_last(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


@cache
def _table(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype).to(device)


def _look_up(levels: tuple[float, ...], dtype: torch.dtype, codes: Tensor) -> Tensor:
    return _table(levels, dtype, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def _number(field_bytes: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """One number for each block, as fp32 (blocks, 1, 1). The copy aligns it."""
    return field_bytes.clone(memory_format=torch.contiguous_format).view(dtype).float()[:, :, None]


def _bit_fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives its lowest `bits` bits first, then the next, and so on. The result is (blocks, all)."""
    shifts = _table(tuple(range(0, 8, bits)), torch.uint8, packed.device)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts
    return fields.bitwise_and_(2**bits - 1).flatten(1)


def _grouped(codes: Tensor, size: int, zero: int = 0) -> Tensor:
    levels = codes.view(torch.int8).view(len(codes), -1, size)
    return levels - zero if zero else levels


def _split(blocks: Tensor, *widths: int) -> Sequence[Tensor]:
    return blocks.split(list(widths), dim=1)


def _q4_0(blocks: Tensor) -> Groups:
    scale, low = _split(blocks, 2, 16)
    return Groups(_grouped(_bit_fields(low, 4, 16), 32, zero=8), _number(scale))


def _q4_1(blocks: Tensor) -> Groups:
    scale, offset, low = _split(blocks, 2, 2, 16)
    return Groups(_grouped(_bit_fields(low, 4, 16), 32), _number(scale), _number(offset))


def _q5_0(blocks: Tensor) -> Groups:
    scale, high, low = _split(blocks, 2, 4, 16)
    codes = _bit_fields(low, 4, 16) | _bit_fields(high, 1, 1) << 4
    return Groups(_grouped(codes, 32, zero=16), _number(scale))


def _q5_1(blocks: Tensor) -> Groups:
    scale, offset, high, low = _split(blocks, 2, 2, 4, 16)
    codes = _bit_fields(low, 4, 16) | _bit_fields(high, 1, 1) << 4
    return Groups(_grouped(codes, 32), _number(scale), _number(offset))


def _q8_0(blocks: Tensor) -> Groups:
    scale, codes = _split(blocks, 2, 32)
    return Groups(_grouped(codes, 32), _number(scale))


def _q2_k(blocks: Tensor) -> Groups:
    factors, low, scale, minimum = _split(blocks, 16, 64, 2, 2)
    scales = _number(scale) * (factors & 15)[:, :, None]
    offsets = -_number(minimum) * (factors >> 4)[:, :, None]
    return Groups(_grouped(_bit_fields(low, 2, 32), 16), scales, offsets)


def _q3_k(blocks: Tensor) -> Groups:
    high, low, low_factors, high_factors, scale = _split(blocks, 32, 64, 8, 4, 2)
    codes = _bit_fields(low, 2, 32) | _bit_fields(high, 1, 32) << 2
    factors = _bit_fields(low_factors, 4, 8) | _bit_fields(high_factors, 2, 4) << 4
    return Groups(_grouped(codes, 16, zero=4), _number(scale) * _grouped(factors, 1, zero=32))


def _k_scales_and_offsets(header: Tensor) -> tuple[Tensor, Tensor]:
    """Of Q4_K and Q5_K: two fp16 numbers, and for each a 6-bit factor per group."""
    scale, minimum, scale_bits, minimum_bits, low_bits = _split(header, 2, 2, 4, 4, 4)
    scale_factors = torch.cat([scale_bits & 63, low_bits & 15 | scale_bits >> 6 << 4], 1)
    minimum_factors = torch.cat([minimum_bits & 63, low_bits >> 4 | minimum_bits >> 6 << 4], 1)
    return _number(scale) * scale_factors[:, :, None], -_number(minimum) * minimum_factors[:, :, None]


def _q4_k(blocks: Tensor) -> Groups:
    header, low = _split(blocks, 16, 128)
    return Groups(_grouped(_bit_fields(low, 4, 32), 32), *_k_scales_and_offsets(header))


def _q5_k(blocks: Tensor) -> Groups:
    header, high, low = _split(blocks, 16, 32, 128)
    codes = _bit_fields(low, 4, 32) | _bit_fields(high, 1, 32) << 4
    return Groups(_grouped(codes, 32), *_k_scales_and_offsets(header))


def _q6_k(blocks: Tensor) -> Groups:
    low, high, factors, scale = _split(blocks, 128, 64, 16, 2)
    codes = _bit_fields(low, 4, 64) | _bit_fields(high, 2, 32) << 4
    return Groups(_grouped(codes, 16, zero=32), _number(scale) * _grouped(factors, 1))


def _iq4_nl(blocks: Tensor) -> Groups:
    scale, low = _split(blocks, 2, 16)
    return Groups(_look_up(IQ4_LEVELS, torch.int8, _bit_fields(low, 4, 16))[:, None], _number(scale))


def _iq4_xs(blocks: Tensor) -> Groups:
    scale, high_factors, low_factors, low = _split(blocks, 2, 2, 4, 128)
    factors = _bit_fields(low_factors, 4, 1) | _bit_fields(high_factors, 2, 1) << 4
    levels = _look_up(IQ4_LEVELS, torch.int8, _bit_fields(low, 4, 16))
    return Groups(_grouped(levels, 32), _number(scale) * _grouped(factors, 1, zero=32))


def _mxfp4(blocks: Tensor) -> Groups:
    exponent, low = _split(blocks, 1, 16)
    scales = _look_up(_MXFP4_SCALES, torch.float32, exponent)[:, :, None]
    return Groups(_look_up(MXFP4_LEVELS, torch.int8, _bit_fields(low, 4, 16))[:, None], scales)


def _nf4(blocks: Tensor) -> Groups:
    """An fp32 scale, and two runs of 32 codes that each lie as in Q4_0."""
    scale, low = _split(blocks, 4, 32)
    return Groups(_look_up(NF4_LEVELS, torch.float32, _bit_fields(low, 4, 16))[:, None], _number(scale, torch.float32))


def _fp8(blocks: Tensor) -> Groups:
    """An fp32 scale, and 32 numbers in E4M3. A table decodes them, since not every device has that type."""
    scale, codes = _split(blocks, 4, 32)
    return Groups(_look_up(_E4M3_LEVELS, torch.float32, codes)[:, None], _number(scale, torch.float32))


_MXFP4_SCALES = tuple(2.0 ** (exponent - 128) for exponent in range(256))
_E4M3_LEVELS = tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().tolist())

Q4_0 = BlockType("Q4_0", 32, 18, _q4_0)
Q4_1 = BlockType("Q4_1", 32, 20, _q4_1)
Q5_0 = BlockType("Q5_0", 32, 22, _q5_0)
Q5_1 = BlockType("Q5_1", 32, 24, _q5_1)
Q8_0 = BlockType("Q8_0", 32, 34, _q8_0)
Q2_K = BlockType("Q2_K", 256, 84, _q2_k)
Q3_K = BlockType("Q3_K", 256, 110, _q3_k)
Q4_K = BlockType("Q4_K", 256, 144, _q4_k)
Q5_K = BlockType("Q5_K", 256, 176, _q5_k)
Q6_K = BlockType("Q6_K", 256, 210, _q6_k)
IQ4_NL = BlockType("IQ4_NL", 32, 18, _iq4_nl)
IQ4_XS = BlockType("IQ4_XS", 256, 136, _iq4_xs)
MXFP4 = BlockType("MXFP4", 32, 17, _mxfp4)
NF4 = BlockType("NF4", 64, 36, _nf4)
FP8 = BlockType("FP8", 32, 36, _fp8)

BLOCK_TYPES = {
    each.name: each
    for each in (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NF4, FP8)
}
"""The types that torch can unpack."""
_RARE_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0")


def block_type_named(name: str) -> BlockType:
    """Raises `KeyError` for a type that atoll cannot decode."""
    if name.endswith(_TRANSPOSED):
        return BLOCK_TYPES[name.removesuffix(_TRANSPOSED)].transposed()
    if name not in _RARE_TYPES:
        return BLOCK_TYPES[name]
    import gguf

    return BlockType(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]])
