"""A run among machines that fail: when each island is up, and which checkpoint interval keeps most of its work."""

import math
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import simpy

from atoll.planning.hardware.machines import DAY_S, Machine
from atoll.planning.simulate.timeline import TimelineSpan, Track
from atoll.planning.traces import FaultTrace

_FAULTS = 1000
_MOST_LOOKUPS = 200_000
_DRAWN_FAULTS = 12
_REPAIR_S = 5.5 * DAY_S
"""The mean in InfiniteHBD's trace. It counts only where spares are limited."""
_GRID = 1.2


class Outage(NamedTuple):
    start_s: float
    end_s: float
    machine: int


class CheckpointCosts(NamedTuple):
    blocked_s: float
    """For which training stands still."""
    writing_s: float
    """Until the checkpoint is whole, and also what loading one takes."""


@dataclass(frozen=True)
class RunLifetime:
    """It does not depend on the layout."""

    islands: list[list[TimelineSpan]]
    up: list[tuple[float, float]]
    """When any island trains."""
    length_s: float
    losses: int

    def goodput(self, shares: Sequence[float], interval_s: float, saving: CheckpointCosts, stall_s: float) -> float:
        """`shares` are the islands' of the work. A loss holds up the other islands for `stall_s`."""
        times = (sum(end - start for start, end, kind in spans if kind == "training") for spans in self.islands)
        worked_s = sum(share * seconds for share, seconds in zip(shares, times, strict=True))
        worked_s -= self.losses * stall_s * (len(self.islands) > 1)
        return max(worked_s, 0.0) / self.length_s * self.kept(interval_s, saving)

    def kept(self, interval_s: float, saving: CheckpointCosts) -> float:
        """Of the time when any island is up. When the last goes, all work since the last whole checkpoint is lost."""
        period_s = interval_s + saving.blocked_s
        behind_s = max(saving.writing_s - saving.blocked_s, 0.0)
        periods = sum(
            (end - start) / period_s if end == self.length_s else max(end - start - behind_s, 0.0) // period_s
            for start, end in self.up
        )
        return periods * interval_s / (sum(end - start for start, end in self.up) or 1.0)

    def best_interval(self, step_s: float, saving: CheckpointCosts, most_s: float) -> int:
        """In steps. The next checkpoint cannot begin before the last is written."""
        least = max(math.ceil((saving.writing_s - saving.blocked_s) / step_s), 1)
        count = max(int(math.log(max(most_s / step_s / least, 1), _GRID)), 0) + 1
        intervals = sorted({math.ceil(least * _GRID**power) for power in range(count)})
        return max(intervals, key=lambda steps: self.kept(steps * step_s, saving))

    def tracks(self, interval_s: float, saving: CheckpointCosts, run_s: float) -> list[Track]:
        """Of the first faults."""
        ends = sorted(end for spans in self.islands for _, end, kind in spans if kind == "training")
        until_s = min(run_s, ends[: _DRAWN_FAULTS * len(self.islands)][-1] if ends else self.length_s)
        period_s = interval_s + saving.blocked_s
        lost = {}
        for start, end in self.up:
            whole = max(end - start - max(saving.writing_s - saving.blocked_s, 0.0), 0.0) // period_s
            lost[end] = start + whole * period_s if end < self.length_s else end
        tracks = []
        for index, spans in enumerate(self.islands):
            drawn = []
            for start, end, kind in spans:
                border = max(lost.get(end, end), start) if kind == "training" else end
                drawn += [
                    TimelineSpan(start, min(border, until_s), kind),
                    TimelineSpan(border, min(end, until_s), "lost work"),
                ]
            tracks.append(Track(f"island {index}", [span for span in drawn if span.start < span.end]))
        return tracks


