"""A referee against recorded delays, in simulated time. This is how a code's parameters are chosen."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from statistics import median

from atoll.sync.rounds.scheduler import CommitRecord, RoundScheduler, RoundTask, TaskResult

_STALL = 0.25
"""A step that took this much longer than the island's usual time held a stall."""


@dataclass(frozen=True)
class DelayProfile:
    """It repeats after `length_s`."""

    token_s: Sequence[float]
    stalls: Sequence[Sequence[tuple[float, float]]]
    """For each island, when it stopped and went on, in order."""
    exchange_s: float
    """What one result takes to reach the others."""
    length_s: float

    @classmethod
    def of(
        cls, compute_s: Sequence[Sequence[float]], tokens: Sequence[Sequence[int]], exchange_s: float
    ) -> "DelayProfile":
        """From each step's figures for each island, in a run that waited for all."""
        starts = list(accumulate((max(step) + exchange_s for step in compute_s), initial=0.0))
        token_s = []
        stalls = []
        for seconds, counts in zip(zip(*compute_s, strict=True), zip(*tokens, strict=True), strict=True):
            token_s.append(usual := median(s / n for s, n in zip(seconds, counts, strict=True) if n))
            steps = zip(starts, seconds, counts, strict=False)
            stalls.append([(at, at + s - n * usual) for at, s, n in steps if n and s > (1 + _STALL) * n * usual])
        return cls(token_s, stalls, exchange_s, starts[-1])

    def end_of(self, island: int, start: float, tokens: int) -> float:
        left_s = tokens * self.token_s[island]
        for stop, go_on in self._stalls_after(island, start):
            if start + left_s <= stop:
                break
            start, left_s = go_on, left_s - max(stop - start, 0.0)
        return start + left_s

    @cached_property
    def _ends(self) -> list[list[float]]:
        return [[end for _, end in stalls] for stalls in self.stalls]

    def _stalls_after(self, island: int, time: float) -> Iterator[tuple[float, float]]:
        stalls, (lap, within) = self.stalls[island], divmod(time, self.length_s)
        for index in count(bisect_right(self._ends[island], within)) if stalls else ():
            offset = (lap + index // len(stalls)) * self.length_s
            yield offset + stalls[index % len(stalls)][0], offset + stalls[index % len(stalls)][1]


def replay(referee: RoundScheduler, profile: DelayProfile) -> Iterator[tuple[float, CommitRecord]]:
    """Each verdict, and its time. Islands take their tasks in order, and drop one as soon as it is cancelled."""
    team = referee.team
    queues: list[dict[int, RoundTask]] = [{} for _ in range(team.size)]
    owners: dict[int, int] = {}
    doing: dict[int, int] = {}
    link_free = [0.0] * team.size
    events: list[tuple[float, int, TaskResult, bool]] = []
    """The end of a task's computing, or with True the arrival of its result."""
    now = 0.0
    step = team.steps.start
    order = count()
    free = set[int]()
    cost_of: dict[int, dict[int, int]] = {}
    back_at: list[tuple[float, int]] = []
    while step in team.steps:
        ruling = referee.decide(now)
        for task in ruling.tasks:
            queues[task.island][task.id] = task
            owners[task.id] = task.island
            free.add(task.island)
        for cancelled in ruling.cancelled:
            if queues[island := owners.pop(cancelled)].pop(cancelled, None) and doing.get(island) == cancelled:
                del doing[island]
                free.add(island)
        for verdict in ruling.verdicts:
            yield now, verdict
            cost_of.pop(step, None)
            step = step + 1
            free = set(range(team.size))
        if ruling.verdicts or now == 0:
            back_at = sorted(((profile.end_of(island, now, 0), island) for island in range(team.size)), reverse=True)
        for island in free - doing.keys():
            if ready := next((task for task in queues[island].values() if task.after < step), None):
                if ready.step not in cost_of:
                    cost_of[ready.step] = dict(zip(*team.rows(ready.step), strict=True))
                tokens = sum(cost_of[ready.step][row] for _, rows in ready.parts for row in rows)
                doing[island], end = ready.id, profile.end_of(island, now, tokens)
                heapq.heappush(
                    events, (end, next(order), TaskResult(ready.id, ready.step, 0.0, tokens, end - now), False)
                )
        free = set()
        next_event = events[0][0] if events else math.inf
        now = max(now, min(next_event, referee.wake_at, back_at[-1][0] if back_at else math.inf), 1e-12)
        assert now < math.inf or step not in team.steps, "Nothing is left that could end the step."
        while back_at and back_at[-1][0] <= now:
            referee.reached[back_at.pop()[1]] = step
        while events and events[0][0] <= now:
            _, _, result, arrived = heapq.heappop(events)
            if arrived:
                referee.hear(result, now)
            elif doing.get(island := owners.get(result.task, -1)) == result.task:
                del doing[island], queues[island][result.task]
                free.add(island)
                link_free[island] = max(link_free[island], now) + profile.exchange_s
                heapq.heappush(events, (link_free[island], next(order), result, True))
