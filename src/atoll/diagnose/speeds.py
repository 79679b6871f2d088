"""Finds islands that compute or read their data slowly.

Time is judged per unit of work, so a slow island is still seen after samples have been moved away from it. A step's
units are its tokens plus a fixed overhead, which is fitted to the run.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median, median_low

import numpy as np

from atoll.diagnose.entries import Finding, IslandJoined, StepEntry
from atoll.diagnose.evidence import slow_compute, slow_data
from atoll.diagnose.slow_episodes import Baseline, EpisodeDetector, StepObservation, merge_episodes

_SLOW_FACTOR = 1.7
_SLOW_ALONE_FACTOR = 2.5
"""With no other island to compare with, a busy moment of the machine cannot be told from a fault."""
_DATA_SHARE = 0.25
_MIN_DATA_S = 0.005
_STALL_FACTOR = 10
_MIN_STALL_S = 1.5
_HEALTHY_FACTOR = 1.5
_HOLDS_UP_SHARE = 0.5
_CONTENTION_MARGIN = 1.5
"""The kernel shares crowded cores out evenly only in the long run."""
_OVERHEADS = np.array([0.25, 0.5, 1, 2, 4, 16])
"""The candidates for the overhead, as multiples of a step's tokens."""
_FIT_ISLANDS = 8
_FIT_EVERY = 64


@dataclass
class _IslandSpeed:
    hardware: str = ""
    contention: float = 0.0
    """The other islands' threads for each of its cores."""
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """Its last times for a unit of work."""
    healthy: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=32))
    """The tokens and seconds of its last healthy steps."""
    usual: Baseline = field(default_factory=Baseline)
    usual_tokens: Baseline = field(default_factory=Baseline)
    computing: EpisodeDetector = field(default_factory=EpisodeDetector)
    reading: EpisodeDetector = field(default_factory=EpisodeDetector)


@dataclass(frozen=True)
class Stall:
    """A single step that took far too long."""

    island: str
    step: int
    seconds: float
    usual_s: float


