"""Allocates a rank's weights. Those that do not fit are streamed from disk, through a sliding window (TPI-LLM)."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device import side_thread
from atoll.core.files import cache_dir
from atoll.kernels.base import Allocate, Backend, Place

_SLAB_BYTES = 64 << 20
_CACHE_LINE_BYTES = 64
_OS_PAGE_BYTES = 4096


class _StreamedTensor(NamedTuple):
    live: Tensor
    """What the model computes with."""
    on_disk: Tensor


class _Prefetch(NamedTuple):
    unit: int
    future: Future[None]


class WeightWindow:
    """A unit is a block, or a slice of the head. Each forward pass uses the units in the order of their numbers."""

    def __init__(self, backend: Backend, streamed_units: Sequence[int]) -> None:
        self._backend = backend
        self._order = sorted(streamed_units)
        self._streamed: dict[int, list[_StreamedTensor]] = {unit: [] for unit in streamed_units}
        self._disk = mapped.MmapAllocator(cache_dir("scratch"))
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._thread: ThreadPoolExecutor | None = side_thread("atoll-window", backend.device) if self._order else None
        self._prefetch: _Prefetch | None = None

    @property
    def is_streaming(self) -> bool:
        return bool(self._streamed)

    def allocator(self, unit: int) -> Allocate:
        return partial(self._allocate_on_disk, unit) if unit in self._streamed else self._allocate_in_memory

    def placer(self, unit: int) -> Place:
        return partial(self._place, unit)

    def enter(self, unit: int) -> None:
        """Wait until the unit is in memory, and start to prefetch the next."""
        if unit not in self._streamed or not self._thread:
            return
        if self._prefetch is None:
            self._load(unit)
        else:
            self._prefetch.future.result()
            if self._prefetch.unit != unit:
                self.leave(self._prefetch.unit)  # A forward pass that needs no logits skips the head.
                self._load(unit)
        following = self._order[(self._order.index(unit) + 1) % len(self._order)]
        self._prefetch = _Prefetch(following, self._thread.submit(self._load, following)) if following != unit else None

    def leave(self, unit: int) -> None:
        for live, on_disk in self._streamed.get(unit, ()):
            live.data = on_disk
            mapped.release(on_disk)

    def _load(self, unit: int) -> None:
        for live, on_disk in self._streamed[unit]:
            if self._backend.uses_host_memory:
                # Reading one byte of each page brings the file into memory.
                on_disk.view(-1).view(torch.uint8)[::_OS_PAGE_BYTES].max()
            else:
                live.data = on_disk.to(self._backend.device)
                mapped.release(on_disk)

    def _allocate_on_disk(self, unit: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        on_disk = self._disk.zeros(shape, dtype)
        mapped.reserve(on_disk)
        return self._stream(unit, on_disk)

    def _place(self, unit: int, weights: Tensor) -> Tensor:
        if mapped.is_mapped(weights) and weights.is_contiguous():
            if unit in self._streamed:
                return self._stream(unit, weights)
            if self._backend.uses_host_memory:
                return weights
        placed = self.allocator(unit)(weights.shape, weights.dtype)
        mapped.copy(placed, weights)
        return placed

    def _stream(self, unit: int, on_disk: Tensor) -> Tensor:
        live = torch.nn.Parameter(on_disk, requires_grad=False)
        self._streamed[unit].append(_StreamedTensor(live, on_disk))
        return live

    def _allocate_in_memory(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In the host's memory small tensors lie end to end, in slabs of huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if not self._backend.uses_host_memory or size > _SLAB_BYTES // 4:
            return self._backend.zeros(shape, dtype)
        if size > len(self._slab):
            self._slab = self._backend.zeros([_SLAB_BYTES], torch.uint8)
        taken = self._slab[:size]
        self._slab = self._slab[size + -size % _CACHE_LINE_BYTES :]
        return taken.view(dtype).view(tuple(shape))
