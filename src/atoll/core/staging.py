"""Arithmetic on flat tensors that lie in files or on another device, through a few buffers that stay in the cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from atoll.core import mapped

_VALUES = 2**19


class Staging:
    """For one thread at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers = list[Tensor]()

    def through(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        """Matching runs of the `sources`, with their start. What is left in the first few goes to the `targets`."""
        aims = [*targets, *sources[len(targets) :]]
        direct = [
            source.device == self._device and not mapped.is_mapped(source) and source.data_ptr() == aim.data_ptr()
            for source, aim in zip(sources, aims, strict=True)
        ]
        if all(direct):
            yield 0, list(sources)
            return
        self._buffers += [torch.empty(_VALUES, device=self._device) for _ in sources[len(self._buffers) :]]
        for start in range(0, len(sources[0]), _VALUES):
            runs = [source[start : start + _VALUES] for source in sources]
            for index in (index for index, is_direct in enumerate(direct) if not is_direct):
                mapped.copy(staged := self._buffers[index][: len(runs[index])], runs[index])
                runs[index] = staged
            yield start, runs
            for target, run, is_direct in zip(targets, runs, direct, strict=False):
                if not is_direct:
                    mapped.copy(target[start : start + _VALUES], run)
