"""TokenWeave: a pass in two halves, each on its own thread, which take turns inside the regions.

While one computes, the other sums its last result, adds and normalises its own tokens, and gathers them again. The
blocks' code is unchanged.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from atoll.core.device import pick_device
from atoll.parallel.tensor.region import Turn

T = TypeVar("T")


class _Turns:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holder = 0
        self.done: set[int] = set()
        self.failed = False


class _Half(Turn):
    def __init__(self, turns: _Turns, index: int) -> None:
        self._turns = turns
        self._index = index

    def take(self) -> None:
        turns = self._turns
        with turns.changed:
            turns.changed.wait_for(lambda: turns.holder == self._index or turns.done)
            if turns.failed:
                raise _Abandoned

    def give(self) -> None:
        with self._turns.changed:
            self._turns.holder = 1 - self._index
            self._turns.changed.notify_all()


class _Abandoned(Exception):
    """The other half has failed."""


class TwoBatchOverlap:
    def __init__(self, device: torch.device) -> None:
        self._turns = _Turns()
        self.turns = [_Half(self._turns, index) for index in range(2)]
        self._second = ThreadPoolExecutor(1, "atoll-half", pick_device, (device.index or 0,))

    def run(self, work: Callable[[T], None], halves: Sequence[T]) -> None:
        if len(halves) == 1:
            return work(halves[0])
        self._turns.holder, self._turns.done = 0, set()
        second = self._second.submit(self._run_half, 1, work, halves[1])
        self._run_half(0, work, halves[0])
        second.result()

    def _run_half(self, index: int, work: Callable[[T], None], half: T) -> None:
        try:
            # An accelerator's backward would otherwise run both halves on one thread of its own.
            with torch.autograd.set_multithreading_enabled(False):
                work(half)
        except _Abandoned:
            pass
        except BaseException:
            self._turns.failed = True
            raise
        finally:
            with self._turns.changed:
                self._turns.done.add(index)
                self._turns.changed.notify_all()


class BlockHooks:
    """To something that the halves share: the first to come opens it, and the last to go closes it."""

    def __init__(self, num_halves: int, open: Callable[[int], None], close: Callable[[int], None]) -> None:
        self._num_halves = num_halves
        self._open = open
        self._close = close
        self._lock = threading.Lock()
        self._opened = set[int]()
        self._gone = Counter[int]()

    def enter(self, key: int) -> None:
        with self._lock:
            if key not in self._opened:
                self._opened.add(key)
                self._open(key)

    def leave(self, key: int) -> None:
        with self._lock:
            self._gone[key] += 1
            if self._gone[key] == self._num_halves:
                self._close(key)
