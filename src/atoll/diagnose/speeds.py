"""Slow outside communication: an island's computing, or its reading of rows. No I/O and no clock.

Time is judged by the token, so an island is still seen once rows have been moved away from it.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median, median_low

import numpy as np

from atoll.diagnose.entries import Finding, IslandJoined, StepEntry
from atoll.diagnose.evidence import slow_compute, slow_data
from atoll.diagnose.slow_episodes import Baseline, EpisodeDetector, StepObservation, total

SLOW, SLOW_ALONE = 1.7, 2.5
"""With no other island to compare with, a busy moment of the machine cannot be told from a fault."""
_DATA_SHARE = 0.25
_MIN_DATA_S = 0.005
_STALL = 10
_MIN_STALL_S = 1.5
_WELL = 1.5
_HELD_UP = 0.5
_UNFAIR = 1.5
"""The kernel shares crowded cores out evenly only in the long run."""
_OVERHEADS = np.array([0.25, 0.5, 1, 2, 4, 16])
_FIT_ISLANDS = 8
_FIT_EVERY = 64


@dataclass
class _Island:
    hardware: str = ""
    crowd: float = 0.0
    """The other islands' threads for each of its cores."""
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """Its last times for a unit of work."""
    healthy: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=32))
    usual: Baseline = field(default_factory=Baseline)
    usual_tokens: Baseline = field(default_factory=Baseline)
    computing: EpisodeDetector = field(default_factory=EpisodeDetector)
    reading: EpisodeDetector = field(default_factory=EpisodeDetector)


@dataclass(frozen=True)
class Stall:
    island: str
    step: int
    seconds: float
    usual_s: float


