"""The recording by island: which islands the page shows, which steps each took, and where its time went."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from atoll.diagnose.doctor import Diagnosis, OtherEntry
from atoll.diagnose.entries import Finding, Incident, Notice, StepEntry
from atoll.diagnose.report.chart import NUM_COLUMNS, Axis, Chart, Series, plot
from atoll.diagnose.report.curves import points_of
from atoll.diagnose.report.run_summary import ReportedRun

PHASES = ("data", "compute", "waiting", "transfer", "other")
_MAX_SHOWN = 16
_COLUMNS_PER_DOT = 4
_SMALLEST_SHARE = 0.1
"""The percentage of a bar that can be seen."""

StepsByIsland = Mapping[str, list[StepEntry]]
StepSpan = tuple[int, int]
"""A first and a last step."""


class MemberLane(NamedTuple):
    """One island's row in the chart of members."""

    island: str
    set_aside: list[StepSpan]
    training: list[StepSpan]
    incidents: list[Incident]


class PhaseBar(NamedTuple):
    """One phase in the bar of an island's time. `x` and `share` are percentages."""

    name: str
    seconds: float
    x: float
    share: float


class TimeBreakdown(NamedTuple):
    island: str
    total_s: float
    phases: list[PhaseBar]
    tokens_per_s: float | None


def phase_seconds(entry: StepEntry) -> tuple[float, ...]:
    """The seconds of each of the `PHASES`."""
    return entry.data_s, entry.compute_s, entry.wait_s, entry.transfer_s, entry.other_s


def steps_by_island(diagnosis: Diagnosis) -> StepsByIsland:
    """Includes the islands that never finished a step."""
    steps = defaultdict(list)
    for entries in diagnosis.rounds:
        for entry in entries:
            steps[entry.island].append(entry)
    names = set(steps)
    names.update(entry.island for entry in diagnosis.others if isinstance(entry, Incident | Notice))
    names.update(finding.island for finding in diagnosis.findings if finding.island is not None)
    return {name: steps[name] for name in sorted(names, key=_natural_order)}


def select_shown(islands: StepsByIsland, findings: Sequence[Finding]) -> StepsByIsland:
    """As many islands as a page can show: those with findings, the far ends of their slow links, then the slowest."""
    if len(islands) <= _MAX_SHOWN:
        return islands
    named = [name for finding in findings for name in (finding.island, finding.peer) if name in islands]
    far_ends = _far_ends(islands, {finding.island for finding in findings if finding.kind == "slow_link"})
    slowest = sorted(islands, key=lambda name: -_seconds_per_token(islands[name]))
    kept = list(dict.fromkeys([*named, *far_ends, *slowest]))[:_MAX_SHOWN]
    return {name: steps for name, steps in islands.items() if name in kept}


def fleet_size_chart(axis: Axis, run: ReportedRun, shows_all_lanes: bool) -> Chart | None:
    """None if the lanes tell the number of islands too: none is left out, and their oldest steps are still recorded."""
    sizes = run.metrics.islands
    rounds = run.diagnosis.rounds
    if not sizes:
        return None
    if shows_all_lanes and rounds and min(sizes) >= min(entries[0].step for entries in rounds):
        return None
    return plot(axis, [Series(points_of(sizes))], "{:,.0f}", include=(0,), min_tick_gap=1)


def lane(axis: Axis, island: str, steps: Sequence[StepEntry], others: Sequence[OtherEntry]) -> MemberLane:
    notices = [entry for entry in others if isinstance(entry, Notice) and entry.island == island]
    incidents = [entry for entry in others if isinstance(entry, Incident) and entry.island == island]
    dots = {axis.column(incident.step) // _COLUMNS_PER_DOT: incident for incident in incidents}
    return MemberLane(
        island,
        set_aside=_merge_spans(axis, _set_aside_spans(notices, axis.last)),
        training=_merge_spans(axis, ((entry.step, entry.step) for entry in steps)),
        incidents=[incident for incident in dots.values() if incident.step >= axis.first - 1],
    )


def time_breakdowns(islands: StepsByIsland) -> list[TimeBreakdown]:
    return [_time_breakdown(name, steps) for name, steps in islands.items() if any(entry.seconds for entry in steps)]


def phases_taken(breakdowns: Sequence[TimeBreakdown]) -> list[str]:
    """The `PHASES` that any island spent time in."""
    taken = {bar.name for breakdown in breakdowns for bar in breakdown.phases if bar.share >= _SMALLEST_SHARE}
    return [phase for phase in PHASES if phase in taken]


def _time_breakdown(island: str, steps: Sequence[StepEntry]) -> TimeBreakdown:
    phases_s = [sum(phase) for phase in zip(*map(phase_seconds, steps), strict=True)]
    total_s = sum(phases_s)
    bars = []
    x = 0.0
    for phase, seconds in zip(PHASES, phases_s, strict=True):
        share = 100 * seconds / total_s
        bars.append(PhaseBar(phase, seconds, x, share))
        x += share
    token_s = _seconds_per_token(steps)
    tokens_per_s = 1 / token_s if token_s and any(entry.tokens for entry in steps) else None
    return TimeBreakdown(island, total_s, bars, tokens_per_s)


def _seconds_per_token(steps: Sequence[StepEntry]) -> float:
    """Counts the island's own work, and not its waits."""
    own_s = sum(entry.data_s + entry.compute_s for entry in steps)
    return own_s / max(sum(entry.tokens for entry in steps), 1)


def _far_ends(islands: StepsByIsland, blamed: Collection[str | None]) -> list[str]:
    """The islands whose links to the `blamed` ones were busy for longest."""
    busy_s: dict[str, float] = defaultdict(float)
    for receiver, steps in islands.items():
        for entry in steps:
            for flow in entry.flows:
                if flow.sender in islands and (flow.sender in blamed) != (receiver in blamed):
                    far_end = flow.sender if receiver in blamed else receiver
                    busy_s[far_end] += flow.seconds
    return sorted(busy_s, key=lambda name: -busy_s[name])[: 2 * len(blamed)]


def _set_aside_spans(notices: Iterable[Notice], last_step: int) -> Iterator[StepSpan]:
    since = None
    for notice in notices:
        if notice.aside and since is None:
            since = notice.step + 1
        elif not notice.aside and since is not None:
            yield since, max(notice.step, since)
            since = None
    if since is not None:
        yield since, max(last_step, since)


def _merge_spans(axis: Axis, spans: Iterable[StepSpan]) -> list[StepSpan]:
    """Merges across gaps that are too narrow to be seen."""
    merged: list[StepSpan] = []
    max_gap = (axis.last - axis.first) // NUM_COLUMNS
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1 + max_gap:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged


def _natural_order(name: str) -> tuple[str, int, str]:
    """island-2 comes before island-10."""
    return name.rstrip("0123456789"), len(name), name
