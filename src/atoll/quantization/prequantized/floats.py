"""Narrow floats: FP8 with a scale for each matrix, row or tile, and gpt-oss's MXFP4."""

from dataclasses import replace
from typing import ClassVar

import torch

from atoll.kernels.quantized.block_types import MXFP4
from atoll.quantization.prequantized import blocks
from atoll.quantization.prequantized.base import Conversion, Method, Parts, Size, require_supported


class Fp8(Method, frozen=True):
    """Both scales multiply the stored weight, whatever their names say. Stacked experts' names have no `.weight`."""

    markers: ClassVar = (".weight_scale_inv", ".weight_scale", "_proj_scale_inv", "_proj_scale")
    suffixes: ClassVar = (".weight", "_proj")

    weight_block_size: tuple[Size, Size] | None = None
    fmt: str | None = None

    def __post_init__(self) -> None:
        require_supported("fmt", self.fmt or "e4m3", "e4m3")

    def weight_name(self, parts: Parts) -> str:
        return parts.prefix + _weight_suffix(parts)

    def convert(self, parts: Parts) -> Conversion:
        suffix = _weight_suffix(parts)
        weight = parts.get(suffix, [torch.float8_e4m3fn], (-1, -1) if suffix == ".weight" else (-1, -1, -1))
        tiles = [self.weight_block_size] if self.weight_block_size else []
        # Experts that are stacked as (inputs, outputs) have a scale for each column.
        tiles.append((weight.shape[-2], 1))
        marker = next(each for each in self.markers if each in parts)
        return blocks.convert_e4m3(parts, suffix, blocks.tiled_grid(parts, marker, weight.shape, tiles))


def _weight_suffix(parts: Parts) -> str:
    return "_proj" if "_proj" in parts else ".weight"


class Mxfp4(Method, frozen=True):
    markers: ClassVar = ("_blocks",)
    suffixes: ClassVar = ("_scales",)

    def weight_name(self, parts: Parts) -> str:
        return parts.prefix

    def convert(self, parts: Parts) -> Conversion:
        packed = parts.get("_blocks", [torch.uint8], (-1, -1, -1, MXFP4.size // 2)).flatten(2)
        return replace(blocks.convert_mxfp4(parts, "_scales", packed), target=MXFP4.transposed())
