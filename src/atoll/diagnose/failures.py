"""Finds islands that died or hung. One fault makes many islands report incidents, and only the cause is kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from atoll.diagnose.entries import Finding, Incident, IncidentKind, IslandJoined
from atoll.diagnose.failure_classes import MEMORY_ADVICE, FailureDiagnosis, classify
from atoll.diagnose.slow_episodes import Baseline, StepObservation
from atoll.diagnose.speeds import Stall

_MAX_KEPT = 1 << 14
_SPECIFIC_FIRST: tuple[IncidentKind, ...] = get_args(IncidentKind)
_SECOND_HAND: tuple[IncidentKind, ...] = ("silent", "closed")
_FATAL = tuple(kind for kind in _SPECIFIC_FIRST if kind not in ("drift", "low_memory"))
_NEAR_STEPS = 6
_STUCK = FailureDiagnosis(
    "hang", "framework", "Look at what that call waits for. Started again, the island catches up."
)
_FROZEN = FailureDiagnosis(
    "hang", "infrastructure", "Find what suspends it: sleep, swapping, a signal or a paused container."
)
_SILENT = FailureDiagnosis(
    "hang", "infrastructure", "Check its machine and its line. If the line often drops out, raise --failure-timeout."
)
_KILLED = FailureDiagnosis(
    "crash", "infrastructure", "See that machine's system log, and run its command again to rejoin."
)
_NO_MEMORY = FailureDiagnosis("out_of_memory", "framework", MEMORY_ADVICE)
_DRIFTED = FailureDiagnosis(
    "bad_numbers", "infrastructure", "Its memory or device may corrupt values. Run atoll probe there."
)


@dataclass
class _Case:
    """All the incidents that are reported of one process in one generation, by kind and observer."""

    island: str
    process: str
    epoch: str
    reports: dict[tuple[IncidentKind, str], Incident] = field(default_factory=dict)

    def of(self, *whats: IncidentKind) -> list[Incident]:
        return [incident for (what, _), incident in self.reports.items() if what in whats]

    def without(self, incidents: list[Incident]) -> "_Case":
        return replace(self, reports={key: each for key, each in self.reports.items() if each not in incidents})

    @property
    def is_proven(self) -> bool:
        return bool(self.of("failed", "killed_for_memory", "stuck", "frozen", "vanished"))


class _Cause(NamedTuple):
    island: str
    step: int
    """The step that it broke."""
    diagnosis: FailureDiagnosis
    evidence: str


class FailureAnalysis:
    def __init__(self, newer: Callable[[str, str], str]) -> None:
        self._newer = newer
        self._cases: dict[tuple[str, str], _Case] = {}
        self._members: dict[str, dict[str, str]] = {}
        """For each generation, its islands' machines."""
        self._last_epochs: dict[str, str] = {}
        self._usual = Baseline()
        self._clock_s = 0.0
        self._step = 0
        self._size = 1
        self._seen: dict[str, tuple[int, float]] = {}
        """Each island's last step, and `_clock_s` at that step."""
        self._last_steps: dict[tuple[str, str], int] = {}
        self._absent_s: dict[str, float] = defaultdict(float)
        self._gaps_s: dict[int, float] = {}

    def add_member(self, member: IslandJoined) -> None:
        self._members.setdefault(member.epoch, {})[member.island] = member.machine
        self._last_epochs[member.process] = max(member.epoch, self._last_epochs.get(member.process, ""))
        _trim(self._members, self._last_epochs)

    def add_incident(self, incident: Incident) -> None:
        key = incident.process, incident.epoch
        case = self._cases.setdefault(key, _Case(incident.island, incident.process, incident.epoch))
        case.reports[incident.what, incident.observer] = incident
        _trim(self._cases)

    def observe(self, observation: StepObservation) -> None:
        if observation.step > self._step:
            self._step = observation.step
            self._size = observation.size
            self._clock_s += observation.seconds
            if observation.seconds > 2 * self._usual.value:
                self._gaps_s[observation.step] = observation.seconds - self._usual.value
                _trim(self._gaps_s)
            self._usual.add(observation.seconds)
        for step in observation.steps:
            last, clock_s = self._seen.get(step.island, (step.step, 0.0))
            if step.step > last + 1:
                self._absent_s[step.island] += (
                    max(self._clock_s - observation.seconds - clock_s, 0.0) / observation.size
                )
            self._seen[step.island] = step.step, self._clock_s
            self._last_steps[step.island, step.epoch] = step.step
        _trim(self._last_steps)

    def findings(self, stalls: Iterable[Stall]) -> Iterator[Finding]:
        generations = defaultdict(list)
        for case in self._cases.values():
            for index, part in enumerate(self._split(case)):
                generations[case.epoch, index].append(part)
        causes = [cause for cases in generations.values() for cause in self._causes(cases)]
        self._add_stalls(causes, stalls)
        charged = set()
        for island, step, diagnosis, evidence in sorted(causes, key=lambda cause: cause.step):
            last_step, seen_at_s = self._seen.get(island, (0, self._clock_s))
            is_away = last_step <= step + _NEAR_STEPS and (last_step < self._step or step > self._step)
            cost_s = sum(self._gaps_s.get(near, 0.0) for near in range(step - _NEAR_STEPS, step + _NEAR_STEPS))
            if island not in charged:
                away_s = (self._clock_s - seen_at_s) / (self._size + 1) if is_away else 0.0
                cost_s += self._absent_s.get(island, 0.0) + away_s
                charged.add(island)
            yield Finding(
                kind=diagnosis.kind,
                island=island,
                first_step=step,
                last_step=step,
                evidence=evidence,
                cost_s=cost_s,
                advice=diagnosis.advice,
                ongoing=is_away,
                failure_class=diagnosis.failure_class,
            )

    def _add_stalls(self, causes: list[_Cause], stalls: Iterable[Stall]) -> None:
        """Adds the stalls that no known cause explains, unless all islands stalled together."""
        by_step = defaultdict(list)
        for stall in stalls:
            by_step[stall.step].append(stall)
        for step, together in by_step.items():
            if len(together) >= max(self._size, 2):
                continue
            for stall in together:
                if not any(cause.island == stall.island and abs(cause.step - step) <= _NEAR_STEPS for cause in causes):
                    text = (
                        f"Its computing stood still: it took {stall.seconds:.1f} s in place of {stall.usual_s:.2g} s."
                    )
                    causes.append(_Cause(stall.island, step, _FROZEN, text))

    def _split(self, case: _Case) -> list[_Case]:
        """A freeze after which the island trained on is a case of its own, and explains nothing that came later."""
        last = self._last_steps.get((case.island, case.epoch), 0)
        past = [incident for incident in case.of("frozen") if incident.step + 2 * _NEAR_STEPS < last]
        if not past:
            return [case]
        return [case.without(past), replace(case, reports={(each.what, each.observer): each for each in past})]

    def _causes(self, cases: list[_Case]) -> Iterator[_Cause]:
        """The causes behind the cases of one generation."""
        members = self._members.get(cases[0].epoch, {})
        by_name = {case.island: case for case in cases}
        frozen = {case.island for case in cases if case.of("frozen")}
        if len(members) > 1 and frozen >= members.keys():
            # The machine that they share was suspended.
            cases = [case for case in cases if case.of("failed", "killed_for_memory", "vanished", "closed", "drift")]
            cases = [case.without(case.of("frozen")) for case in cases]
            cases = [case for case in cases if self._last_epochs.get(case.process, "") <= case.epoch or case.is_proven]
            by_name = {}
        cut_off = {name: lost for name, lost in self._lost_everyone(cases, members) if name not in frozen}
        for name, lost in cut_off.items():
            text = f"It lost touch with {_listed([incident.island for incident in lost])} at once, so it was cut off."
            yield _Cause(name, lost[0].step + 1, _SILENT, text)
        for case in cases:
            for incident in case.of("drift")[:1]:
                yield _Cause(case.island, incident.step, _DRIFTED, f"It {incident.text}.")
            reports = [
                incident
                for incident in case.of(*_FATAL)
                if incident.what not in _SECOND_HAND
                or (
                    incident.observer not in cut_off
                    and self._is_believed(incident, case, by_name.get(incident.observer))
                )
            ]
            if reports and case.island not in cut_off:
                step = max(incident.step for incident in reports)
                # Where islands step on their own, the others hear of a step some steps late.
                if not case.of("frozen"):
                    step = max(step, self._last_steps.get((case.island, case.epoch), 0))
                diagnosis, text = self._explain(case, reports)
                yield _Cause(case.island, step + 1, diagnosis, text)

    @staticmethod
    def _lost_everyone(cases: list[_Case], members: dict[str, str]) -> Iterator[tuple[str, list[Incident]]]:
        """That one island is cut off is likelier than that all other machines froze at once."""
        lost = defaultdict(list)
        for case in cases:
            if not case.is_proven:
                for incident in case.of("silent"):
                    lost[incident.observer].append(incident)
        for name, incidents in lost.items():
            others = {other for other in members if other != name}
            machines = {members[other] for other in others}
            if others == {incident.island for incident in incidents} and len(machines) > 1:
                yield name, incidents

    def _is_believed(self, incident: Incident, accused: _Case, accuser: _Case | None) -> bool:
        """An island that was itself frozen or cut off finds that the others have hung up."""
        if not accuser or accused.is_proven:
            return True
        if accuser.of("frozen"):
            return False
        if not any(other.observer == accused.island for other in accuser.of(*_SECOND_HAND)):
            return True
        against = len(accused.of("silent")) + len(accused.of(*_SECOND_HAND))
        back = len(accuser.of("silent")) + len(accuser.of(*_SECOND_HAND))
        return against > back or (against == back and self._newer(accused.island, accuser.island) == accused.island)

    def _explain(self, case: _Case, reports: list[Incident]) -> tuple[FailureDiagnosis, str]:
        lived_on = self._last_epochs.get(case.process, "") > case.epoch and not case.of("vanished")
        # An island that woke and then died in the same generation has died.
        died = not lived_on and not case.of("silent") and bool(case.of("closed", "vanished"))
        first = min(reports, key=lambda report: (died and report.what == "frozen", _SPECIFIC_FIRST.index(report.what)))
        witnesses = sorted({incident.observer for incident in reports} - {case.island})
        text = f"It {first.text}." + (f" Seen by {_listed(witnesses)}." if witnesses else "")
        if first.what == "failed":
            return classify(first.text), text
        if first.what in ("closed", "vanished"):
            if lived_on:
                return _SILENT, f"{text} It was alive, and came back."
            if low := [incident for incident in case.of("low_memory") if incident.step + 20 >= first.step]:
                return _NO_MEMORY, f"{text} Just before, it {low[0].text}."
        diagnoses = {"killed_for_memory": _NO_MEMORY, "stuck": _STUCK, "frozen": _FROZEN, "silent": _SILENT}
        return diagnoses.get(first.what, _KILLED), text


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _trim(*tables: dict) -> None:
    for table in tables:
        while len(table) > _MAX_KEPT:
            del table[next(iter(table))]
