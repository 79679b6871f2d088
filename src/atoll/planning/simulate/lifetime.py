"""Simulates machine failures: when each island is up, and which checkpoint interval loses the least work."""

import math
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

import simpy

from atoll.planning.hardware.machines import DAY_S, Machine
from atoll.planning.simulate.timeline import TimelineSpan, Track
from atoll.planning.traces import FaultTrace

_NUM_FAULTS = 1000
_MAX_LOOKUPS = 200_000
_DRAWN_FAULTS = 12
_REPAIR_S = 5.5 * DAY_S
"""The mean in InfiniteHBD's trace. It counts only where spares are limited."""
_INTERVAL_FACTOR = 1.2


class Outage(NamedTuple):
    start_s: float
    end_s: float
    machine: int


class CheckpointCosts(NamedTuple):
    blocked_s: float
    """The time for which training stands still."""
    writing_s: float
    """The time until the checkpoint is complete. Loading one takes as long."""

    @property
    def background_s(self) -> float:
        return max(self.writing_s - self.blocked_s, 0.0)


@dataclass(frozen=True)
class RunLifetime:
    """The history of a long run. It does not depend on the layout."""

    islands: list[list[TimelineSpan]]
    up: list[tuple[float, float]]
    """The intervals in which any island trains."""
    length_s: float
    num_faults: int

    def goodput(self, shares: Sequence[float], interval_s: float, checkpoint: CheckpointCosts, stall_s: float) -> float:
        """`shares` are the islands' shares of the batch. A fault holds up the other islands for `stall_s`."""
        times = (sum(end - start for start, end, kind in spans if kind == "training") for spans in self.islands)
        worked_s = sum(share * seconds for share, seconds in zip(shares, times, strict=True))
        if len(self.islands) > 1:
            worked_s -= self.num_faults * stall_s
        return max(worked_s, 0.0) / self.length_s * self._saved_share(interval_s, checkpoint)

    def _saved_share(self, interval_s: float, checkpoint: CheckpointCosts) -> float:
        """The share of the uptime whose work is kept. With the last island, all since the last checkpoint is lost."""
        period_s = interval_s + checkpoint.blocked_s
        periods = 0.0
        for start, end in self.up:
            if end == self.length_s:
                periods += (end - start) / period_s
            else:
                periods += max(end - start - checkpoint.background_s, 0.0) // period_s
        return periods * interval_s / (sum(end - start for start, end in self.up) or 1.0)

    def best_interval(self, step_s: float, checkpoint: CheckpointCosts, max_s: float) -> int:
        """In steps. The next checkpoint cannot begin before the last is written."""
        min_steps = max(math.ceil(checkpoint.background_s / step_s), 1)
        count = max(int(math.log(max(max_s / step_s / min_steps, 1), _INTERVAL_FACTOR)), 0) + 1
        intervals = sorted({math.ceil(min_steps * _INTERVAL_FACTOR**power) for power in range(count)})
        return max(intervals, key=lambda steps: self._saved_share(steps * step_s, checkpoint))

    def tracks(self, interval_s: float, checkpoint: CheckpointCosts, run_s: float) -> list[Track]:
        """The timeline of the first faults."""
        ends = sorted(end for spans in self.islands for _, end, kind in spans if kind == "training")
        until_s = min(run_s, ends[: _DRAWN_FAULTS * len(self.islands)][-1] if ends else self.length_s)
        period_s = interval_s + checkpoint.blocked_s
        lost_from = {}
        for start, end in self.up:
            num_saved = max(end - start - checkpoint.background_s, 0.0) // period_s
            lost_from[end] = start + num_saved * period_s if end < self.length_s else end
        tracks = []
        for index, spans in enumerate(self.islands):
            drawn = []
            for start, end, kind in spans:
                border = max(lost_from.get(end, end), start) if kind == "training" else end
                drawn += [
                    TimelineSpan(start, min(border, until_s), kind),
                    TimelineSpan(border, min(end, until_s), "lost work"),
                ]
            tracks.append(Track(f"island {index}", [span for span in drawn if span.start < span.end]))
        return tracks


