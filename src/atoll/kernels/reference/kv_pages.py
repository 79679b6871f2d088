"""The layout of a page of the KV cache, which all backends share, and how tokens get into it and out of it in torch.

A page's keys are transposed, so that one vector holds a query's scores for them all. Values are padded to whole
vectors.

In int8 and int4, one head of a key or a value is rotated by a Hadamard matrix, which spreads outliers, and is stored as
signed levels with one scale. Keys share a large part, such as a bias, which would use up the levels. So a page keeps
its first key in bfloat16, as its anchor, and each key is a multiple of the anchor plus a quantized rest. A token needs
nothing but that earlier key, so its bits do not depend on how its sequence was chunked.

int4 is held as uint8. A byte's low half is from the first half of the head, and its high half from the second.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from atoll.core.device import upload
from atoll.kernels.base import LayerCache, PageTensor

CACHE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8, "int4": torch.uint8}
"""The type of the cache's keys and values, by the value of `--cache-dtype`."""
KEY_SCALES, ANCHOR_WEIGHTS, VALUE_SCALES = range(3)
"""The rows of `LayerCache.scales`."""
NUM_SCALES = 3
MIN_ANCHOR_SQUARE = 1e-20
_VECTOR_WIDTH = 16
_MAX_HADAMARD_BLOCK = 64

Where = Tensor | tuple[Tensor, Tensor]
"""An index of pages, or of pages and heads."""


def bits_of(cache_dtype: torch.dtype) -> int:
    return 4 if cache_dtype == torch.uint8 else 8 * cache_dtype.itemsize


def stored_width(size: int, cache_dtype: torch.dtype) -> int:
    """A head's size with its padding. In int4, each half is whole vectors."""
    return size + -size % (2 * _VECTOR_WIDTH if cache_dtype == torch.uint8 else _VECTOR_WIDTH)


def hadamard_block(width: int) -> int:
    """A head of this stored width is rotated in blocks of so many features."""
    return min(width & -width, _MAX_HADAMARD_BLOCK)


def page_shapes(
    page_size: int, num_heads: int, key_size: int, value_size: int, keep_key_means: bool
) -> list[tuple[int, ...]]:
    """Of the keys, the values and the mean keys in a page of floats."""
    return [
        (num_heads, key_size, page_size),
        (num_heads, page_size, stored_width(value_size, torch.float32)),
        (num_heads, key_size if keep_key_means else 0),
    ]


def page_tensors(
    page_size: int,
    num_heads: int,
    key_size: int,
    value_size: int,
    cache_dtype: torch.dtype,
    means_dtype: torch.dtype | None = None,
) -> list[PageTensor]:
    """One page of each tensor of a `LayerCache`. Without `means_dtype`, no mean keys are kept."""
    keys, values, means = page_shapes(page_size, num_heads, key_size, value_size, means_dtype is not None)
    anchors: tuple[int, ...] = (0,)
    scales: tuple[int, ...] = (0,)
    if not cache_dtype.is_floating_point:
        levels_per_byte = 8 // bits_of(cache_dtype)
        keys = num_heads, stored_width(key_size, cache_dtype) // levels_per_byte, page_size
        values = num_heads, page_size, stored_width(value_size, cache_dtype) // levels_per_byte
        anchors = num_heads, key_size
        scales = num_heads, NUM_SCALES, page_size
    return [
        PageTensor(keys, cache_dtype),
        PageTensor(values, cache_dtype),
        PageTensor(means, means_dtype or torch.float32),
        PageTensor(anchors, torch.bfloat16),
        PageTensor(scales, torch.bfloat16),
    ]


