"""Where weights are kept. Those that do not fit slide through memory, two units at a time (TPI-LLM)."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device import side_thread
from atoll.core.files import cache_dir
from atoll.serving.kv_cache.cache import zeros
from atoll.serving.runner.linear import Allocate

_ARENA_BYTES = 64 << 20
_LINE = 64
_SYSTEM_PAGE = 4096


class WeightWindow:
    """A unit is a block, or a slice of the head. They are used in the order of their numbers, round and round."""

    def __init__(self, device: torch.device, streamed: Sequence[int]) -> None:
        self._device = device
        self._order = sorted(streamed)
        self._units: dict[int, list[tuple[Tensor, Tensor]]] = {unit: [] for unit in streamed}
        self._shelf = mapped.MmapAllocator(cache_dir("scratch"))
        self._free = torch.empty(0, dtype=torch.uint8)
        self._thread: ThreadPoolExecutor | None = side_thread("atoll-window", device) if streamed else None
        self._ahead: tuple[int, Future[None]] | None = None

    @property
    def is_streaming(self) -> bool:
        return bool(self._units)

    def allocator(self, unit: int) -> Allocate:
        return partial(self._on_disk, unit) if unit in self._units else self._in_memory

    def enter(self, unit: int) -> None:
        if unit not in self._units or not self._thread:
            return
        if self._ahead:
            self._ahead[1].result()
        if not self._ahead or self._ahead[0] != unit:
            if self._ahead:
                self.leave(self._ahead[0])  # A pass that needs no logits skips the head.
            self._bring(unit)
        following = self._order[(self._order.index(unit) + 1) % len(self._order)]
        self._ahead = (following, self._thread.submit(self._bring, following)) if following != unit else None

    def leave(self, unit: int) -> None:
        for live, stored in self._units.get(unit, ()):
            live.data = stored
            mapped.release(stored)

    def _bring(self, unit: int) -> None:
        for live, stored in self._units[unit]:
            if self._device.type == "cpu":
                stored.view(-1).view(torch.uint8)[::_SYSTEM_PAGE].max()
            else:
                live.data = stored.to(self._device)
                mapped.release(stored)

    def _on_disk(self, unit: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        mapped.reserve(stored := self._shelf.zeros(shape, dtype))
        self._units[unit].append((live := torch.nn.Parameter(stored, requires_grad=False), stored))
        return live

    def _in_memory(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """On a CPU they lie end to end, in huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if self._device.type != "cpu" or size > _ARENA_BYTES // 4:
            return zeros(shape, dtype, self._device)
        if size > len(self._free):
            self._free = zeros([_ARENA_BYTES], torch.uint8, self._device)
        taken = self._free[:size]
        self._free = self._free[size + -size % _LINE :]
        return taken.view(dtype).view(tuple(shape))
