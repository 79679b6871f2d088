"""Arithmetic on flat tensors that lie in files or on another device, through a few buffers that stay in the cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from atoll.core import mapped

_CHUNK_VALUES = 2**19


class Staging:
    """Reusable buffers on a device. Only one thread at a time may use them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] = []

    def through(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield matching chunks of the `sources`, on the device, with their offset.

        The caller changes the first `len(targets)` chunks in place, and those are then written to the `targets`.
        """
        destinations = [*targets, *sources[len(targets) :]]
        in_place = [self._is_usable_in_place(*pair) for pair in zip(sources, destinations, strict=True)]
        if all(in_place):
            yield 0, list(sources)
            return
        while len(self._buffers) < len(sources):
            self._buffers.append(torch.empty(_CHUNK_VALUES, device=self._device))
        for start in range(0, len(sources[0]), _CHUNK_VALUES):
            span = slice(start, start + _CHUNK_VALUES)
            chunks = [source[span] for source in sources]
            for index, chunk in enumerate(chunks):
                if not in_place[index]:
                    chunks[index] = self._buffers[index][: len(chunk)]
                    mapped.copy(chunks[index], chunk)
            yield start, chunks
            for index, target in enumerate(targets):
                if not in_place[index]:
                    mapped.copy(target[span], chunks[index])

    def _is_usable_in_place(self, source: Tensor, destination: Tensor) -> bool:
        is_resident = source.device == self._device and not mapped.is_mapped(source)
        return is_resident and source.data_ptr() == destination.data_ptr()
