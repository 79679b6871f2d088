"""The paged KV cache of one rank. The backend chooses the layout within a page."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from atoll.kernels.base import Backend, KVWriter, LayerCache, PageTensor
from atoll.kernels.reference.kv_pages import CACHE_DTYPES, bits_of
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE


class KVCache:
    """It has one page until `resize`. A trial forward pass shows which layers there are, and their shapes."""

    def __init__(self, backend: Backend, keep_key_means: bool, dtype_name: str = "auto") -> None:
        self.dtype = CACHE_DTYPES.get(dtype_name, backend.dtype)
        self.device = backend.device
        self.layers: list[LayerCache] = []
        self._backend = backend
        self._keep_key_means = keep_key_means

    @property
    def page_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors())

    @property
    def bytes_per_value(self) -> float:
        """With a quantized value's share of the scales and anchors."""
        if self.dtype.is_floating_point:
            return self.dtype.itemsize
        num_keys = sum(layer.key_anchors[0].numel() * BLOCK_SIZE for layer in self.layers)
        num_values = sum(layer.values[0].nbytes * 8 // bits_of(self.dtype) for layer in self.layers)
        return self.page_bytes / max(num_keys + num_values, 1)

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerCache:
        """A layer's cache. At its first use it is made, to fit `key` and `value`."""
        if index == len(self.layers):
            _, num_heads, key_size = key.shape
            page = self._backend.kv_page_tensors(
                BLOCK_SIZE, num_heads, key_size, value.shape[2], self.dtype, self._keep_key_means
            )
            self.layers.append(self._allocate(1, page))
        return self.layers[index]

    def resize(self, num_pages: int) -> None:
        """This empties the cache. The old one is freed first, since a GPU has no room for both."""
        pages = [[PageTensor(tensor.shape[1:], tensor.dtype) for tensor in layer] for layer in self.layers]
        if not self._backend.uses_host_memory:
            # The traceback of a lost rank's error may still refer to them.
            for tensor in self._tensors():
                tensor.set_()  # type: ignore[call-overload]
        self.layers = []
        self.layers = [self._allocate(num_pages, page) for page in pages]

    def writer(self, slots: Sequence[int]) -> KVWriter:
        return self._backend.kv_writer(slots, BLOCK_SIZE)

    def read(self, pages: list[int]) -> bytes:
        by_page = torch.cat([tensor[pages].flatten(1).view(torch.uint8) for tensor in self._tensors()], dim=1)
        return by_page.cpu().numpy().tobytes()

    def write(self, pages: list[int], content: bytes) -> None:
        """Fill `pages` from the end of `content`, which `read` gave."""
        assert len(content) % self.page_bytes == 0, "the replicas' KV caches differ in shape or type"
        if not pages:
            return
        last = bytearray(memoryview(content)[-len(pages) * self.page_bytes :])
        by_page = torch.frombuffer(last, dtype=torch.uint8).view(len(pages), -1).to(self.device)
        parts = by_page.split([tensor[0].nbytes for tensor in self._tensors()], dim=1)
        for tensor, part in zip(self._tensors(), parts, strict=True):
            aligned = part.flatten().clone()
            tensor[pages] = aligned.view(tensor.dtype).view(len(pages), *tensor.shape[1:])

    def _allocate(self, num_pages: int, page: Sequence[PageTensor]) -> LayerCache:
        return LayerCache(*(self._backend.zeros((num_pages, *shape), dtype) for shape, dtype in page))

    def _tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self.layers for tensor in layer if tensor.numel())
