"""GPTQ and AWQ: integers packed into int32, with a scale and a zero point for each group of inputs."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from atoll.quantization.prequantized import blocks
from atoll.quantization.prequantized.base import Conversion, Method, Parts, require_supported

_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""The field of a word in which each of its eight outputs lies."""


class Gptq(Method, frozen=True):
    markers: ClassVar = (".qweight",)
    suffixes: ClassVar = (".qzeros", ".scales", ".g_idx")

    bits: int
    group_size: int = 128
    desc_act: bool | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None
    pack_dtype: str | None = None
    dynamic: dict[str, Any] | None = None
    """GPTQModel's settings for single layers. With them, a layer's bits are read from its shapes."""

    def __post_init__(self) -> None:
        require_supported("bits", self.bits, *_GPTQ_BITS)
        require_supported("checkpoint_format", self._format, "gptq", "gptq_v2")
        require_supported("pack_dtype", self.pack_dtype or "int32", "int32")

    @property
    def _format(self) -> str:
        return "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()

    def convert(self, parts: Parts) -> Conversion:
        scales = parts.scales(".scales", (-1, -1))
        num_groups, height = scales.shape
        words = parts.get(".qweight", [torch.int32], (-1, height))
        bits = self.bits
        if self.dynamic:
            zero_words = parts.get(".qzeros", shape=(num_groups, -1)).shape[1]
            bits = next((each for each in _GPTQ_BITS if blocks.num_words(height, each) == zero_words), bits)
        zeros = self._zeros(parts.get(".qzeros", [torch.int32], (num_groups, blocks.num_words(height, bits))), bits)
        width = len(words) * 32 // bits
        if ".g_idx" in parts or self.desc_act:
            groups = blocks.column_groups(parts, ".g_idx", width, num_groups)
        else:
            groups = _even_groups(parts, width, self.group_size, num_groups)
        grid = blocks.ScaleGrid((height, width), scales.T, 1, groups)
        return blocks.convert_integers(
            lambda rows: blocks.unpack_fields(words[:, rows].T, bits, width), bits, grid, zeros[:, :height].T
        )

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        count = words.shape[1] * 32 // bits
        if self._format == "gptq_v2":
            return blocks.unpack_fields(words, bits, count)
        if 32 % bits:
            return (blocks.unpack_fields(words, bits, count) + 1) % 2**bits
        # Format 1 stores each zero less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
        return blocks.unpack_fields(words + (2**32 - 1) // (2**bits - 1), bits, count)


class Awq(Method, frozen=True):
    markers: ClassVar = (".qweight",)
    suffixes: ClassVar = (".qzeros", ".scales")

    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    backend: str | None = None

    def __post_init__(self) -> None:
        require_supported("bits", self.bits, 4)
        require_supported("version", (self.version or self.format or "gemm").lower(), "gemm")
        if self.backend == "llm-awq":
            require_supported("backend", self.backend, "autoawq")

    def convert(self, parts: Parts) -> Conversion:
        words = parts.get(".qweight", [torch.int32], (-1, -1))
        width = len(words)
        height = 8 * words.shape[1]
        scales = parts.scales(".scales", (-1, height))
        zeros = _unpack_awq(parts.get(".qzeros", [torch.int32], (len(scales), words.shape[1])))
        grid = blocks.ScaleGrid((height, width), scales.T, 1, _even_groups(parts, width, self.group_size, len(scales)))
        return blocks.convert_integers(
            lambda rows: _unpack_awq(words[:, rows.start // 8 : rows.stop // 8]), self.bits, grid, zeros
        )


def _unpack_awq(words: Tensor) -> Tensor:
    """From (inputs, outputs / 8) to (outputs, inputs)."""
    return blocks.unpack_fields(words[..., None], 4, 8)[..., _AWQ_FIELDS].flatten(1).T


def _even_groups(parts: Parts, width: int, group_size: int, num_groups: int) -> Tensor:
    """A `group_size` of -1 is a whole row."""
    groups = torch.arange(width) // (min(group_size, width) if group_size > 0 else width)
    if groups[-1] + 1 != num_groups:
        raise parts.fault(".scales", f"has {num_groups} groups for {width} inputs, but group_size is {group_size}")
    return groups
