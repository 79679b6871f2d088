"""Finds slow links: each link's rate and round-trip time are compared with its own past and with the other links."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from atoll.diagnose.entries import BandwidthSample, Finding, Flow, StepEntry
from atoll.diagnose.evidence import ROUND_TRIP, LinkKey, SlowLink, slow_link
from atoll.diagnose.matrix import Blame, Pair, assign_blame
from atoll.diagnose.slow_episodes import Baseline, EpisodeDetector, SlowEpisode, StepObservation, merge_episodes

SLOW_FACTOR = 3.0
"""A link is slow at this multiple of its own usual delay."""
_UNLIKE_FACTOR = 5.0
"""A link is also slow at this multiple of the delay of the run's better links."""
_ASYMMETRY_FACTOR = 30.0
"""Between two islands there is only the other direction to compare with, and home lines upload slowly."""
FAST_BYTES_PER_S = 300e6
"""Beyond this rate, the cores set the time and not the link."""
_FAST_BYTE_S = 1 / FAST_BYTES_PER_S
_MIN_BYTES = 4096
"""The time of a smaller transfer tells nothing of a rate."""
_BURST_BYTES = 1 << 20
_MIN_S = 0.01
_MIN_SHARE = 0.05
_BOTTLENECK_SHARE = 0.5
_MAX_TESTED = 4
_TEST_WAIT_STEPS = 50
_SURE_S = 0.05
_UNSURE_S = 0.1
"""A receiver that comes late to a shorter message finds it whole, so one fast sample says little."""
MIN_ROUND_TRIP_S = 0.02
_BUSY_SHARE = 0.1
_BUSY_STEPS = 8
_BLAME_BREADTH = {"link": 0, "row": 1, "column": 1, "island": 1, "all": 1}


@dataclass
class _LinkState:
    usual: Baseline = field(default_factory=Baseline)
    """Seconds for a byte, or for a round trip."""
    detector: EpisodeDetector = field(default_factory=EpisodeDetector)
    max_bytes: int = 0
    seen_at: tuple[float, float] = (0.0, 0.0)
    """The receiver's total time and computing time at the last sample."""
    epoch: str = ""
    step: int = 0
    num_healthy: int = 0
    """How many bandwidth tests in a row have found it healthy."""
    blames: dict[int, Blame] = field(default_factory=dict)
    """Who is at fault, by the first step of each episode."""
    first_byte_s: float = math.inf

    @property
    def slow_episode(self) -> SlowEpisode | None:
        """The current episode, once it is more than a suspicion."""
        return self.detector.current if self.detector.is_open else None

    @property
    def estimate(self) -> float:
        return self.usual.estimate if self.usual.estimate < math.inf else self.first_byte_s

    def set_blame(self, episode: SlowEpisode, blame: Blame) -> None:
        earlier = self.blames.get(episode.first_step)
        kept = {each.first_step for each in self.detector.episodes}
        self.blames = {step: self.blames[step] for step in self.blames if step in kept}
        # Links recover one by one, and the last must not take the blame for its whole row.
        if not earlier or _BLAME_BREADTH[blame.side] >= _BLAME_BREADTH[earlier.side]:
            self.blames[episode.first_step] = blame


def _confirm(detector: EpisodeDetector, test: BandwidthSample) -> bool:
    """Whether a bandwidth test is about as slow as the tensors were. If both took long, there is no doubt."""
    episode = detector.current
    assert episode
    threshold_s = max(episode.seconds / SLOW_FACTOR, SLOW_FACTOR * episode.usual_s) * test.num_bytes / episode.amount
    if test.seconds > threshold_s and min(test.seconds, episode.seconds - episode.usual_s) > _SURE_S:
        detector.is_open = True
        episode.count(confirmed=1)
    return test.seconds > threshold_s


def _is_worth_testing(episode: SlowEpisode) -> bool:
    return bool(episode.counts["compared"]) and episode.seconds - episode.usual_s > _SURE_S


def is_timed(flow: Flow) -> bool:
    return flow.num_bytes >= _MIN_BYTES and flow.seconds > 0


