"""Gives up an all-reduce that a stalled island holds up. While no island stalls, it sends nothing.

A long wait alone may be a slow link. So the coordinator gives a step up only if some island says that its computation
has stalled, or has fallen silent, and only before the coordinator's own vote, without which nobody commits.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import Any

from torch import Tensor

from atoll.net.collectives.link import Pending
from atoll.sync.rounds.messages import Busy, RoundMessages, VoidStep, Waiting
from atoll.sync.work import Interrupted

_MIN_PATIENCE_S = 0.3
_SILENT_S = 0.6
"""More than two heartbeats."""
_POLL_S = 0.02
_SLOW_PATIENCE_FACTOR = 3
"""An island that still makes progress is given this multiple of the patience."""


class StallGuard:
    def __init__(self, messages: RoundMessages, take_over: Callable[[int, list[int]], None]) -> None:
        """`take_over` starts a scheduler at a step, given the late ranks. Any thread may call it."""
        self._messages = messages
        self._link = messages.link
        self._take_over = take_over
        self.computed_step = 0
        """The caller sets this when the island has finished its samples of a step."""
        self._voted_step = 0
        self._progressed_at = time.perf_counter()
        self._void_steps: dict[int, VoidStep] = {}
        self._num_stalls = [0] * messages.link.size
        self._steps_s: deque[float] = deque(maxlen=5)
        self._waits_s: deque[float] = deque(maxlen=5)
        messages.on(Waiting, self._on_waiting)
        messages.on(Busy, self._on_busy)
        messages.on(VoidStep, self._on_void_step)

    @property
    def coordinator_rank(self) -> int:
        """All would wait for a coordinator whose whole process stalls, so it is the island that has stalled least."""
        return self._num_stalls.index(min(self._num_stalls))

    def observe(self, compute_s: Sequence[float]) -> None:
        """Every island passes the same compute times, for each all-reduced step."""
        if self._steps_s:
            stalled_s = 2 * median_low(self._steps_s) + _MIN_PATIENCE_S
            for rank, seconds in enumerate(compute_s):
                if seconds > stalled_s:
                    self._num_stalls[rank] += 1
        self._steps_s.append(max(compute_s))

    def check(self, step: int) -> None:
        """Call this whenever the step's computation makes progress."""
        self._progressed_at = time.perf_counter()
        if step in self._void_steps:
            raise Interrupted

    def await_sums(self, step: int, sums: Sequence[Pending[Any]], may_give_up: bool) -> bool:
        """Wait until they have ended, even in failure. False means that the step has been given up."""
        start = time.perf_counter()
        is_valid = self._await(step, sums, may_give_up)
        if is_valid:
            self._waits_s.append(time.perf_counter() - start)
        return is_valid

    def await_step_totals(self, step: int, total: Pending[Any], may_give_up: bool) -> bool:
        """`await_sums`, in the middle of the step's computation. Meanwhile this island does not count as stalled."""
        before = self.computed_step
        self.computed_step = step
        is_valid = self._await(step, [total], may_give_up)
        self._progressed_at = time.perf_counter()
        self.computed_step = before
        return is_valid

    def _await(self, step: int, sums: Sequence[Pending[Any]], may_give_up: bool) -> bool:
        start = time.perf_counter()
        num_complaints = 0
        patience_s = self._patience_s if may_give_up and len(self._waits_s) > 1 else math.inf
        for pending in sums:
            while step not in self._void_steps and not pending.ends_within(_POLL_S):
                waited_s = time.perf_counter() - start
                if waited_s > patience_s * (1 + num_complaints / 2):
                    num_complaints += 1
                    still_s = 0.0 if waited_s > _SLOW_PATIENCE_FACTOR * patience_s else patience_s / 2
                    self._messages.send(Waiting(step, self.coordinator_rank, still_s))
                if num_complaints and self._link.rank == self.coordinator_rank:
                    silent = self._silent_ranks()
                    if silent:
                        self._give_up(step, silent)
        return step not in self._void_steps

    def vote(self, step: int) -> bool:
        """Whether this island may vote for the step's sum."""
        with self._messages.changed:
            self._voted_step = max(self._voted_step, step)
            return step not in self._void_steps

    def await_votes(self, step: int, votes: Pending[Any]) -> bool:
        while step not in self._void_steps and not votes.ends_within(_POLL_S):
            pass
        return step not in self._void_steps

    def take_void(self, step: int) -> tuple[int, list[int]]:
        """The coordinator and the late ranks of a step that was given up. A vote may tell of it before `VoidStep`."""
        with self._messages.changed:
            while step not in self._void_steps:
                self._messages.wait()
            coordinator_rank = self.coordinator_rank
            late = self._void_steps.pop(step).late
        for rank in late:
            self._num_stalls[rank] += 1
        return coordinator_rank, late

    @property
    def _patience_s(self) -> float:
        """Waiting is right for as long as doing without would take: the whole step again, and results sent to all."""
        size = self._link.size
        wait_s = median_low(self._waits_s)
        return max(_MIN_PATIENCE_S, median_low(self._steps_s) * size / (size - 1) + wait_s * (1 + size / 2))

    def _silent_ranks(self) -> list[int]:
        link = self._link
        return [rank for rank in range(link.size) if rank != link.rank and link.quiet_s(rank) > _SILENT_S]

    def _on_waiting(self, _sender: int, waiting: Waiting, _body: Tensor) -> None:
        if self.computed_step < waiting.step and time.perf_counter() - self._progressed_at >= waiting.still_s:
            self._messages.send(Busy(waiting.step), [waiting.coordinator_rank])

    def _on_busy(self, sender: int, busy: Busy, _body: Tensor) -> None:
        self._give_up(busy.step, [sender])

    def _on_void_step(self, _sender: int, void: VoidStep, _body: Tensor) -> None:
        self._void_steps[void.step] = void

    def _give_up(self, step: int, late: list[int]) -> None:
        with self._messages.changed:
            if self._voted_step < step:
                self._voted_step = step
                self._messages.send(VoidStep(step, late))
                self._take_over(step, late)
