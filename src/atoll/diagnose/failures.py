"""Islands that died or stood still. One fault makes many accounts, of which the cause is kept. No I/O and no clock."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import get_args

from atoll.diagnose.entries import Finding, Incident, IslandJoined, What
from atoll.diagnose.failure_classes import MEMORY_ADVICE, FailureDiagnosis, classify
from atoll.diagnose.slow_episodes import Baseline, StepObservation
from atoll.diagnose.speeds import Stall

_MAX_KEPT = 1 << 14
_SPECIFIC_FIRST: tuple[What, ...] = get_args(What)
_HEARSAY: tuple[What, ...] = ("silent", "closed")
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
    """All that is said of one process in one epoch."""

    island: str
    process: str
    epoch: str
    accounts: dict[tuple[What, str], Incident] = field(default_factory=dict)

    def of(self, *whats: What) -> list[Incident]:
        return [incident for (what, _), incident in self.accounts.items() if what in whats]

    @property
    def is_proven(self) -> bool:
        return bool(self.of("failed", "killed_for_memory", "stuck", "frozen", "vanished"))


class FailureAnalysis:
    def __init__(self, newer: Callable[[str, str], str]) -> None:
        self._newer = newer
        self._cases: dict[tuple[str, str], _Case] = {}
        self._members: dict[str, dict[str, str]] = {}
        """For each epoch, its islands' machines."""
        self._last_epochs: dict[str, str] = {}
        self._usual = Baseline()
        self._clock_s = 0.0
        self._step = 0
        self._size = 1
        self._seen: dict[str, tuple[int, float]] = {}
        self._last_steps: dict[tuple[str, str], int] = {}
        self._absent_s: dict[str, float] = defaultdict(float)
        self._gaps_s: dict[int, float] = {}

    def seat(self, seat: IslandJoined) -> None:
        self._members.setdefault(seat.epoch, {})[seat.island] = seat.machine
        self._last_epochs[seat.process] = max(seat.epoch, self._last_epochs.get(seat.process, ""))
        _trim(self._members, self._last_epochs)

    def hear(self, incident: Incident) -> None:
        key = incident.process, incident.epoch
        case = self._cases.setdefault(key, _Case(incident.island, *key))
        case.accounts[incident.what, incident.observer] = incident
        _trim(self._cases)

    def observe(self, round_: StepObservation) -> None:
        if round_.step > self._step:
            self._step, self._size, self._clock_s = round_.step, round_.size, self._clock_s + round_.seconds
            if round_.seconds > 2 * self._usual.value:
                self._gaps_s[round_.step] = round_.seconds - self._usual.value
                _trim(self._gaps_s)
            self._usual.add(round_.seconds)
        for step in round_.steps:
            last, clock_s = self._seen.get(step.island, (step.step, 0.0))
            if step.step > last + 1:
                self._absent_s[step.island] += max(self._clock_s - round_.seconds - clock_s, 0.0) / round_.size
            self._seen[step.island] = step.step, self._clock_s
            self._last_steps[step.island, step.epoch] = step.step
        _trim(self._last_steps)

    def findings(self, stalls: Iterable[Stall]) -> Iterator[Finding]:
        epochs = defaultdict(list)
        found = list[tuple[str, int, FailureDiagnosis, str]]()
        for case in self._cases.values():
            for is_past, part in enumerate(self._split(case)):
                epochs[case.epoch, is_past].append(part)
        for cases in epochs.values():
            found += self._causes(cases)
        stalled = defaultdict(list)
        for stall in stalls:
            stalled[stall.step].append(stall)
        for step, together in stalled.items():
            for stall in together if len(together) < max(self._size, 2) else ():
                if not any(name == stall.island and abs(at - step) <= _NEAR_STEPS for name, at, *_ in found):
                    text = f"Its passes stood still: they took {stall.seconds:.1f} s in place of {stall.usual_s:.2g} s."
                    found.append((stall.island, step, _FROZEN, text))
        charged = set()
        for name, step, verdict, text in sorted(found, key=lambda cause: cause[1]):
            last, clock_s = self._seen.get(name, (0, self._clock_s))
            is_away = last <= step + _NEAR_STEPS and (last < self._step or step > self._step)
            cost_s = sum(self._gaps_s.get(at, 0.0) for at in range(step - _NEAR_STEPS, step + _NEAR_STEPS))
            if name not in charged:
                cost_s += self._absent_s.get(name, 0.0) + is_away * (self._clock_s - clock_s) / (self._size + 1)
            charged.add(name)
            yield Finding(
                verdict.kind, name, step, step, text, cost_s, verdict.advice, is_away, None, verdict.failure_class
            )

    def _split(self, case: _Case) -> list[_Case]:
        """A freeze after which the island trained on is a case of its own, and explains nothing that came later."""
        last = self._last_steps.get((case.island, case.epoch), 0)
        past = {key: i for key, i in case.accounts.items() if i.what == "frozen" and i.step + 2 * _NEAR_STEPS < last}
        rest = {key: incident for key, incident in case.accounts.items() if key not in past}
        return [replace(case, accounts=rest), replace(case, accounts=past)] if past else [case]

    def _causes(self, cases: list[_Case]) -> Iterator[tuple[str, int, FailureDiagnosis, str]]:
        """Of one epoch: the island, the step that it spoiled, the verdict and the evidence."""
        members = self._members.get(cases[0].epoch, {})
        by_name = {case.island: case for case in cases}
        frozen = {case.island for case in cases if case.of("frozen")}
        if len(members) > 1 and frozen >= members.keys():
            # The machine that they share was suspended.
            cases = [case for case in cases if case.of("failed", "killed_for_memory", "vanished", "closed", "drift")]
            cases = [replace(c, accounts={k: i for k, i in c.accounts.items() if i.what != "frozen"}) for c in cases]
            cases = [case for case in cases if self._last_epochs.get(case.process, "") <= case.epoch or case.is_proven]
            by_name = {}
        lonely = {name: lost for name, lost in self._lost_everyone(cases, members) if name not in frozen}
        for name, lost in lonely.items():
            text = f"It lost touch with {_listed([incident.island for incident in lost])} at once, so it was cut off."
            yield name, lost[0].step + 1, _SILENT, text
        for case in cases:
            for incident in case.of("drift")[:1]:
                yield case.island, incident.step, _DRIFTED, f"It {incident.text}."
            accounts = [
                incident
                for incident in case.of(*_SPECIFIC_FIRST[:-2])
                if incident.what not in _HEARSAY
                or (
                    incident.observer not in lonely
                    and self._is_believed(incident, case, by_name.get(incident.observer))
                )
            ]
            if accounts and case.island not in lonely:
                step = max(incident.step for incident in accounts)
                # Where islands step on their own, the others hear of a step some steps late.
                if not case.of("frozen"):
                    step = max(step, self._last_steps.get((case.island, case.epoch), 0))
                yield case.island, step + 1, *self._explain(case, accounts)

    @staticmethod
    def _lost_everyone(cases: list[_Case], members: dict[str, str]) -> Iterator[tuple[str, list[Incident]]]:
        """That one island is cut off is likelier than that all other machines froze at once."""
        lost = defaultdict(list)
        for case in cases:
            for incident in () if case.is_proven else case.of("silent"):
                lost[incident.observer].append(incident)
        for name, incidents in lost.items():
            others = {other for other in members if other != name}
            if others == {i.island for i in incidents} and len({members[other] for other in others}) > 1:
                yield name, incidents

    def _is_believed(self, incident: Incident, accused: _Case, accuser: _Case | None) -> bool:
        """An island that was itself frozen or cut off finds that the others have hung up."""
        if not accuser or accused.is_proven:
            return True
        if accuser.of("frozen"):
            return False
        if not any(other.observer == accused.island for other in accuser.of(*_HEARSAY)):
            return True
        against, back = (len(case.of("silent")) + len(case.of(*_HEARSAY)) for case in (accused, accuser))
        return against > back or (against == back and self._newer(accused.island, accuser.island) == accused.island)

    def _explain(self, case: _Case, accounts: list[Incident]) -> tuple[FailureDiagnosis, str]:
        lived_on = self._last_epochs.get(case.process, "") > case.epoch and not case.of("vanished")
        # An island that woke and then died in the same epoch has died.
        died = not lived_on and not case.of("silent") and case.of("closed", "vanished")
        first = min(accounts, key=lambda i: (bool(died) and i.what == "frozen", _SPECIFIC_FIRST.index(i.what)))
        witnesses = sorted({incident.observer for incident in accounts} - {case.island})
        text = f"It {first.text}." + (f" Seen by {_listed(witnesses)}." if witnesses else "")
        if first.what == "failed":
            return classify(first.text), text
        if first.what in ("closed", "vanished"):
            if lived_on:
                return _SILENT, f"{text} It was alive, and came back."
            if low := [incident for incident in case.of("low_memory") if incident.step + 20 >= first.step]:
                return _NO_MEMORY, f"{text} Just before, it {low[0].text}."
        verdicts = {"killed_for_memory": _NO_MEMORY, "stuck": _STUCK, "frozen": _FROZEN, "silent": _SILENT}
        return verdicts.get(first.what, _KILLED), text


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _trim(*tables: dict) -> None:
    for table in tables:
        while len(table) > _MAX_KEPT:
            del table[next(iter(table))]
