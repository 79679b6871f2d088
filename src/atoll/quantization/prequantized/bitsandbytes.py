"""bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from atoll.kernels.quantized.block_types import FP8, NF4, NF4_LEVELS
from atoll.quantization.prequantized import blocks
from atoll.quantization.prequantized.base import Conversion, Method, Parts, Size

_STATES = (".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4")
_MAX_STATE_BYTES = 4096
_FP4_DIVISOR = 12
"""FP4's levels are numbers of E4M3 over this, so FP8 blocks hold them."""
_LEVEL_TOLERANCE = 1e-6


class _State(msgspec.Struct):
    blocksize: Size
    dtype: Literal["float16", "bfloat16", "float32"]
    shape: Annotated[tuple[Size, ...], msgspec.Meta(min_length=2, max_length=3)]
    nested_blocksize: Size | None = None
    nested_offset: float = 0.0


class Bitsandbytes(Method, frozen=True):
    """The tensors say all, since each layer has its own settings and any may be left unquantized."""

    markers: ClassVar = (*_STATES, ".SCB")
    suffixes: ClassVar = (
        *(".weight", ".weight_format", ".weight.absmax", ".weight.quant_map"),
        *(".weight.nested_absmax", ".weight.nested_quant_map"),
    )

    def convert(self, parts: Parts) -> Conversion:
        return _convert_8bit(parts) if ".SCB" in parts else _convert_4bit(parts)


def _convert_8bit(parts: Parts) -> Conversion:
    weight = parts.get(".weight", [torch.int8], (-1, -1))
    if ".weight_format" in parts and parts.get(".weight_format").any():
        raise parts.fault(".weight_format", "names one GPU's tiled layout. Save the model with a newer bitsandbytes")
    grid = blocks.tiled_grid(parts, ".SCB", weight.shape, [])
    return blocks.convert_int8(weight, replace(grid, scales=grid.scales.float() / 127))


def _convert_4bit(parts: Parts) -> Conversion:
    """Its blocks run through the flattened matrix, across the ends of rows."""
    state = _read_state(parts)
    width = state.shape[-1]
    count = math.prod(state.shape)
    packed = blocks.as_bytes(parts.get(".weight").flatten())  # `quant_storage` may call these bytes any type.
    if len(packed) != (count + 1) // 2:
        raise parts.fault(".weight", f"has {len(packed)} bytes, which are not 4 bits for each of {state.shape}")
    levels = parts.scales(".weight.quant_map", (16,)).float()
    absmax = _absmax(parts, state, -(-count // state.blocksize))

    def codes(rows: slice) -> Tensor:
        data = packed[rows.start * width // 2 : (rows.stop * width + 1) // 2]
        return torch.stack([data >> 4, data & 15], 1).flatten()[: (rows.stop - rows.start) * width].view(-1, width)

    def scales(rows: slice, step: int) -> Tensor:
        starts = torch.arange(rows.start * width, rows.stop * width, step)
        return absmax[starts // state.blocksize].view(-1, width // step)

    def nf4(rows: slice) -> Tensor:
        return blocks.join_blocks([scales(rows, NF4.size)], blocks.pack_nibbles(codes(rows)))

    e4m3 = (levels * _FP4_DIVISOR).to(torch.float8_e4m3fn)

    def fp8(rows: slice) -> Tensor:
        return blocks.join_blocks([scales(rows, FP8.size) / _FP4_DIVISOR], e4m3.view(torch.uint8)[codes(rows).int()])

    dtype = getattr(torch, state.dtype)

    def values(rows: slice) -> Tensor:
        return (levels[codes(rows).int()] * scales(rows, 1)).to(dtype)

    for block_type, held, convert in ((NF4, torch.tensor(NF4_LEVELS), nf4), (FP8, e4m3.float() / _FP4_DIVISOR, fp8)):
        is_aligned = math.gcd(width, state.blocksize) % block_type.size == 0
        if is_aligned and torch.allclose(held, levels, rtol=0, atol=_LEVEL_TOLERANCE):
            return Conversion(state.shape, block_type, convert)
    return Conversion(state.shape, dtype, values)


def _read_state(parts: Parts) -> _State:
    suffix = next(each for each in _STATES if each in parts)
    text = parts.get(suffix, [torch.uint8], (-1,))[:_MAX_STATE_BYTES].numpy().tobytes()
    try:
        return msgspec.json.decode(text, type=_State)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise parts.fault(suffix, f"is not a quantization state: {error}") from None


def _absmax(parts: Parts, state: _State, num_blocks: int) -> Tensor:
    """Each block's scale, in fp32."""
    if not state.nested_blocksize:
        return parts.scales(".weight.absmax", (num_blocks,)).float()
    codes = parts.get(".weight.absmax", [torch.uint8], (num_blocks,))
    levels = parts.scales(".weight.nested_quant_map", (256,)).float()
    scales = parts.scales(".weight.nested_absmax", (-(-num_blocks // state.nested_blocksize),)).float()
    absmax = levels[codes.int()] * scales[torch.arange(num_blocks) // state.nested_blocksize] + state.nested_offset
    if not absmax.isfinite().all():
        raise parts.fault(".weight.absmax", "has a scale that is not finite")
    return absmax