class LinkAnalysis:
    def __init__(self, newer: Callable[[str, str], str]) -> None:
        self._newer = newer
        self.aside: set[str] = set()
        """The links of these islands are still watched, although they take no steps."""
        self._links: dict[LinkKey, _LinkState] = defaultdict(_LinkState)
        self._suspects: dict[LinkKey, _LinkState] = {}
        self._tests: dict[Pair, BandwidthSample] = {}
        """The bandwidth tests since the last time that no link was suspected."""
        self._clocks: dict[str, tuple[float, float]] = {}
        """Each island's total time and computing time."""
        self._busy_at: dict[str, int] = {}
        self._reference = {"": math.inf, ROUND_TRIP: math.inf}
        """What the run's better links allow a link to take: for a byte on the direct path, and for a round trip."""
        self._usual_blocked = Baseline()
        self._num_observed = 0
        self._epoch = ""
        self._changed = False

    def observe(self, observation: StepObservation) -> None:
        self._num_observed += 1
        self._epoch = observation.steps[0].epoch
        self._forget_departed(observation)
        self._add_new_links(observation)
        if self._num_observed < 4 or self._num_observed % 16 == 0:
            self._update_reference()
        for step in observation.steps:
            seconds, compute_s = self._clocks.get(step.island, (0.0, 0.0))
            self._clocks[step.island] = seconds + step.seconds - step.other_s, compute_s + step.compute_s
            for flow in step.flows:
                if is_timed(flow):
                    self._observe_flow(flow, step, observation)
        for step in observation.steps:
            for peer, seconds in step.round_trips_s.items():
                self._observe_round_trip(peer, seconds, step, observation)
        if not self._suspects:
            self._usual_blocked.add(observation.mean_blocked_s)
            self._tests.clear()
        self._assign_blame()

    def add_test(self, test: BandwidthSample) -> None:
        """A link that carries no tensors, or few, is judged by bandwidth tests."""
        pair = test.sender, test.receiver
        self._tests[pair] = test
        self._changed = True
        key = (*pair, "")
        if link := self._suspects.get(key):
            link.num_healthy = 0 if _confirm(link.detector, test) else link.num_healthy + 1
            if link.num_healthy > 1:
                link.detector.close()
                del self._suspects[key]
        self._assign_blame()

    def end(self) -> None:
        for link in self._suspects.values():
            link.detector.close()
        self._suspects.clear()

    def change_marker(self) -> object:
        return [[*link.blames.values()] for link in self._suspects.values() if link.detector.is_open]

    def peers_to_test(self, name: str, peers: Sequence[str], is_aside: bool) -> tuple[list[str], bool]:
        """The peers with which this island should run bandwidth tests, and whether those would tell anything new.

        Otherwise they would only show whether a link that no longer carries tensors has recovered.
        """
        suspects: dict[Pair, _LinkState] = {}
        for (sender, receiver, path), link in self._suspects.items():
            episode = link.detector.current
            if name in (sender, receiver) and not path and episode and _is_worth_testing(episode):
                suspects[sender, receiver] = link
        if not suspects:
            return [], False
        is_new_by_peer = {}
        for pair, link in suspects.items():
            is_untested = pair not in self._tests
            # A link's two directions disturb each other, so one end tests them, in turn.
            if (name == min(pair) or is_aside) and (is_untested or link.epoch != self._epoch):
                peer = pair[1] if pair[0] == name else pair[0]
                is_new_by_peer[peer] = is_untested or link.num_healthy > 0
        ends = {end for pair in suspects for end in pair}
        bystanders = [peer for peer in peers if peer not in ends][: _MAX_TESTED - 1]
        untested = [peer for peer in bystanders if (name, peer) not in self._tests]
        suspected = [peer for peer in peers if peer in is_new_by_peer][:_MAX_TESTED]
        return suspected + untested, bool(untested) or any(is_new_by_peer.values())

    def is_tested(self, name: str) -> bool:
        """Whether the island's links to at least two others have been tested."""
        return len({peer for pair in self._tests if name in pair for peer in pair}) > 2

    def slow_pairs(self) -> set[Pair]:
        """The links that are worth routing around."""
        return set(self._slow_delays(latency=False)) | set(self._slow_delays(latency=True))

    def is_at_fault(self, name: str) -> bool:
        """Whether its links are slow by comparison, and not only too slow for this run."""
        for link in self._suspects.values():
            episode = link.slow_episode
            if episode and link.blames[episode.first_step].island == name and episode.counts.get("compared"):
                return True
        return False

    @property
    def usual_blocked_s(self) -> float:
        return self._usual_blocked.value if self._usual_blocked.value < math.inf else 0.0

    def findings(self) -> Iterator[Finding]:
        cases = defaultdict(list)
        for key, link in self._links.items():
            for blame in dict.fromkeys(link.blames.values()):
                episodes = [each for each in link.detector.episodes if link.blames.get(each.first_step) == blame]
                if episodes:
                    ongoing = episodes[-1] is link.slow_episode
                    cases[blame].append(SlowLink(key, merge_episodes(episodes), ongoing))
        for blame, links in cases.items():
            yield slow_link(blame, links)

    def _forget_departed(self, observation: StepObservation) -> None:
        if self._suspects and len(observation.steps) == observation.size:
            present = {step.island for step in observation.steps} | self.aside
            for key in [key for key in self._suspects if not present.issuperset(key[:2])]:
                self._suspects.pop(key).detector.close()

    def _add_new_links(self, observation: StepObservation) -> None:
        for step in observation.steps:
            for flow in step.flows:
                key = flow.sender, step.island, flow.path
                if is_timed(flow) and key not in self._links:
                    self._links[key].first_byte_s = flow.seconds / flow.num_bytes
                    self._num_observed = 0

    def _update_reference(self) -> None:
        for path in self._reference:
            delays = sorted(link.estimate for key, link in self._links.items() if key[2] == path) or [math.inf]
            lower_quartile = delays[(len(delays) - 1) // 4]
            factor = _ASYMMETRY_FACTOR if len(delays) < 3 else _UNLIKE_FACTOR
            self._reference[path] = lower_quartile * factor / SLOW_FACTOR

    def _observe_flow(self, flow: Flow, step: StepEntry, observation: StepObservation) -> None:
        key = flow.sender, step.island, flow.path
        link = self._links[key]
        before = link.seen_at
        link.seen_at = self._clocks[step.island]
        link.epoch = step.epoch
        span_s = link.seen_at[0] - before[0]
        compute_s = link.seen_at[1] - before[1]
        if flow.num_bytes > link.max_bytes:
            # Small messages may have fitted a traffic shaper's burst.
            if 4 * link.max_bytes < min(flow.num_bytes, _BURST_BYTES) and not link.detector.current:
                link.usual = Baseline()
            link.max_bytes = flow.num_bytes
        if flow.seconds > _BUSY_SHARE * step.seconds:
            self._busy_at[flow.sender] = self._busy_at[step.island] = step.step

        reference = math.inf if flow.path else self._reference[""]
        usual_s = flow.num_bytes * max(min(link.usual.estimate, reference), _FAST_BYTE_S)
        min_s = _MIN_S if link.usual.value < math.inf else _UNSURE_S
        limit_s = max(SLOW_FACTOR * usual_s, min_s, _MIN_SHARE * compute_s)
        slow_by_comparison = flow.seconds > limit_s
        if not slow_by_comparison and observation.min_blocked_s > _BOTTLENECK_SHARE * span_s:
            # The exchange takes most of the step, so even a link at its usual speed may be too slow for this run.
            bottleneck_s = max(_BOTTLENECK_SHARE * span_s / 2, SLOW_FACTOR * flow.num_bytes * _FAST_BYTE_S, _MIN_S)
            limit_s = min(limit_s, bottleneck_s)
            usual_s = min(usual_s, limit_s / SLOW_FACTOR)

        # Once the run has gone over to small messages, only a test can settle a suspicion, so it is given time.
        suspicion = None if link.detector.is_open or flow.seconds > limit_s else link.detector.current
        is_recent = suspicion and step.step < suspicion.last_step + _TEST_WAIT_STEPS
        if suspicion and is_recent and 4 * flow.num_bytes * suspicion.num_slow < suspicion.amount:
            return

        has_slowed = flow.seconds > SLOW_FACTOR * link.usual.estimate * flow.num_bytes
        episode = self._update_detector(key, step.step, flow.seconds, usual_s, limit_s, flow.num_bytes)
        if episode:
            episode.cost_s += min(self._lost_s(observation, slow_by_comparison), 2 * flow.seconds)
            episode.count(compared=slow_by_comparison, changed=has_slowed, span_s=span_s)
            # A bandwidth test can overtake the step that it would have confirmed.
            test = self._tests.get(key[:2])
            if test and not link.detector.is_open and not flow.path:
                self._changed |= _confirm(link.detector, test)
        if not (episode and has_slowed):
            link.usual.add(flow.seconds / flow.num_bytes)

    def _observe_round_trip(self, peer: str, seconds: float, step: StepEntry, observation: StepObservation) -> None:
        key = peer, step.island, ROUND_TRIP
        link = self._links[key]
        link.epoch = step.epoch
        usual_s = min(link.usual.value, self._reference[ROUND_TRIP], seconds)
        slow_by_comparison = seconds > SLOW_FACTOR * usual_s
        # A full link has a long queue, which is no fault.
        last_busy_step = max(self._busy_at.get(peer, -math.inf), self._busy_at.get(step.island, -math.inf))
        is_idle = step.step - last_busy_step > _BUSY_STEPS
        min_share = _BOTTLENECK_SHARE / 2 if slow_by_comparison else _BOTTLENECK_SHARE
        explains_wait = max(seconds / 2, min_share * observation.seconds) < observation.min_blocked_s < 50 * seconds
        limit_s = MIN_ROUND_TRIP_S if seconds > MIN_ROUND_TRIP_S and is_idle and explains_wait else math.inf
        episode = self._update_detector(key, step.step, seconds, min(usual_s, limit_s / 2), limit_s, amount=1)
        if episode:
            num_steps = step.step - link.step if episode.num_slow > 1 else 1
            episode.cost_s += max(num_steps, 1) * self._lost_s(observation, slow_by_comparison)
            episode.count(compared=slow_by_comparison, changed=seconds > SLOW_FACTOR * link.usual.value)
        if not (episode and slow_by_comparison):
            link.usual.add(seconds)
        link.step = step.step

    def _lost_s(self, observation: StepObservation, slow_by_comparison: bool) -> float:
        """The step's blocked time. For a link that is slow by comparison, only the part beyond the usual counts."""
        usual_s = self.usual_blocked_s if slow_by_comparison else 0.0
        return max(observation.mean_blocked_s - usual_s, 0.0)

    def _update_detector(
        self, key: LinkKey, step: int, seconds: float, usual_s: float, limit_s: float, amount: int
    ) -> SlowEpisode | None:
        link = self._links[key]
        was_open = link.detector.is_open
        episode = link.detector.observe(step, seconds, usual_s, limit_s, amount)
        if link.detector.current:
            self._suspects[key] = link
            self._changed |= link.detector.is_open != was_open
            if episode:
                link.num_healthy = 0
        else:
            self._suspects.pop(key, None)
        return episode

    def _slow_delays(self, latency: bool) -> dict[Pair, float]:
        """The slow links' seconds for a byte, or with `latency` for a round trip."""
        slow = {}
        for (sender, receiver, path), link in self._suspects.items():
            episode = link.slow_episode
            if episode and (path == ROUND_TRIP) == latency:
                slow[sender, receiver] = episode.seconds / episode.amount
        if latency or not slow:
            return slow | {pair[::-1]: delay for pair, delay in slow.items()}
        ends = {name for pair in slow for name in pair}
        threshold = max(slow.values()) / SLOW_FACTOR
        tested = {pair: test.seconds / test.num_bytes for pair, test in self._tests.items() if ends & set(pair)}
        return {pair: byte_s for pair, byte_s in tested.items() if byte_s > threshold} | slow

    def _assign_blame(self) -> None:
        if not self._changed:
            return
        self._changed = False
        for latency in (False, True):
            slow = self._slow_delays(latency)
            if not slow:
                continue
            links = {key: link for key, link in self._links.items() if (key[2] == ROUND_TRIP) == latency}
            # A link that is under suspicion counts neither way.
            healthy = {
                key[:2] for key, link in links.items() if link.epoch == self._epoch and not link.detector.current
            }
            if not latency:
                healthy |= self._tests.keys()
            blames = assign_blame(slow, healthy - slow.keys(), self._newer)
            for key, link in links.items():
                if link.slow_episode:
                    link.set_blame(link.slow_episode, blames[key[:2]])