def simulate_lifetime(
    islands: Sequence[Sequence[Machine]], load_s: float, faults: FaultTrace | None, spares: int | None, seed: int
) -> RunLifetime:
    """Each island is given as its machines, and trains only while it has all of them."""
    machines = [machine for island in islands for machine in island]
    env = simpy.Environment()
    island_of = [index for index, island in enumerate(islands) for _ in island]
    rng = random.Random(seed)
    outages, length_s = _replayed_outages(faults, len(machines), rng) if faults else _random_outages(machines, rng)
    is_replaced = spares is None and not (faults and faults.is_spot)
    spare_pool = simpy.Container(env, init=spares or 0)
    missing = [0] * len(islands)
    complete = [env.event() for _ in islands]
    spans: list[list[TimelineSpan]] = [[] for _ in islands]

    def run_island(index: int) -> Generator[Any, Any, None]:
        restart_s = max(machine.restart_s for machine in islands[index]) + load_s
        phases = [("training", math.inf)]
        while True:
            try:
                for kind, seconds in phases:
                    spans[index].append(TimelineSpan(env.now, length_s, kind))
                    yield complete[index] if kind == "no machine" else env.timeout(seconds)
                    spans[index][-1] = spans[index][-1]._replace(end=env.now)
            except simpy.Interrupt:
                spans[index][-1] = spans[index][-1]._replace(end=env.now)
                phases = [("no machine", 0.0), ("restarting", restart_s), ("training", math.inf)]

    def repair(seconds: float) -> Generator[Any, Any, None]:
        yield env.timeout(seconds)
        spare_pool.put(1)

    def fail(start_s: float, end_s: float, machine: int) -> Generator[Any, Any, None]:
        yield env.timeout(start_s)
        index = island_of[machine]
        if not missing[index]:
            complete[index] = env.event()
            processes[index].interrupt()
        missing[index] += 1
        env.process(repair(0 if is_replaced else end_s - start_s))
        yield spare_pool.get(1)
        missing[index] -= 1
        if not missing[index]:
            complete[index].succeed()

    processes = [env.process(run_island(index)) for index in range(len(islands))]
    for outage in outages:
        env.process(fail(outage.start_s, outage.end_s, outage.machine))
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


def _random_outages(machines: Sequence[Machine], rng: random.Random) -> tuple[list[Outage], float]:
    """The gaps are the exponential distribution's quantiles, shuffled, so that a short run has the right mean."""
    rates = list(accumulate(1 / machine.mtbf_s for machine in machines))
    gaps = [-math.log((index + 0.5) / _NUM_FAULTS) / rates[-1] for index in range(_NUM_FAULTS)]
    rng.shuffle(gaps)
    *starts, length_s = accumulate(gaps)
    failed = rng.choices(range(len(machines)), cum_weights=rates, k=len(starts))
    outages = [
        Outage(start_s, start_s + rng.expovariate(1 / _REPAIR_S), machine)
        for start_s, machine in zip(starts, failed, strict=True)
    ]
    return outages, length_s


def _replayed_outages(faults: FaultTrace, count: int, rng: random.Random) -> tuple[list[Outage], float]:
    """A larger cluster takes copies of the trace, each from another moment. A smaller takes its machines in turn."""
    per_lap = max(sum(map(len, faults.downtime.values())), 1) * count / faults.machines
    laps = min(max(_NUM_FAULTS / per_lap, min(faults.machines / count, 1.0)), max(_MAX_LOOKUPS / count, 1.0))
    length_s = laps * faults.length_s
    outages = []
    order = list(faults.downtime) + [-1] * min(faults.machines - len(faults.downtime), _MAX_LOOKUPS)
    rng.shuffle(order)
    for first in range(0, count, len(order)):
        offset_s = rng.uniform(0, faults.length_s)
        num_laps = math.ceil(laps) + 1
        if first == 0:  # The first copy starts where the trace does.
            offset_s = 0.0
            num_laps -= 1
        for machine, lap in product(range(first, min(first + len(order), count)), range(num_laps)):
            shift_s = lap * faults.length_s - offset_s
            for start, end in faults.downtime.get(order[(machine + lap * count) % len(order)], ()):
                if end + shift_s >= 0 and start + shift_s < length_s:
                    outages.append(Outage(max(start + shift_s, 0.0), end + shift_s, machine))
    return outages, length_s
