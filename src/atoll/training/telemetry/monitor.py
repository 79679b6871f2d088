"""Acts on the recording while the run goes on: warns, tests links, routes around slow ones, and steps aside."""

import threading
import time
from collections.abc import Sequence

import msgspec

from atoll.diagnose.analysis import Analysis, StepGatherer, headline
from atoll.diagnose.entries import BandwidthSample, Entry, Finding, FindingKind, Notice, StepEntry
from atoll.diagnose.eviction import EvictionRule
from atoll.net.bandwidth import BandwidthTest
from atoll.net.collectives.ring_order import RingRoute, num_slow_used, plan_route
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Member, Proposal
from atoll.sync.presets import EXACT
from atoll.training.state import TrainState
from atoll.training.telemetry.recorder import TimingRecorder

_TEST_WAIT_STEPS = 6
"""How long a warning waits for the bandwidth tests that tell which end is at fault."""
_REVIEW_S = 5.0


class HealthMonitor:
    """Every island has all islands' entries, so each decides for itself, and nothing is voted on."""

    def __init__(self, state: TrainState, fleet: Fleet, recorder: TimingRecorder) -> None:
        self._state = state
        self._fleet = fleet
        self._recorder = recorder
        self._name = recorder.name
        self._lock = threading.Lock()
        self._analysis = Analysis(is_pool=state.job.config.pool)
        self._gatherer = StepGatherer()
        self._eviction_rule = EvictionRule(self._name)
        self.aside: str | None = None
        """Why this island should leave the training to the others."""
        self.wants_route = False
        self._slow_pairs: set[tuple[str, str]] = set()
        self._route_asked: object = None
        self._warned: dict[tuple[FindingKind, str | None], Finding] = {}
        self._step = 0
        self._reviewed_at = 0.0
        self._reviewed_marker: list[object] = []
        self._bandwidth_test = BandwidthTest(fleet, self._peers_to_test, self._on_link_tested)
        config = state.job.config
        self._may_route = config.share != "equal"
        self._may_step_aside = config.set_aside and self._may_route and not (state.job.is_federated or config.pool)
        fleet.arrange_with(self._arrange)
        recorder.on_entries = self._on_entries

    @property
    def has_slow_links(self) -> bool:
        with self._lock:
            return self._analysis.links.is_at_fault(self._name)

    def is_healthy(self, trial: StepEntry) -> bool:
        with self._lock:
            return self._analysis.speeds.is_healthy(trial) and not self._analysis.links.is_at_fault(self._name)

    def come_back(self, text: str) -> None:
        self.aside = None
        self._announce(aside=False, text=text)

    def _announce(self, aside: bool, text: str) -> None:
        self._fleet.is_quarantined = aside
        epoch, step = self._position
        self._recorder.post(Notice(self._name, epoch, step, aside, text))

    @property
    def _position(self) -> tuple[str, int]:
        """The run's generation and step, which are not this island's while it is aside."""
        epoch = max([self._recorder.epoch, *(status.generation for status in self._fleet.statuses.values())])
        return epoch, max(self._step, self._recorder.step)

    def _on_entries(self, entries: list[Entry]) -> None:
        now = time.monotonic()
        has_events = any(not isinstance(entry, StepEntry) for entry in entries)
        with self._lock:
            self._analyze(entries, now)
            # Putting all findings into words costs too much for every tick of a long run.
            marker = self._analysis.change_marker()
            is_due = has_events or marker != self._reviewed_marker or now - self._reviewed_at > _REVIEW_S
            findings = self._analysis.findings() if is_due else []
            unsure = [finding for finding in findings if self._awaits_test(finding)]
        for entry in entries:
            if isinstance(entry, Notice):
                self._log_notice(entry)
        if is_due:
            self._reviewed_at = 0.0 if unsure else now
            self._reviewed_marker = marker
            self._warn([finding for finding in findings if finding not in unsure])
        if unsure:
            self._recorder.alert()
        self._bandwidth_test.start_if_due(now, bool(self.aside))
        if proposal := self._fleet.proposal:
            self._consider_route(proposal)
            self._consider_leaving(proposal)

    def _analyze(self, entries: list[Entry], now: float) -> None:
        analysis = self._analysis
        for entry in entries:
            if isinstance(entry, StepEntry):
                self._gatherer.add(entry, now)
            else:
                analysis.add_entry(entry)
        for steps in self._gatherer.take(now):
            observation = analysis.observe(steps)
            self._step = max(self._step, observation.step)
            if analysis.speeds.is_slow(self._name) or analysis.links.is_at_fault(self._name):
                self._eviction_rule.observe(observation, analysis.links.usual_blocked_s)
            else:
                self._eviction_rule.reset()
        self._slow_pairs = analysis.links.slow_pairs()

    def _log_notice(self, notice: Notice) -> None:
        kind = "set_aside" if notice.aside else "taken_back"
        self._state.logger.event(kind, f"Island {notice.island} {notice.text}.", island=notice.island, step=notice.step)

    def _awaits_test(self, finding: Finding) -> bool:
        proposal = self._fleet.proposal
        links = self._analysis.links
        # If the other end has been named already, this is probably more of the same fault.
        is_same_fault = ("slow_link", finding.peer) in self._warned
        return (
            finding.peer is not None
            and (finding.kind, finding.island) not in self._warned
            and bool(proposal and len({member.machine for member in proposal.members}) > 2)
            and self._step < finding.first_step + _TEST_WAIT_STEPS * (4 if is_same_fault else 1)
            and (is_same_fault or not all(map(links.is_tested, (finding.island or "", finding.peer))))
        )

    def _warn(self, findings: Sequence[Finding]) -> None:
        logger = self._state.logger
        current = {(finding.kind, finding.island): finding for finding in findings}
        for key, finding in current.items():
            if _is_news(finding, self._warned.get(key)):
                details = {"island": finding.island, "step": self._step, "finding": msgspec.structs.asdict(finding)}
                logger.event("finding", f"Found {headline(finding)}. {finding.evidence} {finding.advice}", **details)
        self._warned = current
        self._recorder.findings = findings

    def _peers_to_test(self, peers: Sequence[str], is_quarantined: bool) -> tuple[list[str], bool]:
        with self._lock:
            return self._analysis.links.peers_to_test(self._name, peers, is_quarantined)

    def _on_link_tested(self, sender: str, num_bytes: int, seconds: float) -> None:
        epoch, step = self._position
        self._recorder.post(BandwidthSample(sender, self._name, epoch, step, num_bytes, round(seconds, 6)))

    def _best_route(self, names: list[str]) -> RingRoute:
        return plan_route(names, self._slow_pairs if self._may_route else (), self._state.in_flight.choice == EXACT)

    def _arrange(self, members: list[Member]) -> tuple[list[Member], list[tuple[str, str, str]]]:
        named = {member.name: member for member in members}
        if len(named) < len(members):
            return members, []
        order, detours = self._best_route(list(named))
        return [named[name] for name in order], [(named[a].id, named[b].id, named[via].id) for a, b, via in detours]

    def _consider_route(self, proposal: Proposal) -> None:
        if not self._slow_pairs or proposal.hub != self._fleet.member.id:
            self.wants_route = False
            return
        names = {member.id: member.name for member in proposal.members}
        is_ring = self._state.in_flight.choice == EXACT
        route = RingRoute(list(names.values()), [(names[a], names[b], names[via]) for a, b, via in proposal.detours])
        question = proposal.generation, self._slow_pairs, is_ring
        if question != self._route_asked:
            self._route_asked = question
            best = self._best_route(sorted(route.order))
            num_slow_now = num_slow_used(route, self._slow_pairs, is_ring)
            self.wants_route = num_slow_used(best, self._slow_pairs, is_ring) < num_slow_now

    def _consider_leaving(self, proposal: Proposal) -> None:
        if not self._may_step_aside or self.aside or len(proposal.members) < 2:
            return
        if verdict := self._eviction_rule.verdict(self._state.job.steps - self._step):
            with_s, without_s = verdict
            self.aside = f"steps aside: a step takes {with_s:.2g} s with it, and would take {without_s:.2g} s without"
            self._announce(aside=True, text=self.aside)


def _is_news(finding: Finding, warned: Finding | None) -> bool:
    """Whether a finding deserves a warning, given the one of its kind and island that was last seen."""
    if not warned:
        return True
    if finding.last_step <= warned.last_step:
        return False
    # A lasting fault is told again only if it has returned. Each further crash or hang is told.
    is_lasting = finding.kind.startswith(("slow", "bad"))
    return not is_lasting or (finding.ongoing and not warned.ongoing)
