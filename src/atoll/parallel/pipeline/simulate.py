"""Simulates when each pass of a pipeline schedule would run, given what the passes cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from atoll.parallel.pipeline.schedule import Pass, Schedule

# For each kind of pass, one time, or one for each stage (for S and T, each rank).
Costs = Mapping[str, float | Sequence[float]]


class TimedPass(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    timeline: Mapping[Pass, TimedPass]
    length: float
    idle_share: float  # Of all the ranks' time, from the first pass's start to the last one's end.
    peaks: tuple[int, ...]  # For each rank, the most stage activations alive at once.


def simulate(schedule: Schedule, costs: Costs, latency: float = 0.0) -> Simulation:
    """Run each pass as early as it can; a result reaches another rank `latency` after its pass ends.

    Where the backward is not split, B also pays W's cost, if given, so one table serves every schedule.
    """
    if not latency >= 0:
        raise ValueError(f"The latency is {latency}; it must be at least 0.")
    table = {kind: _times(schedule, costs, kind) for kind in sorted(schedule.kinds)}
    if "B" in table and "W" in costs and not schedule.splits_backward:
        table["B"] = [b + w for b, w in zip(table["B"], _times(schedule, costs, "W"), strict=True)]
    timeline: dict[Pass, TimedPass] = {}
    clocks = [0.0] * len(schedule.orders)
    busy = 0.0
    for step in schedule.walk():
        rank = schedule.rank_of(step)
        cost = table[step.kind][step.stage]
        start = clocks[rank]
        for other in schedule.inputs(step):
            if schedule.rank_of(other) != rank:
                start = max(start, timeline[other].end + latency)
        clocks[rank] = start + cost
        timeline[step] = TimedPass(start, clocks[rank])
        busy += cost
    length = max(clocks)
    idle_share = max(0.0, 1 - busy / (length * len(clocks))) if length else 0.0
    return Simulation(timeline, length, idle_share, _peaks(schedule))


def _times(schedule: Schedule, costs: Costs, kind: str) -> list[float]:
    if kind not in costs:
        raise ValueError(f"The schedule has {kind} passes, but costs are given only for {sorted(costs)}.")
    cost = costs[kind]
    count = len(schedule.orders if kind in "ST" else schedule.owners)
    times = list(cost) if isinstance(cost, Sequence) else [cost] * count
    if len(times) != count or not all(time >= 0 for time in times):
        raise ValueError(f"The cost of {kind} is {cost}; give one time or {count}, each at least 0.")
    return times


def _peaks(schedule: Schedule) -> tuple[int, ...]:
    """An activation lives from its F to its B, or to its W where split. Without a backward, none is kept."""
    change = {"F": 1, "W" if schedule.splits_backward else "B": -1} if schedule.runs_backward else {}
    return tuple(max(accumulate(change.get(step.kind, 0) for step in order)) for order in schedule.orders)