def live(
    islands: Sequence[Sequence[Machine]], load_s: float, faults: FaultTrace | None, spares: int | None, seed: int
) -> RunLifetime:
    """Each island is given as its machines, and trains only while it has all of them."""
    machines = [machine for island in islands for machine in island]
    env = simpy.Environment()
    homes = [index for index, island in enumerate(islands) for _ in island]
    rng = random.Random(seed)
    outages, length_s = _replayed(faults, len(machines), rng) if faults else _drawn(machines, rng)
    is_replaced = spares is None and not (faults and faults.is_spot)
    pool = simpy.Container(env, init=spares or 0)
    missing = [0] * len(islands)
    whole = [env.event() for _ in islands]
    spans: list[list[TimelineSpan]] = [[] for _ in islands]

    def island(index: int) -> Generator[Any, Any, None]:
        restart_s = max(machine.restart_s for machine in islands[index]) + load_s
        phases = [("training", math.inf)]
        while True:
            try:
                for kind, seconds in phases:
                    spans[index].append(TimelineSpan(env.now, length_s, kind))
                    yield whole[index] if kind == "no machine" else env.timeout(seconds)
                    spans[index][-1] = spans[index][-1]._replace(end=env.now)
            except simpy.Interrupt:
                spans[index][-1] = spans[index][-1]._replace(end=env.now)
                phases = [("no machine", 0.0), ("restarting", restart_s), ("training", math.inf)]

    def repair(seconds: float) -> Generator[Any, Any, None]:
        yield env.timeout(seconds)
        pool.put(1)

    def outage(start_s: float, end_s: float, machine: int) -> Generator[Any, Any, None]:
        yield env.timeout(start_s)
        if not missing[home := homes[machine]]:
            whole[home] = env.event()
            processes[home].interrupt()
        missing[home] += 1
        env.process(repair(0 if is_replaced else end_s - start_s))
        yield pool.get(1)
        missing[home] -= 1
        if not missing[home]:
            whole[home].succeed()

    processes = [env.process(island(index)) for index in range(len(islands))]
    for each in outages:
        env.process(outage(*each))
    env.run(length_s)
    spans = [[span for span in own if span.start < span.end] for own in spans]
    trained = sorted((start, end) for own in spans for start, end, kind in own if kind == "training")
    return RunLifetime(spans, _union(trained), length_s, sum(end < length_s for _, end in trained))


def _union(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    joined: list[tuple[float, float]] = []
    for start, end in spans:
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _drawn(machines: Sequence[Machine], rng: random.Random) -> tuple[list[Outage], float]:
    """The gaps are the exponential distribution's quantiles, shuffled, so that a short run has the right mean."""
    rates = list(accumulate(1 / machine.between_faults_s for machine in machines))
    gaps = [-math.log((index + 0.5) / _FAULTS) / rates[-1] for index in range(_FAULTS)]
    rng.shuffle(gaps)
    *starts, length_s = accumulate(gaps)
    struck = rng.choices(range(len(machines)), cum_weights=rates, k=len(starts))
    return [Outage(at, at + rng.expovariate(1 / _REPAIR_S), n) for at, n in zip(starts, struck, strict=True)], length_s


def _replayed(faults: FaultTrace, count: int, rng: random.Random) -> tuple[list[Outage], float]:
    """A larger cluster takes copies of the trace, each from another moment. A smaller takes its machines in turn."""
    per_lap = max(sum(map(len, faults.away.values())), 1) * count / faults.machines
    laps = min(max(_FAULTS / per_lap, min(faults.machines / count, 1.0)), max(_MOST_LOOKUPS / count, 1.0))
    length_s = laps * faults.length_s
    outages = []
    order = list(faults.away) + [-1] * min(faults.machines - len(faults.away), _MOST_LOOKUPS)
    rng.shuffle(order)
    for first in range(0, count, len(order)):
        offset_s = rng.uniform(0, faults.length_s) * bool(first)
        for machine in range(first, min(first + len(order), count)):
            spells = [
                (max(start + shift_s, 0.0), end + shift_s)
                for lap in range(math.ceil(laps) + bool(first))
                for shift_s in [lap * faults.length_s - offset_s]
                for start, end in faults.away.get(order[(machine + lap * count) % len(order)], ())
                if end + shift_s >= 0 and start + shift_s < length_s
            ]
            outages += [Outage(start, end, machine) for start, end in spells]
    return outages, length_s
