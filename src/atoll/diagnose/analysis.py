"""From a recording's entries to findings. The live run and `doctor` both use this. No I/O and no clock."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from atoll.diagnose.entries import (
    BandwidthSample,
    Entry,
    Finding,
    Incident,
    IslandJoined,
    Notice,
    RolloutStall,
    StepEntry,
)
from atoll.diagnose.failures import FailureAnalysis
from atoll.diagnose.links import LinkAnalysis
from atoll.diagnose.non_finite import NonFiniteAnalysis
from atoll.diagnose.rollout_stalls import RolloutStalls
from atoll.diagnose.slow_episodes import StepObservation
from atoll.diagnose.speeds import SpeedAnalysis


class Analysis:
    def __init__(self) -> None:
        self._joined: dict[str, int] = {}
        self.speeds, self.links = SpeedAnalysis(), LinkAnalysis(self._newer)
        self._failures = FailureAnalysis(self._newer)
        self._numbers = NonFiniteAnalysis()
        self._holdups = RolloutStalls()

    def hear(self, entry: Entry) -> None:
        """Anything but steps."""
        match entry:
            case IslandJoined():
                self._joined[entry.island] = min(entry.joined, self._joined.get(entry.island, entry.joined))
                self.speeds.seat(entry)
                self._failures.seat(entry)
            case BandwidthSample():
                self.links.hear(entry)
            case Incident():
                self._failures.hear(entry)
            case RolloutStall():
                self._holdups.hear(entry)
            case Notice(aside=True):
                self.links.aside.add(entry.island)
            case Notice():
                self.links.aside.discard(entry.island)
                self.speeds.recover(entry.island)

    def observe(self, steps: Sequence[StepEntry]) -> StepObservation:
        """Those of one step of one epoch. An island that has fallen behind may come later, on its own."""
        round_ = StepObservation(steps)
        for part in self.speeds, self.links, self._failures, self._numbers, self._holdups:
            part.observe(round_)
        return round_

    def end(self) -> None:
        """The run is over, and with it every slow spell."""
        self.speeds.end()
        self.links.end()

    def state(self) -> list[object]:
        """Cheap to take. It changes when a finding comes or goes, unless `hear` was the cause."""
        return [self.speeds.state(), self.links.state(), self._numbers.num_skipped]

    def findings(self) -> list[Finding]:
        numbers = list(self._numbers.findings())
        # All islands stop when the gradient stays bad, whoever spoiled it.
        failures = (
            finding
            for finding in self._failures.findings(self.speeds.stalls())
            if not (numbers and (finding.kind, finding.failure_class) == ("bad_numbers", "framework"))
        )
        return merged([*numbers, *failures, *self.speeds.findings(), *self.links.findings(), *self._holdups.findings()])

    def _newer(self, one: str, other: str) -> str:
        return max(one, other, key=lambda name: (self._joined.get(name, 0), name))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One for each kind and island, the costliest first."""
    cases: dict[object, list[Finding]] = {}
    for finding in findings:
        cases.setdefault((finding.kind, finding.island), []).append(finding)
    return sorted(map(_as_one, cases.values()), key=lambda finding: (-finding.cost_s, finding.first_step))


def _as_one(findings: list[Finding]) -> Finding:
    worst = max(findings, key=lambda finding: finding.cost_s)
    num_others = len(findings) - 1
    again = f" There {'was 1 more case' if num_others == 1 else f'were {num_others:,} more cases'}." * bool(num_others)
    return replace(
        worst,
        first_step=min(finding.first_step for finding in findings),
        last_step=max(finding.last_step for finding in findings),
        evidence=worst.evidence + again,
        cost_s=round(sum(finding.cost_s for finding in findings), 3),
        ongoing=any(finding.ongoing for finding in findings),
    )


def headline(finding: Finding) -> str:
    first = finding.first_step
    last = finding.last_step
    who = "the whole run" if finding.island is None else f"island {finding.island}"
    return f"{finding.kind}: {who}, {f'step {first:,}' if first == last else f'steps {first:,} to {last:,}'}"
