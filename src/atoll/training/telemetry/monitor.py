"""Acting on the recording while the run goes on: warn, sound links, route round them, and step aside."""

import threading
import time
from collections.abc import Sequence

import msgspec

from atoll.diagnose.analysis import Analysis, headline
from atoll.diagnose.entries import BandwidthSample, Entry, Finding, Kind, Notice, StepEntry
from atoll.diagnose.eviction import EvictionRule
from atoll.diagnose.gatherer import StepGatherer
from atoll.net.bandwidth import BandwidthTest
from atoll.net.collectives.ring_order import RingRoute, num_slow_used, plan_route
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Member, Proposal
from atoll.sync.presets import EXACT
from atoll.training.state import TrainState
from atoll.training.telemetry.recorder import TimingRecorder

_SOUNDING_STEPS = 6
"""How long a warning waits for the soundings that tell which end is at fault."""
_REVIEW_S = 5.0


class HealthMonitor:
    """Each island has all islands' entries, so each decides for itself, and nothing is voted on."""

    def __init__(self, island: TrainState, fleet: Fleet, recorder: TimingRecorder) -> None:
        self._island = island
        self._fleet = fleet
        self._recorder = recorder
        self._name = recorder.name
        self._lock = threading.Lock()
        self._analysis, self._gatherer, self._worth = Analysis(), StepGatherer(), EvictionRule(self._name)
        self.aside: str | None = None
        """Why this island should leave the training to the others."""
        self.wants_route = False
        self._slow: set[tuple[str, str]] = set()
        self._route_asked: object = None
        self._warned: dict[tuple[Kind, str | None], Finding] = {}
        self._step = 0
        self._reviewed = (0.0, list[object]())
        self._sounder = BandwidthTest(fleet, self._worth_sounding, self._sounded)
        config = island.job.config
        self._may_route = config.share != "equal"
        self._may_step_aside = config.set_aside and self._may_route and not island.job.is_federated
        fleet.arrange_with(self._arrange)
        recorder.on_entries = self._on_entries

    @property
    def has_slow_links(self) -> bool:
        with self._lock:
            return self._analysis.links.is_at_fault(self._name)

    def is_well(self, trial: StepEntry) -> bool:
        with self._lock:
            return self._analysis.speeds.is_well(trial) and not self._analysis.links.is_at_fault(self._name)

    def come_back(self, text: str) -> None:
        self.aside = None
        self._announce(False, text)

    def _announce(self, aside: bool, text: str) -> None:
        self._fleet.is_aside = aside
        self._recorder.post(Notice(self._name, *self._position, aside, text))

    @property
    def _position(self) -> tuple[str, int]:
        """The run's epoch and step, which are not this island's while it is aside."""
        epoch = max([self._recorder.epoch, *(status.epoch for status in self._fleet.statuses.values())])
        return epoch, max(self._step, self._recorder.step)

    def _on_entries(self, entries: list[Entry]) -> None:
        now = time.monotonic()
        analysis = self._analysis
        is_news = False
        with self._lock:
            for entry in entries:
                if isinstance(entry, StepEntry):
                    self._gatherer.add(entry, now)
                else:
                    analysis.hear(entry)
                    is_news = True
            for steps in self._gatherer.take(now):
                round_ = analysis.observe(steps)
                self._step = max(self._step, round_.step)
                if analysis.speeds.is_slow(self._name) or analysis.links.is_at_fault(self._name):
                    self._worth.observe(round_, analysis.links.usual_blocked_s)
                else:
                    self._worth.forgive()
            self._slow = analysis.links.slow_pairs()
            # Wording all findings is too dear for every beat of a long run.
            state = analysis.state()
            is_due = is_news or state != self._reviewed[1] or now - self._reviewed[0] > _REVIEW_S
            findings = analysis.findings() if is_due else None
            unsure = [finding for finding in findings or () if self._awaits_sounding(finding)]
        for notice in (entry for entry in entries if isinstance(entry, Notice)):
            kind = "set_aside" if notice.aside else "taken_back"
            self._island.logger.event(
                kind, f"Island {notice.island} {notice.text}.", island=notice.island, step=notice.step
            )
        if findings is not None:
            self._reviewed = 0.0 if unsure else now, state
            self._warn([finding for finding in findings if finding not in unsure])
        if unsure:
            self._recorder.alert()
        self._sounder.look(now, bool(self.aside))
        if plan := self._fleet.plan:
            self._consider_route(plan)
            self._consider_leaving(plan)

    def _awaits_sounding(self, finding: Finding) -> bool:
        plan = self._fleet.plan
        links = self._analysis.links
        # If the other end has been named already, this is probably more of the same fault.
        is_echo = ("slow_link", finding.peer) in self._warned
        return (
            finding.peer is not None
            and (finding.kind, finding.island) not in self._warned
            and bool(plan and len({member.machine for member in plan.members}) > 2)
            and self._step < finding.first_step + _SOUNDING_STEPS * (1 + 3 * is_echo)
            and (is_echo or not all(map(links.is_sounded, (finding.island or "", finding.peer))))
        )

    def _warn(self, findings: Sequence[Finding]) -> None:
        logger = self._island.logger
        current = {(finding.kind, finding.island): finding for finding in findings}
        for key, finding in current.items():
            before = self._warned.get(key)
            is_new = not before or (finding.last_step > before.last_step and not before.ongoing and finding.ongoing)
            if is_new or (
                before and finding.last_step > before.last_step and not finding.kind.startswith(("slow", "bad"))
            ):
                details = {"island": finding.island, "step": self._step, "finding": msgspec.structs.asdict(finding)}
                logger.event("finding", f"Found {headline(finding)}. {finding.evidence} {finding.advice}", **details)
        self._warned = current
        self._recorder.findings = findings

    def _worth_sounding(self, peers: Sequence[str], is_aside: bool) -> tuple[list[str], bool]:
        with self._lock:
            return self._analysis.links.worth_sounding(self._name, peers, is_aside)

    def _sounded(self, sender: str, num_bytes: int, seconds: float) -> None:
        self._recorder.post(BandwidthSample(sender, self._name, *self._position, num_bytes, round(seconds, 6)))

    def _best_route(self, names: list[str]) -> RingRoute:
        return plan_route(names, self._slow if self._may_route else (), self._island.in_flight.choice == EXACT)

    def _arrange(self, members: list[Member]) -> tuple[list[Member], list[tuple[str, str, str]]]:
        named = {member.name: member for member in members}
        if len(named) < len(members):
            return members, []
        order, detours = self._best_route(list(named))
        return [named[name] for name in order], [(named[a].id, named[b].id, named[via].id) for a, b, via in detours]

    def _consider_route(self, plan: Proposal) -> None:
        if not self._slow or plan.hub != self._fleet.member.id:
            self.wants_route = False
            return
        names = {member.id: member.name for member in plan.members}
        is_ring = self._island.in_flight.choice == EXACT
        route = RingRoute(list(names.values()), [(names[a], names[b], names[via]) for a, b, via in plan.detours])
        if (asking := (plan.epoch, self._slow, is_ring)) != self._route_asked:
            self._route_asked, best = asking, self._best_route(sorted(route.order))
            self.wants_route = num_slow_used(best, self._slow, is_ring) < num_slow_used(route, self._slow, is_ring)

    def _consider_leaving(self, plan: Proposal) -> None:
        if not self._may_step_aside or self.aside or len(plan.members) < 2:
            return
        if verdict := self._worth.verdict(self._island.job.steps - self._step):
            self.aside = "steps aside: a step takes {:.2g} s with it, and would take {:.2g} s without".format(*verdict)
            self._announce(True, self.aside)
