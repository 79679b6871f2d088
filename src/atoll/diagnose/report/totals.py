"""The recording, summed by island and by step."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from atoll.diagnose.doctor import Diagnosis
from atoll.diagnose.entries import Incident, Notice, StepEntry
from atoll.diagnose.report.chart import Point

PARTS = ("data", "compute", "waiting", "transfer", "other")
MAX_ISLANDS = 16


def parts_s(step: StepEntry) -> tuple[float, ...]:
    return step.data_s, step.compute_s, step.wait_s, step.transfer_s, step.other_s


@dataclass
class IslandTotals:
    steps: list[StepEntry] = field(default_factory=list)

    def parts_s(self) -> list[float]:
        return [sum(part) for part in zip(*map(parts_s, self.steps), strict=True)] or [0.0] * len(PARTS)

    def token_s(self) -> float:
        """Its own work for a token."""
        own_s = sum(step.data_s + step.compute_s for step in self.steps)
        return own_s / max(sum(step.tokens for step in self.steps), 1)


def by_island(diagnosis: Diagnosis) -> dict[str, IslandTotals]:
    """Also those that never finished a step."""
    islands: dict[str, IslandTotals] = defaultdict(IslandTotals)
    for steps in diagnosis.rounds:
        for step in steps:
            islands[step.island].steps.append(step)
    names = [other.island for other in diagnosis.others if isinstance(other, Incident | Notice)]
    names += [finding.island for finding in diagnosis.findings if finding.island is not None]
    return {name: islands[name] for name in sorted({*islands, *names}, key=_natural)}


def chosen(islands: Mapping[str, IslandTotals], diagnosis: Diagnosis) -> dict[str, IslandTotals]:
    """As many as a page can show: those with findings, the far ends of their slow links, and then the slowest."""
    if len(islands) <= MAX_ISLANDS:
        return dict(islands)
    named = [name for finding in diagnosis.findings for name in (finding.island, finding.peer) if name in islands]
    named += _far_ends(islands, {f.island for f in diagnosis.findings if f.kind == "slow_link"})
    slowest = sorted(islands, key=lambda name: -islands[name].token_s())
    kept = list(dict.fromkeys([*named, *slowest]))[:MAX_ISLANDS]
    return {name: island for name, island in islands.items() if name in kept}


def _far_ends(islands: Mapping[str, IslandTotals], blamed: Collection[str | None]) -> list[str]:
    busy_s: dict[str, float] = defaultdict(float)
    for name, island in islands.items():
        for flow in (flow for step in island.steps for flow in step.flows):
            if flow.sender in islands and (flow.sender in blamed) != (name in blamed):
                busy_s[flow.sender if name in blamed else name] += flow.seconds
    return sorted(busy_s, key=lambda name: -busy_s[name])[: 2 * len(blamed)]


def goodputs(rounds: Sequence[Sequence[StepEntry]], evaluating_s: Mapping[int, float]) -> list[Point]:
    """Each step's share of computing, weighted by its length. An evaluation is in the step after it, and left out.

    An island that stalls in its passes seems to compute, so no more counts than the step took on most islands.
    """
    points: list[Point] = []
    for steps in rounds:
        pause_s = evaluating_s.get(steps[0].step - 1, 0.0)
        seconds = sum(step.seconds - (pause_s and min(pause_s, step.other_s)) for step in steps)
        if seconds > 0:
            usual_s = median_low([step.seconds for step in steps if step.tokens] or [seconds])
            share = min(sum(min(step.compute_s, usual_s) for step in steps) / seconds, 1.0)
            points.append((steps[0].step, share, seconds / len(steps)))
    return points


def mean(points: Sequence[Point]) -> float | None:
    whole = sum(weight for *_, weight in points)
    return sum((value or 0.0) * weight for _, value, weight in points) / whole if whole else None


def _natural(name: str) -> tuple[str, int, str]:
    """island-2 comes before island-10."""
    return name.rstrip("0123456789"), len(name), name