class SpeedAnalysis:
    def __init__(self) -> None:
        self._islands: dict[str, _Island] = defaultdict(_Island)
        self._seats: dict[str, IslandJoined] = {}
        self._crowded_in = ""
        self._num_members = 0
        self._overhead, self._num_rounds = 0.0, 0
        """What a step's passes cost whatever their size, in tokens."""
        self._latest: dict[str, float] = {}
        """The time for a unit of each member of the epoch."""
        self._stalls: deque[Stall] = deque(maxlen=256)

    def seat(self, seat: IslandJoined) -> None:
        if (island := self._islands[seat.island]).hardware != seat.hardware:
            island.hardware, island.usual = seat.hardware, Baseline()
        self._seats[seat.island] = seat
        self._crowded_in = ""

    def observe(self, round_: StepObservation) -> None:
        for step in (step for step in round_.steps if not step.tokens):
            for vigil in self._islands[step.island].computing, self._islands[step.island].reading:
                if spell := vigil.idle(step.step):
                    spell.cost_s += round_.seconds / round_.size
        steps = [step for step in round_.steps if step.tokens and step.pass_s and not step.warming_up]
        if not steps:
            return
        if steps[0].epoch != self._crowded_in:
            self._regroup(steps[0].epoch)
        self._num_rounds += 1
        if self._num_rounds in (1, 4, 8, 16, 32) or self._num_rounds % _FIT_EVERY == 0:
            self._fit_overhead(steps)
        for step in steps:
            island = self._islands[step.island]
            island.recent.append(unit_s := self._fair_s(step) / (step.tokens + self._overhead))
            # The higher of the two, so that a slowdown of all blames nobody even in its first step.
            self._latest[step.island] = max(unit_s, median_low(island.recent))
        peers = _Peers(self._latest, self._islands, steps)
        for step in steps:
            self._judge(step, round_, peers)

    def is_well(self, trial: StepEntry) -> bool:
        """Whether passes that an island has made on its own are as fast as it should be."""
        unit_s = _Peers(self._latest, self._islands, [trial]).expected(trial.island, like_all=False)
        usual_s = unit_s * self._units(trial.tokens, self._islands[trial.island], math.inf)
        return self._fair_s(trial) < _WELL * usual_s and trial.data_s < _DATA_SHARE * usual_s + _MIN_DATA_S

    def is_slow(self, name: str) -> bool:
        return self._islands[name].computing.is_open or self._islands[name].reading.is_open

    def recover(self, name: str) -> None:
        self._islands[name].computing.close()
        self._islands[name].reading.close()

    def end(self) -> None:
        for name in self._islands:
            self.recover(name)

    def state(self) -> object:
        return [name for name in self._islands if self.is_slow(name)], self._stalls[-1] if self._stalls else None

    def stalls(self) -> Iterator[Stall]:
        """Single steps that took far too long, unless they are part of a slow spell."""
        for stall in self._stalls:
            island = self._islands[stall.island]
            spells = island.computing.spells + island.reading.spells
            if not any(spell.first_step <= stall.step <= spell.last_step for spell in spells):
                yield stall

    def findings(self) -> Iterator[Finding]:
        for name, island in self._islands.items():
            if spells := island.computing.spells:
                yield slow_compute(name, total(spells), island.computing.is_open)
            if spells := island.reading.spells:
                yield slow_data(name, total(spells), island.reading.is_open)

    def _judge(self, step: StepEntry, round_: StepObservation, peers: "_Peers") -> None:
        island = self._islands[step.island]
        is_last = step.island == round_.last
        waiting_s = round_.waiting_s * is_last
        seconds = self._fair_s(step)
        # Unlike machines differ by design, which matters only if the others wait for one.
        holds_up = waiting_s > _HELD_UP * step.compute_s * (len(round_.steps) - 1)
        usual_s = peers.expected(step.island, holds_up) * self._units(step.tokens, island, peers.median_tokens)
        limit_s = usual_s * (SLOW if round_.size > 1 else SLOW_ALONE)
        if seconds + step.data_s > max(_STALL * usual_s, usual_s + _MIN_STALL_S):
            self._stalls.append(Stall(step.island, step.step, seconds + step.data_s, usual_s))
        if spell := island.computing.observe(step.step, seconds, usual_s, limit_s, step.tokens, round_.size == 1):
            spell.cost_s += (seconds - usual_s + waiting_s) / round_.size
            spell.count(last=is_last, pass_s=step.pass_s, cpu_s=step.cpu_s, queued_s=step.queued_s)
            if len(round_.steps) > 1:
                spell.count(shared=1, share=step.tokens * round_.size / peers.tokens)
        if not (spell and island.usual.value < seconds / (step.tokens + self._overhead) / SLOW):
            island.usual.add(island.recent[-1])
            island.usual_tokens.add(step.tokens)
            island.healthy.append((step.tokens, seconds))
        limit_s = _DATA_SHARE * max(step.compute_s - step.pass_s + seconds, 0.0) + _MIN_DATA_S
        if reading := island.reading.observe(step.step, step.data_s, 0.0, limit_s, step.tokens):
            reading.cost_s += (step.data_s + waiting_s * (spell is None)) / round_.size
            reading.count(last=is_last, compute_s=step.compute_s)

    def _units(self, tokens: int, island: _Island, peer_tokens: float) -> float:
        """The overhead is uncertain: it may lengthen what is expected of few tokens, but not shorten that of many."""
        fewest = min(tokens, island.usual_tokens.value, peer_tokens)
        return tokens * (1 + self._overhead / fewest)

    def _fair_s(self, step: StepEntry) -> float:
        """Without the time for which the run's other islands may have had its cores."""
        return max(step.pass_s - min(step.queued_s, _UNFAIR * self._islands[step.island].crowd * step.cpu_s), 1e-9)

    def _regroup(self, epoch: str) -> None:
        seats = [seat for seat in self._seats.values() if seat.epoch >= epoch and seat.cores]
        threads: Counter[tuple[str, int]] = Counter()
        for seat in seats:
            for core in seat.cores:
                threads[seat.host, core] += seat.threads / len(seat.cores)  # type: ignore[assignment]
        for seat in seats:
            on_its_cores = sum(threads[seat.host, core] for core in seat.cores)
            self._islands[seat.island].crowd = (on_its_cores - seat.threads) / len(seat.cores)
        members = {seat.island for seat in seats}
        # Among more or fewer islands, an island has another share of the rows and the cores.
        for name in members if len(members) != self._num_members else ():
            if not (island := self._islands[name]).computing.current:
                island.usual, island.usual_tokens = Baseline(), Baseline()
        self._num_members = len(members)
        self._crowded_in, self._latest = epoch, {name: s for name, s in self._latest.items() if name in members}

    def _fit_overhead(self, steps: list[StepEntry]) -> None:
        """The one that makes each island's own times most even. Where tokens never vary, it is a cautious guess."""
        tokens = median(step.tokens for step in steps)
        islands = [self._islands[step.island] for step in steps[:_FIT_ISLANDS]]
        overheads = _OVERHEADS * tokens
        misfits = np.linspace(0, 0.02, len(_OVERHEADS))
        for samples in (np.array(island.healthy) for island in islands if len(island.healthy) > 2):
            logs = np.log(samples[:, 1] / (samples[:, 0] + overheads[:, None]))
            misfits += np.abs(logs - np.median(logs, axis=1, keepdims=True)).mean(axis=1) / len(islands)
        before = self._overhead
        self._overhead = float(overheads[misfits.argmin()])
        for name, island in self._islands.items():
            own = median(count for count, _ in island.healthy) if island.healthy else tokens
            factor = (own + before) / (own + self._overhead)
            island.recent = deque((unit_s * factor for unit_s in island.recent), island.recent.maxlen)
            island.usual.scale(factor)
            if name in self._latest:
                self._latest[name] *= factor


class _Peers:
    """What the other members say of how fast one should be."""

    def __init__(self, latest: dict[str, float], islands: dict[str, _Island], steps: list[StepEntry]) -> None:
        self._latest = latest
        self._islands = islands
        tokens = [step.tokens for step in steps]
        self.tokens = sum(tokens)
        self.median_tokens = median_low(tokens)
        self._all = sorted(latest.values())
        self._alike = defaultdict[str, list[float]](list)
        for name, unit_s in sorted(latest.items(), key=lambda item: item[1]):
            self._alike[islands[name].hardware].append(unit_s)
        self._drifts = sorted(unit_s / islands[name].usual.value for name, unit_s in latest.items())

    def expected(self, name: str, like_all: bool) -> float:
        """The time for a unit of its like. If it has none, its usual one, as far as the others have kept theirs."""
        island = self._islands[name]
        own = self._latest.get(name)
        if (unit_s := _median_without(self._alike[island.hardware], own)) == math.inf:
            drift = _median_without(self._drifts, own and own / island.usual.value)
            unit_s = island.usual.value * (1.0 if drift == math.inf else max(drift, 1.0))
        return min(unit_s, _median_without(self._all, own)) if like_all else unit_s


def _median_without(ordered: list[float], own: float | None) -> float:
    if len(ordered) <= (own is not None):
        return math.inf
    middle = (len(ordered) - 1 - (own is not None)) // 2
    return ordered[middle + (own is not None and own <= ordered[middle])]
