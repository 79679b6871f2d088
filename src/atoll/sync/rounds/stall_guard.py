"""The way out of an all-reduce that a stalled island holds up. While none stalls, it sends nothing.

A long wait alone may be a slow link. So the referee gives a step up only if some island says that its
computing has stalled, or has fallen silent, and only before the referee's own vote, without which nobody commits.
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

MIN_PATIENCE_S = 0.3
_SILENT_S = 0.6
"""More than two heartbeats."""
_POLL_S = 0.02
_CRAWLING = 3
"""An island that still moves is given so many times the patience."""


class StallGuard:
    def __init__(self, notes: RoundMessages, lead: Callable[[int, list[int]], None]) -> None:
        """`lead` starts a referee from a step, with the islands that are late. It may be called on any thread."""
        self._notes = notes
        self._link = notes.link
        self._lead = lead
        self.computed = 0
        """Set it to the step whose rows this island has finished."""
        self._voted = 0
        self._moved_at = time.perf_counter()
        self._voids: dict[int, VoidStep] = {}
        self._num_stalls = [0] * notes.link.size
        self._steps_s: deque[float] = deque(maxlen=5)
        self._waits_s: deque[float] = deque(maxlen=5)
        notes.on(Waiting, self._on_waiting)
        notes.on(Busy, lambda sender, busy, _: self._give_up(busy.step, [sender]))
        notes.on(VoidStep, lambda _, void, __: self._voids.__setitem__(void.step, void))

    @property
    def referee(self) -> int:
        """All would wait for a referee whose whole process stalls, so it is the island that has stalled least."""
        return self._num_stalls.index(min(self._num_stalls))

    def observe(self, compute_s: Sequence[float]) -> None:
        """Every island gives it the same figures, of each step that was summed."""
        for rank, seconds in enumerate(compute_s if self._steps_s else ()):
            self._num_stalls[rank] += seconds > 2 * median_low(self._steps_s) + MIN_PATIENCE_S
        self._steps_s.append(max(compute_s))

    def check(self, step: int) -> None:
        """Call it as the step's computing moves on."""
        self._moved_at = time.perf_counter()
        if step in self._voids:
            raise Interrupted

    def await_sums(self, step: int, sums: Sequence[Pending[Any]], impatient: bool) -> bool:
        """Until they have ended, well or not. False means that the step has been given up."""
        start = time.perf_counter()
        if stands := self._await(step, sums, impatient):
            self._waits_s.append(time.perf_counter() - start)
        return stands

    def await_survey(self, step: int, total: Pending[Any], impatient: bool) -> bool:
        """The same, in the middle of the step's computing. Meanwhile this island is not the one that has stalled."""
        before = self.computed
        self.computed = step
        stands = self._await(step, [total], impatient)
        self._moved_at = time.perf_counter()
        self.computed = before
        return stands

    def _await(self, step: int, sums: Sequence[Pending[Any]], impatient: bool) -> bool:
        start = time.perf_counter()
        num_said = 0
        patience_s = self._patience_s if impatient and len(self._waits_s) > 1 else math.inf
        for pending in sums:
            while step not in self._voids and not pending.ends_within(_POLL_S):
                if (waited_s := time.perf_counter() - start) > patience_s * (1 + num_said / 2):
                    num_said += 1
                    still_s = 0.0 if waited_s > _CRAWLING * patience_s else patience_s / 2
                    self._notes.tell(Waiting(step, self.referee, still_s))
                if num_said and self._link.rank == self.referee and (silent := self._silent()):
                    self._give_up(step, silent)
        return step not in self._voids

    def vote(self, step: int) -> bool:
        """Whether this island may vote for the step's sum."""
        with self._notes.changed:
            self._voted = max(self._voted, step)
            return step not in self._voids

    def await_votes(self, step: int, votes: Pending[Any]) -> bool:
        while step not in self._voids and not votes.ends_within(_POLL_S):
            pass
        return step not in self._voids

    def take_void(self, step: int) -> tuple[int, list[int]]:
        """The referee of a step that has been given up, and who was late. A vote may tell of it before the note."""
        with self._notes.changed:
            while step not in self._voids:
                self._notes.wait()
            referee = self.referee
            late = self._voids.pop(step).late
        for rank in late:
            self._num_stalls[rank] += 1
        return referee, late

    @property
    def _patience_s(self) -> float:
        """Waiting is right for as long as doing without would take: the whole step again, and results sent to all."""
        size = self._link.size
        wait_s = median_low(self._waits_s)
        return max(MIN_PATIENCE_S, median_low(self._steps_s) * size / (size - 1) + wait_s * (1 + size / 2))

    def _silent(self) -> list[int]:
        link = self._link
        return [rank for rank in range(link.size) if rank != link.rank and link.quiet_s(rank) > _SILENT_S]

    def _on_waiting(self, _sender: int, waiting: Waiting, _body: Tensor) -> None:
        if self.computed < waiting.step and time.perf_counter() - self._moved_at >= waiting.still_s:
            self._notes.tell(Busy(waiting.step), [waiting.referee])

    def _give_up(self, step: int, late: list[int]) -> None:
        with self._notes.changed:
            if self._voted < step:
                self._voted = step
                self._notes.tell(VoidStep(step, late))
                self._lead(step, late)
