"""Arithmetic on flat tensors that lie in files or on another device, through a few buffers that stay in the cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device_copies import make_copier

_CHUNK_VALUES = 2**19
DEVICE_CHUNK_VALUES = 2**22
"""On an accelerator, a chunk must outlast the launches that it takes."""


class Staging:
    """Reusable buffers on a device. Only one thread at a time may use them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copier = make_copier(device)
        self._buffers: dict[tuple[int, torch.dtype], Tensor] = {}

    def through(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield matching chunks of the `sources`, on the device, with their offset.

        The caller changes the first `len(targets)` chunks in place, and those are then written to the `targets`.
        """
        destinations = [*targets, *sources[len(targets) :]]
        in_place = [self._is_usable_in_place(*pair) for pair in zip(sources, destinations, strict=True)]
        if all(in_place):
            yield 0, list(sources)
            return
        staged = [index for index in range(len(sources)) if not in_place[index]]
        chunk_values = _CHUNK_VALUES if self._device.type == "cpu" else DEVICE_CHUNK_VALUES
        for start in range(0, len(sources[0]), chunk_values):
            span = slice(start, start + chunk_values)
            chunks = [source[span] for source in sources]
            for index in staged:
                chunks[index] = self._buffer(index, chunks[index])
            with self._copier.order() as order:
                for index in staged:
                    self._copier.upload(chunks[index], sources[index][span])
            order.join()
            yield start, chunks
            with self._copier.order():
                for index, target in enumerate(targets):
                    if not in_place[index]:
                        self._copier.download_into(target[span], chunks[index])

    def _buffer(self, index: int, like: Tensor) -> Tensor:
        key = index, like.dtype
        if key not in self._buffers or len(self._buffers[key]) < len(like):
            self._buffers[key] = torch.empty(len(like), dtype=like.dtype, device=self._device)
        return self._buffers[key][: len(like)]

    def _is_usable_in_place(self, source: Tensor, destination: Tensor) -> bool:
        is_resident = source.device == self._device and not mapped.is_mapped(source)
        return is_resident and source.data_ptr() == destination.data_ptr()