class KVQuantizer:
    """Quantizes and dequantizes on one device, for one forward pass. It computes in fp32."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rotations: dict[tuple[int, int], Tensor] = {}

    def rotation(self, layer: LayerCache, size: int) -> Tensor:
        """The matrix that pads and rotates a head of this size. Its transpose undoes that."""
        shape = size, stored_width(size, layer.keys.dtype)
        if shape not in self._rotations:
            self._rotations[shape] = upload(_hadamard_matrix(*shape), self._device)
        return self._rotations[shape]

    def store(self, layer: LayerCache, pages: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """The anchors of `pages` must be there."""
        key = key.float()
        anchors = layer.key_anchors[pages].float()
        weights = ((key * anchors).sum(-1) / (anchors.square().sum(-1) + MIN_ANCHOR_SQUARE)).bfloat16()
        rest = torch.addcmul(key, weights.float()[..., None], anchors, value=-1)
        key_levels, key_scales = self._quantize(layer, rest)
        value_levels, value_scales = self._quantize(layer, value.float())
        layer.keys[pages, :, :, offsets] = key_levels
        layer.values[pages, :, offsets] = value_levels
        layer.scales[pages, :, :, offsets] = torch.stack([key_scales, weights, value_scales], -1)

    def rotated_keys(self, layer: LayerCache, where: Where) -> Tensor:
        """(..., tokens of a page, stored width)"""
        scales = layer.scales[where].float()[..., None]
        anchors = layer.key_anchors[where].float() @ self.rotation(layer, layer.key_size)
        keys = _levels(layer.keys[where].mT).mul_(scales[..., KEY_SCALES, :, :])
        return keys.addcmul_(scales[..., ANCHOR_WEIGHTS, :, :], anchors[..., None, :])

    def rotated_values(self, layer: LayerCache, where: Where) -> Tensor:
        """(..., tokens of a page, stored width)"""
        return _levels(layer.values[where]).mul_(layer.scales[where][..., VALUE_SCALES, :, None].float())

    def _quantize(self, layer: LayerCache, x: Tensor) -> tuple[Tensor, Tensor]:
        """The largest element gets the lowest level, which has no opposite. The scale is then a least-squares fit."""
        x = x @ self.rotation(layer, x.shape[-1])
        limit = 1 << (bits_of(layer.keys.dtype) - 1)
        high = x.amax(-1, keepdim=True)
        low = -x.amin(-1, keepdim=True)
        step = (torch.where(high > low, -high, low) / limit).bfloat16().float()
        levels = (x / step.masked_fill(step == 0, 1)).clamp_(-limit, limit - 1).round_()
        scales = (levels * x).sum(-1) / levels.square().sum(-1).clamp_(min=1)
        stored = levels.to(torch.int8)
        if layer.keys.dtype == torch.uint8:
            first, second = stored.chunk(2, -1)
            stored = ((first & 15) + second * 16).view(torch.uint8)
        return stored, scales.bfloat16()


class TorchKVWriter:
    """Stores the keys and values of some tokens, at the same slots in every layer."""

    def __init__(self, slots: Sequence[int], page_size: int, device: torch.device) -> None:
        indices = torch.tensor(slots, dtype=torch.int64)
        pages = indices // page_size
        offsets = indices % page_size
        self._pages = upload(pages, device)
        self._offsets = upload(offsets, device)
        self._filled_pages = upload(pages[offsets == page_size - 1], device)
        self._first_in_page = (offsets == 0).nonzero().flatten()
        """The tokens that start a page. They go to the device once a quantized cache needs them."""
        self._quantizer = KVQuantizer(device)

    def write(self, layer: LayerCache, key: Tensor, value: Tensor) -> None:
        if layer.is_quantized:
            self._write_anchors(layer, key)
            self._quantizer.store(layer, self._pages, self._offsets, key, value)
        else:
            layer.keys[self._pages, :, :, self._offsets] = key.to(layer.keys.dtype)
            layer.values[self._pages, :, self._offsets, : value.shape[-1]] = value.to(layer.values.dtype)
        if layer.key_means.shape[-1]:
            layer.key_means[self._filled_pages] = self._mean_keys(layer)

    def _write_anchors(self, layer: LayerCache, key: Tensor) -> None:
        if self._first_in_page.device != key.device:
            self._first_in_page = upload(self._first_in_page, key.device)
        layer.key_anchors[self._pages[self._first_in_page]] = key[self._first_in_page].bfloat16()

    def _mean_keys(self, layer: LayerCache) -> Tensor:
        if not layer.is_quantized:
            return layer.keys[self._filled_pages].mean(-1, dtype=layer.key_means.dtype)
        rotated = self._quantizer.rotated_keys(layer, self._filled_pages).mean(-2)
        return (rotated @ self._quantizer.rotation(layer, layer.key_size).T).to(layer.key_means.dtype)


def _levels(stored: Tensor) -> Tensor:
    if stored.dtype == torch.uint8:
        signed = stored.view(torch.int8)
        stored = torch.cat([((signed & 15) ^ 8) - 8, signed >> 4], -1)
    return stored.to(torch.float32, memory_format=torch.contiguous_format)


@cache
def _hadamard_matrix(size: int, width: int) -> Tensor:
    block = torch.ones(1, 1)
    while len(block) < hadamard_block(width):
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), block)
    return torch.block_diag(*[block * len(block) ** -0.5] * (width // len(block)))[:size]
