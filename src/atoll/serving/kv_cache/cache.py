"""The keys and values of all requests, in pages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from atoll.serving.kv_cache.block_pool import PAGE

_LINE = 64


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU they take memory only once they are written, and numpy asks for huge pages."""
    if device.type != "cpu":
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _LINE :][:size]).view(dtype).view(tuple(shape))


@dataclass
class LayerCache:
    keys: Tensor
    """(pages, heads, width, PAGE): a query meets all of a page's keys in one vector."""
    values: Tensor
    """(pages, heads, PAGE, width), with the width rounded up to whole vectors."""
    means: Tensor
    """(pages, heads, width): each full page's mean key. It has no width unless attention is sparse."""


class KVCache:
    """It has one page until `resize`. A trial pass shows which layers there are, and their shapes."""

    def __init__(self, dtype: torch.dtype, device: torch.device, keeps_means: bool) -> None:
        self.dtype = dtype
        self.device = device
        self._keeps_means = keeps_means
        self.layers: list[LayerCache] = []

    @property
    def page_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors())

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerCache:
        if index == len(self.layers):
            heads, width = key.shape[1:]
            shapes = (width, PAGE), (PAGE, value.shape[2] + -value.shape[2] % PAGE), (width * self._keeps_means,)
            self.layers.append(LayerCache(*(self._zeros((1, heads, *shape)) for shape in shapes)))
        return self.layers[index]

    def resize(self, num_pages: int) -> None:
        self.layers = [
            LayerCache(*(self._zeros((num_pages, *tensor.shape[1:])) for tensor in vars(layer).values()))
            for layer in self.layers
        ]

    def read(self, pages: list[int]) -> bytes:
        by_page = torch.cat([tensor[pages].flatten(1) for tensor in self._tensors()], dim=1)
        return by_page.cpu().view(torch.uint8).numpy().tobytes()

    def write(self, pages: list[int], content: bytes) -> None:
        """The last of the pages that `read` gave."""
        assert len(content) % self.page_bytes == 0, "the replicas' caches differ in shape"
        if pages:
            last = bytearray(memoryview(content)[-len(pages) * self.page_bytes :])
            by_page = torch.frombuffer(last, dtype=self.dtype).view(len(pages), -1).to(self.device)
            parts = by_page.split([tensor[0].numel() for tensor in self._tensors()], dim=1)
            for tensor, part in zip(self._tensors(), parts, strict=True):
                tensor[pages] = part.view(len(pages), *tensor.shape[1:])

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        return (
            zeros(shape, self.dtype, self.device)
            if all(shape)
            else torch.empty(shape, dtype=self.dtype, device=self.device)
        )

    def _tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self.layers for tensor in vars(layer).values() if tensor.numel())


class CacheSlots:
    """Where some tokens' keys and values go, in every layer."""

    def __init__(self, slots: Sequence[int], cache: KVCache) -> None:
        places = torch.tensor(slots, dtype=torch.int64, device=cache.device)
        self._pages = places // PAGE
        self._offsets = places % PAGE
        self._filled = self._pages[self._offsets == PAGE - 1]

    def write(self, layer: LayerCache, key: Tensor, value: Tensor) -> None:
        layer.keys[self._pages, :, :, self._offsets] = key.to(layer.keys.dtype)
        layer.values[self._pages, :, self._offsets, : value.shape[-1]] = value.to(layer.values.dtype)
        if layer.means.shape[-1]:
            layer.means[self._filled] = layer.keys[self._filled].mean(-1)
