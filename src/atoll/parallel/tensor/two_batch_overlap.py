"""Overlaps tensor-parallel communication with compute by running a micro-batch as two halves (TokenWeave).

Each half has its own thread, and they take turns inside the regions. While one computes, the other reduce-scatters its
last result, adds and normalizes its own tokens, and all-gathers them again. The blocks' code is unchanged.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from atoll.core.device import make_current
from atoll.parallel.tensor.region import Turn

T = TypeVar("T")


class _TurnState:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holder = 0
        self.done: set[int] = set()
        self.failed = False


class _HalfTurn(Turn):
    def __init__(self, state: _TurnState, index: int) -> None:
        self._state = state
        self._index = index

    def acquire(self) -> None:
        state = self._state
        with state.changed:
            state.changed.wait_for(lambda: state.holder == self._index or state.done)
            if state.failed:
                raise _OtherHalfFailed

    def release(self) -> None:
        with self._state.changed:
            self._state.holder = 1 - self._index
            self._state.changed.notify_all()


class _OtherHalfFailed(Exception):
    pass


class TwoBatchOverlap:
    def __init__(self, device: torch.device) -> None:
        self._state = _TurnState()
        self.turns = [_HalfTurn(self._state, index) for index in range(2)]
        self._second_thread = ThreadPoolExecutor(1, "atoll-half", make_current, (device,))

    def run(self, work: Callable[[T], None], halves: Sequence[T]) -> None:
        if len(halves) == 1:
            return work(halves[0])
        self._state.holder = 0
        self._state.done = set()
        second = self._second_thread.submit(self._run_half, 1, work, halves[1])
        self._run_half(0, work, halves[0])
        second.result()

    def _run_half(self, index: int, work: Callable[[T], None], half: T) -> None:
        try:
            # An accelerator's backward would otherwise run both halves on one thread of its own.
            with torch.autograd.set_multithreading_enabled(False):
                work(half)
        except _OtherHalfFailed:
            pass
        except BaseException:
            self._state.failed = True
            raise
        finally:
            with self._state.changed:
                self._state.done.add(index)
                self._state.changed.notify_all()
