"""compressed-tensors, which llm-compressor writes: packed integers, int8, FP8 and MXFP4."""

from dataclasses import replace
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from atoll.quantization.prequantized import blocks
from atoll.quantization.prequantized.base import Conversion, Method, Parts, Size, require_supported

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
_WHOLE_ROW = 2**31
_SCALE = ".weight_scale"
_ZERO = ".weight_zero_point"


class _Weights(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None

    @property
    def tile(self) -> tuple[int, int]:
        size = self.group_size or 0
        return self.block_structure or (1, size if 0 < size < _WHOLE_ROW else _WHOLE_ROW)


class _Group(msgspec.Struct, frozen=True):
    weights: _Weights | None = None
    format: str | None = None


class CompressedTensors(Method, frozen=True):
    """A layer's group of settings is told by its types and shapes, which spares matching the groups' `targets`."""

    markers: ClassVar = (_SCALE,)
    suffixes: ClassVar = (".weight", ".weight_packed", ".weight_shape", _ZERO, ".weight_g_idx")

    format: str
    config_groups: dict[str, _Group] = msgspec.field(default_factory=dict)
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        formats = [group.format for group in self.config_groups.values() if group.weights and group.format]
        for name in formats if self.format == "mixed-precision" else [self.format, *formats]:
            require_supported("format", name, *_FORMATS)
        require_supported("sparsity format", (self.sparsity_config or {}).get("format", "dense"), "dense")
        if self.transform_config:
            raise ValueError("it has a transform_config, and atoll does not rotate activations")
        for weights in self._settings:
            require_supported("num_bits", weights.num_bits, *range(1, 9))

    @property
    def _settings(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    def convert(self, parts: Parts) -> Conversion:
        if ".weight_packed" in parts:
            packed = parts.get(".weight_packed", (torch.int32, torch.uint8), (-1, -1))
            if packed.dtype == torch.uint8:
                return blocks.convert_mxfp4(parts, _SCALE, packed)
            return self._convert_packed(parts, packed)
        weight = parts.get(".weight", (torch.int8, torch.float8_e4m3fn), (-1, -1))
        kind = "int" if weight.dtype == torch.int8 else "float"
        settings = [each for each in self._settings if each.type == kind]
        grid = _grid(parts, tuple(weight.shape), settings)
        if kind == "float":
            return blocks.convert_e4m3(parts, ".weight", grid)
        return blocks.convert_int8(weight, grid, _signed_zeros(parts, grid) if _has_zeros(parts, settings) else None)

    def _convert_packed(self, parts: Parts, words: Tensor) -> Conversion:
        height, width = parts.get(".weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        settings = [
            each
            for each in self._settings
            if each.type == "int" and words.shape == (height, blocks.num_words(width, each.num_bits))
        ]
        if not settings:
            problem = f"has the shape {tuple(words.shape)}, which does not fit {(height, width)} under config.json"
            raise parts.fault(".weight_packed", problem)
        bits = settings[0].num_bits
        grid = _grid(parts, (height, width), settings)
        zeros = None
        if _has_zeros(parts, settings):
            if parts.get(_ZERO).dtype == torch.int32:
                shape = blocks.num_words(height, bits), grid.scales.shape[1]
                zeros = blocks.unpack_fields(parts.get(_ZERO, shape=shape).T, bits, height).T
            else:
                zeros = _signed_zeros(parts, grid).int() + 2 ** (bits - 1)
        return blocks.convert_integers(lambda rows: blocks.unpack_fields(words[rows], bits, width), bits, grid, zeros)


def _grid(parts: Parts, shape: tuple[int, ...], settings: list[_Weights]) -> blocks.ScaleGrid:
    grid = blocks.tiled_grid(parts, _SCALE, shape, [each.tile for each in settings])
    # A layer that was not reordered may have saved its placeholder of -1.
    if ".weight_g_idx" not in parts or (parts.get(".weight_g_idx") == -1).all():
        return grid
    return replace(grid, groups=blocks.column_groups(parts, ".weight_g_idx", shape[1], grid.scales.shape[1]))


def _has_zeros(parts: Parts, settings: list[_Weights]) -> bool:
    """Whether the layer has zero points, or must have."""
    return _ZERO in parts or not any(each.symmetric for each in settings)


def _signed_zeros(parts: Parts, grid: blocks.ScaleGrid) -> Tensor:
    return parts.get(_ZERO, [torch.int8], tuple(parts.get(_SCALE).shape)).reshape(grid.scales.shape)