class SpeedAnalysis:
    def __init__(self, is_pool: bool = False) -> None:
        self._is_pool = is_pool
        self._islands: dict[str, _IslandSpeed] = defaultdict(_IslandSpeed)
        self._members: dict[str, IslandJoined] = {}
        self._epoch = ""
        self._num_members = 0
        self._num_observed = 0
        self._overhead = 0.0
        """What a step's forward and backward passes cost whatever their size, in tokens."""
        self._unit_s: dict[str, float] = {}
        """The latest time for a unit of work, for each member of the generation."""
        self._stalls: deque[Stall] = deque(maxlen=256)

    def add_member(self, member: IslandJoined) -> None:
        island = self._islands[member.island]
        if island.hardware != member.hardware:
            island.hardware = member.hardware
            island.usual = Baseline()
        self._members[member.island] = member
        self._epoch = ""

    def observe(self, observation: StepObservation) -> None:
        for step in observation.steps:
            if not step.tokens:
                self._observe_idle(step, observation)
        steps = [step for step in observation.steps if step.tokens and step.pass_s and not step.warming_up]
        if not steps:
            return
        if steps[0].epoch != self._epoch:
            self._begin_generation(steps[0].epoch)
        self._num_observed += 1
        if self._num_observed in (1, 4, 8, 16, 32) or self._num_observed % _FIT_EVERY == 0:
            self._fit_overhead(steps)
        for step in steps:
            island = self._islands[step.island]
            unit_s = self._uncontended_s(step) / (step.tokens + self._overhead)
            island.recent.append(unit_s)
            # The higher of the two, so that a slowdown of all blames nobody even in its first step.
            self._unit_s[step.island] = max(unit_s, median_low(island.recent))
        peers = _PeerSpeeds(self._unit_s, self._islands, steps)
        for step in steps:
            self._judge(step, observation, peers)

    def is_healthy(self, trial: StepEntry) -> bool:
        """Whether a trial step that an island took on its own was as fast as it should be."""
        unit_s = _PeerSpeeds(self._unit_s, self._islands, [trial]).expected(trial.island, like_all=False)
        usual_s = unit_s * self._units(trial.tokens, self._islands[trial.island], math.inf)
        return (
            self._uncontended_s(trial) < _HEALTHY_FACTOR * usual_s
            and trial.data_s < _DATA_SHARE * usual_s + _MIN_DATA_S
        )

    def is_slow(self, name: str) -> bool:
        return self._islands[name].computing.is_open or self._islands[name].reading.is_open

    def recover(self, name: str) -> None:
        self._islands[name].computing.close()
        self._islands[name].reading.close()

    def end(self) -> None:
        for name in self._islands:
            self.recover(name)

    def change_marker(self) -> object:
        return [name for name in self._islands if self.is_slow(name)], self._stalls[-1] if self._stalls else None

    def stalls(self) -> Iterator[Stall]:
        """The stalls that are not part of a slow episode."""
        for stall in self._stalls:
            island = self._islands[stall.island]
            episodes = island.computing.episodes + island.reading.episodes
            if not any(episode.first_step <= stall.step <= episode.last_step for episode in episodes):
                yield stall

    def findings(self) -> Iterator[Finding]:
        for name, island in self._islands.items():
            if episodes := island.computing.episodes:
                yield slow_compute(name, merge_episodes(episodes), island.computing.is_open)
            if episodes := island.reading.episodes:
                yield slow_data(name, merge_episodes(episodes), island.reading.is_open)

    def _observe_idle(self, step: StepEntry, observation: StepObservation) -> None:
        island = self._islands[step.island]
        for detector in island.computing, island.reading:
            if episode := detector.idle(step.step):
                episode.cost_s += observation.seconds / observation.size

    def _judge(self, step: StepEntry, observation: StepObservation, peers: "_PeerSpeeds") -> None:
        island = self._islands[step.island]
        is_last = step.island == observation.last
        is_alone = observation.size == 1
        waiting_s = observation.waiting_s if is_last else 0.0
        seconds = self._uncontended_s(step)
        # Unlike machines differ by design, which matters only if the others wait for one.
        holds_up = waiting_s > _HOLDS_UP_SHARE * step.compute_s * (len(observation.steps) - 1)
        usual_s = peers.expected(step.island, holds_up) * self._units(step.tokens, island, peers.median_tokens)
        if self._is_pool:
            # Stages differ by design, and their passes include waits for each other, so the times convict nobody.
            usual_s = seconds
        if seconds + step.data_s > max(_STALL_FACTOR * usual_s, usual_s + _MIN_STALL_S):
            self._stalls.append(Stall(step.island, step.step, seconds + step.data_s, usual_s))

        limit_s = usual_s * (_SLOW_ALONE_FACTOR if is_alone else _SLOW_FACTOR)
        computing = island.computing.observe(step.step, seconds, usual_s, limit_s, step.tokens, is_unsure=is_alone)
        if computing:
            computing.cost_s += (seconds - usual_s + waiting_s) / observation.size
            computing.count(last=is_last, pass_s=step.pass_s, cpu_s=step.cpu_s, queued_s=step.queued_s)
            if len(observation.steps) > 1:
                computing.count(shared=1, share=step.tokens * observation.size / peers.tokens)
        has_slowed = computing and island.usual.value < seconds / (step.tokens + self._overhead) / _SLOW_FACTOR
        if not has_slowed:
            island.usual.add(island.recent[-1])
            island.usual_tokens.add(step.tokens)
            island.healthy.append((step.tokens, seconds))

        data_limit_s = _DATA_SHARE * max(step.compute_s - step.pass_s + seconds, 0.0) + _MIN_DATA_S
        reading = island.reading.observe(step.step, step.data_s, 0.0, data_limit_s, step.tokens)
        if reading:
            # The others' wait is charged once, and to slow computing first.
            lost_s = step.data_s if computing else step.data_s + waiting_s
            reading.cost_s += lost_s / observation.size
            reading.count(last=is_last, compute_s=step.compute_s)

    def _units(self, tokens: int, island: _IslandSpeed, peer_tokens: float) -> float:
        """The overhead is uncertain: it may lengthen what is expected of few tokens, but not shorten that of many."""
        fewest = min(tokens, island.usual_tokens.value, peer_tokens)
        return tokens * (1 + self._overhead / fewest)

    def _uncontended_s(self, step: StepEntry) -> float:
        """The time of the step's passes, without that for which the run's other islands may have had its cores."""
        return max(
            step.pass_s - min(step.queued_s, _CONTENTION_MARGIN * self._islands[step.island].contention * step.cpu_s),
            1e-9,
        )

    def _begin_generation(self, epoch: str) -> None:
        members = [member for member in self._members.values() if member.epoch >= epoch and member.cores]
        threads_by_core: dict[tuple[str, int], float] = defaultdict(float)
        for member in members:
            for core in member.cores:
                threads_by_core[member.host, core] += member.threads / len(member.cores)
        for member in members:
            on_its_cores = sum(threads_by_core[member.host, core] for core in member.cores)
            self._islands[member.island].contention = (on_its_cores - member.threads) / len(member.cores)
        names = {member.island for member in members}
        if len(names) != self._num_members:
            # Among more or fewer islands, an island has another share of the samples and the cores.
            for name in names:
                island = self._islands[name]
                if not island.computing.current:
                    island.usual = Baseline()
                    island.usual_tokens = Baseline()
        self._num_members = len(names)
        self._epoch = epoch
        self._unit_s = {name: unit_s for name, unit_s in self._unit_s.items() if name in names}

    def _fit_overhead(self, steps: list[StepEntry]) -> None:
        """Picks the overhead that makes each island's times most even. If tokens never vary, it is a cautious guess."""
        tokens = median(step.tokens for step in steps)
        islands = [self._islands[step.island] for step in steps[:_FIT_ISLANDS]]
        overheads = _OVERHEADS * tokens
        errors = np.linspace(0, 0.02, len(_OVERHEADS))
        for samples in (np.array(island.healthy) for island in islands if len(island.healthy) > 2):
            logs = np.log(samples[:, 1] / (samples[:, 0] + overheads[:, None]))
            errors += np.abs(logs - np.median(logs, axis=1, keepdims=True)).mean(axis=1) / len(islands)
        before = self._overhead
        self._overhead = float(overheads[errors.argmin()])
        for name, island in self._islands.items():
            own = median(count for count, _ in island.healthy) if island.healthy else tokens
            factor = (own + before) / (own + self._overhead)
            island.recent = deque((unit_s * factor for unit_s in island.recent), island.recent.maxlen)
            island.usual.scale(factor)
            if name in self._unit_s:
                self._unit_s[name] *= factor


class _PeerSpeeds:
    """How fast an island should be, judged by the other members."""

    def __init__(self, latest: dict[str, float], islands: dict[str, _IslandSpeed], steps: list[StepEntry]) -> None:
        self._unit_s = latest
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
        """The time for a unit on islands with the same hardware. With `like_all`, at most that on any hardware.

        If no other island has that hardware, it is the island's usual time, slowed as much as the others have slowed.
        """
        island = self._islands[name]
        own = self._unit_s.get(name)
        unit_s = _median_without(self._alike[island.hardware], own)
        if unit_s == math.inf:
            drift = _median_without(self._drifts, own and own / island.usual.value)
            unit_s = island.usual.value * (1.0 if drift == math.inf else max(drift, 1.0))
        return min(unit_s, _median_without(self._all, own)) if like_all else unit_s


def _median_without(ordered: list[float], own: float | None) -> float:
    """The low median of a sorted list without its element `own`. It is infinite if nothing is left."""
    num_others = len(ordered) if own is None else len(ordered) - 1
    if num_others <= 0:
        return math.inf
    middle = (num_others - 1) // 2
    if own is not None and own <= ordered[middle]:
        middle += 1
    return ordered[middle]
