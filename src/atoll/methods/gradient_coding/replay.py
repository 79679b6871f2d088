"""Runs a round scheduler against recorded delays in simulated time, to choose a gradient code's parameters."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from statistics import median
from typing import NamedTuple

from atoll.sync.rounds.scheduler import Assignment, CommitRecord, RoundScheduler, RoundTask, TaskResult

_STALL_THRESHOLD = 0.25
"""A step that took this much longer than the island's usual time held a stall."""


@dataclass(frozen=True)
class DelayProfile:
    """The islands' speeds and stalls over time. The stalls repeat after `length_s`."""

    token_s: Sequence[float]
    stalls: Sequence[Sequence[tuple[float, float]]]
    """For each island, when it stalled and resumed, in order."""
    exchange_s: float
    """The seconds that one result takes to reach the others."""
    length_s: float

    @classmethod
    def of(
        cls, compute_s: Sequence[Sequence[float]], tokens: Sequence[Sequence[int]], exchange_s: float
    ) -> "DelayProfile":
        """From the figures of a run that waited for all islands, indexed by step and then by island."""
        starts = list(accumulate((max(step) + exchange_s for step in compute_s), initial=0.0))
        token_s = []
        stalls = []
        for seconds, counts in zip(zip(*compute_s, strict=True), zip(*tokens, strict=True), strict=True):
            steps = [step for step in zip(starts, seconds, counts, strict=False) if step[2]]
            usual_s = median(took_s / num_tokens for _, took_s, num_tokens in steps)
            token_s.append(usual_s)
            stalls.append(
                [
                    (start, start + took_s - num_tokens * usual_s)
                    for start, took_s, num_tokens in steps
                    if took_s > (1 + _STALL_THRESHOLD) * num_tokens * usual_s
                ]
            )
        return cls(token_s, stalls, exchange_s, starts[-1])

    def end_of(self, island: int, start: float, tokens: int) -> float:
        """When the island finishes so many tokens."""
        left_s = tokens * self.token_s[island]
        for stalled_at, resumed_at in self._stalls_after(island, start):
            if start + left_s <= stalled_at:
                break
            left_s -= max(stalled_at - start, 0.0)
            start = resumed_at
        return start + left_s

    @cached_property
    def _ends(self) -> list[list[float]]:
        return [[end for _, end in stalls] for stalls in self.stalls]

    def _stalls_after(self, island: int, time: float) -> Iterator[tuple[float, float]]:
        stalls = self.stalls[island]
        if not stalls:
            return
        lap, within = divmod(time, self.length_s)
        for index in count(bisect_right(self._ends[island], within)):
            offset = (lap + index // len(stalls)) * self.length_s
            stalled_at, resumed_at = stalls[index % len(stalls)]
            yield offset + stalled_at, offset + resumed_at


def replay(scheduler: RoundScheduler, profile: DelayProfile) -> Iterator[tuple[float, CommitRecord]]:
    """Each commit, and its time. Islands take their tasks in order, and drop one as soon as it is cancelled."""
    return _Simulation(scheduler, profile).run()


class _Event(NamedTuple):
    time: float
    order: int
    result: TaskResult
    is_arrival: bool
    """Otherwise it is the end of the task's computation."""


class _Simulation:
    def __init__(self, scheduler: RoundScheduler, profile: DelayProfile) -> None:
        self._scheduler = scheduler
        self._profile = profile
        self._context = scheduler.context
        self._islands = range(self._context.world_size)
        self._now = 0.0
        self._step = self._context.steps.start
        self._queues: list[dict[int, RoundTask]] = [{} for _ in self._islands]
        self._island_of_task: dict[int, int] = {}
        self._running: dict[int, int] = {}
        """The task's id, by island."""
        self._may_start: set[int] = set()
        self._link_free_at = [0.0 for _ in self._islands]
        self._events: list[_Event] = []
        self._order = count()
        self._costs: dict[int, dict[int, int]] = {}
        """By step and sample."""
        self._reaches_step_at: list[tuple[float, int]] = []
        """When each island is out of any stall and begins the current step, latest first."""

    def run(self) -> Iterator[tuple[float, CommitRecord]]:
        while self._step in self._context.steps:
            assignment = self._scheduler.decide(self._now)
            self._take(assignment)
            for commit in assignment.commits:
                yield self._now, commit
            self._start_tasks()
            self._advance_clock()
            self._handle_events()

    def _take(self, assignment: Assignment) -> None:
        for task in assignment.tasks:
            self._queues[task.island][task.id] = task
            self._island_of_task[task.id] = task.island
            self._may_start.add(task.island)
        for task_id in assignment.cancelled:
            island = self._island_of_task.pop(task_id)
            if self._queues[island].pop(task_id, None) and self._running.get(island) == task_id:
                del self._running[island]
                self._may_start.add(island)
        for _ in assignment.commits:
            self._costs.pop(self._step, None)
            self._step += 1
            self._may_start = set(self._islands)
        if assignment.commits or self._now == 0:
            times = [(self._profile.end_of(island, self._now, 0), island) for island in self._islands]
            self._reaches_step_at = sorted(times, reverse=True)

    def _start_tasks(self) -> None:
        for island in self._may_start - self._running.keys():
            if task := next((task for task in self._queues[island].values() if task.after < self._step), None):
                tokens = self._tokens(task)
                end = self._profile.end_of(island, self._now, tokens)
                self._running[island] = task.id
                self._push(end, TaskResult(task.id, task.step, 0.0, tokens, end - self._now), is_arrival=False)
        self._may_start = set()

    def _advance_clock(self) -> None:
        next_time = self._scheduler.wake_at
        if self._events:
            next_time = min(next_time, self._events[0].time)
        if self._reaches_step_at:
            next_time = min(next_time, self._reaches_step_at[-1][0])
        self._now = max(self._now, next_time, 1e-12)
        assert self._now < math.inf or self._step not in self._context.steps, "Nothing is left that could end the step."

    def _handle_events(self) -> None:
        while self._reaches_step_at and self._reaches_step_at[-1][0] <= self._now:
            _, island = self._reaches_step_at.pop()
            self._scheduler.reached[island] = self._step
        while self._events and self._events[0].time <= self._now:
            event = heapq.heappop(self._events)
            if event.is_arrival:
                self._scheduler.add_result(event.result, self._now)
            else:
                self._send_unless_cancelled(event.result)

    def _send_unless_cancelled(self, result: TaskResult) -> None:
        island = self._island_of_task.get(result.task)
        if island is None or self._running.get(island) != result.task:
            return
        del self._running[island], self._queues[island][result.task]
        self._may_start.add(island)
        self._link_free_at[island] = max(self._link_free_at[island], self._now) + self._profile.exchange_s
        self._push(self._link_free_at[island], result, is_arrival=True)

    def _push(self, time: float, result: TaskResult, is_arrival: bool) -> None:
        heapq.heappush(self._events, _Event(time, next(self._order), result, is_arrival))

    def _tokens(self, task: RoundTask) -> int:
        if task.step not in self._costs:
            self._costs[task.step] = dict(zip(*self._context.samples(task.step), strict=True))
        return sum(self._costs[task.step][sample] for _, samples in task.parts for sample in samples)
