"""Turns a recording's entries into findings. The live run and `atoll doctor` both use it."""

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
from atoll.diagnose.rollout_stalls import RolloutStallAnalysis
from atoll.diagnose.slow_episodes import StepObservation
from atoll.diagnose.speeds import SpeedAnalysis

_GATHER_TIMEOUT_S = 1.5
"""More than the time between two telemetry messages of an island."""


class Analysis:
    """Passes each entry to the analyses that need it, and merges their findings."""

    def __init__(self, is_pool: bool = False) -> None:
        self._joined: dict[str, int] = {}
        self.speeds = SpeedAnalysis(is_pool)
        self.links = LinkAnalysis(self._newer)
        self._failures = FailureAnalysis(self._newer)
        self._non_finite = NonFiniteAnalysis()
        self._rollout_stalls = RolloutStallAnalysis()

    def add_entry(self, entry: Entry) -> None:
        """Takes any entry but a step."""
        match entry:
            case IslandJoined():
                self._joined[entry.island] = min(entry.joined, self._joined.get(entry.island, entry.joined))
                self.speeds.add_member(entry)
                self._failures.add_member(entry)
            case BandwidthSample():
                self.links.add_test(entry)
            case Incident():
                self._failures.add_incident(entry)
            case RolloutStall():
                self._rollout_stalls.add_stall(entry)
            case Notice(aside=True):
                self.links.aside.add(entry.island)
            case Notice():
                self.links.aside.discard(entry.island)
                self.speeds.recover(entry.island)

    def observe(self, steps: Sequence[StepEntry]) -> StepObservation:
        """Takes the entries of one step of one generation. That of an island that lags may come later, on its own."""
        observation = StepObservation(steps)
        for part in self.speeds, self.links, self._failures, self._non_finite, self._rollout_stalls:
            part.observe(observation)
        return observation

    def end(self) -> None:
        """The run is over, and with it every slow episode."""
        self.speeds.end()
        self.links.end()

    def change_marker(self) -> list[object]:
        """A cheap value that changes when a finding comes or goes, unless `add_entry` was the cause."""
        return [self.speeds.change_marker(), self.links.change_marker(), self._non_finite.num_skipped]

    def findings(self) -> list[Finding]:
        non_finite = list(self._non_finite.findings())
        # All islands stop when the gradient stays bad, whoever caused it.
        failures = (
            finding
            for finding in self._failures.findings(self.speeds.stalls())
            if not (non_finite and (finding.kind, finding.failure_class) == ("bad_numbers", "framework"))
        )
        return merge_findings(
            [*non_finite, *failures, *self.speeds.findings(), *self.links.findings(), *self._rollout_stalls.findings()]
        )

    def _newer(self, one: str, other: str) -> str:
        """The one of two islands that joined the run later."""
        return max(one, other, key=lambda name: (self._joined.get(name, 0), name))


class StepGatherer:
    """Groups the islands' entries by step, as they arrive in any order."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int], tuple[float, dict[str, StepEntry]]] = {}
        self._last = "", 0

    def add(self, step: StepEntry, now: float) -> None:
        _, by_island = self._open.setdefault((step.epoch, step.step), (now, {}))
        by_island[step.island] = step

    def take(self, now: float) -> list[list[StepEntry]]:
        """The steps that are complete, or have waited long enough for an island that has stalled or died."""
        taken = []
        for key in sorted(self._open):
            first_arrival, by_island = self._open[key]
            entries = list(by_island.values())
            is_complete = len(entries) >= entries[0].islands
            is_overdue = now - first_arrival >= _GATHER_TIMEOUT_S + 2 * entries[0].seconds
            # The other islands' entries of a step that has been taken before will not come again.
            if key > self._last and not is_complete and not is_overdue:
                break
            self._last = max(self._last, key)
            del self._open[key]
            taken.append(entries)
        return taken


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each kind and island, the costliest first."""
    cases: dict[object, list[Finding]] = {}
    for finding in findings:
        cases.setdefault((finding.kind, finding.island), []).append(finding)
    return sorted(map(_merge, cases.values()), key=lambda finding: (-finding.cost_s, finding.first_step))


def _merge(findings: list[Finding]) -> Finding:
    worst = max(findings, key=lambda finding: finding.cost_s)
    num_others = len(findings) - 1
    evidence = worst.evidence
    if num_others == 1:
        evidence += " There was 1 more case."
    elif num_others:
        evidence += f" There were {num_others:,} more cases."
    return replace(
        worst,
        first_step=min(finding.first_step for finding in findings),
        last_step=max(finding.last_step for finding in findings),
        evidence=evidence,
        cost_s=round(sum(finding.cost_s for finding in findings), 3),
        ongoing=any(finding.ongoing for finding in findings),
    )


def headline(finding: Finding) -> str:
    first = finding.first_step
    last = finding.last_step
    who = "the whole run" if finding.island is None else f"island {finding.island}"
    steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    return f"{finding.kind}: {who}, {steps}"
