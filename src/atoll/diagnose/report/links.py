"""The section with the link matrix: a row is a sender, and a column a receiver."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from atoll.core.units import bit_rate
from atoll.diagnose.doctor import Other
from atoll.diagnose.entries import BandwidthSample, Finding, Flow
from atoll.diagnose.links import SLOW
from atoll.diagnose.matrix import Pair
from atoll.diagnose.report import units
from atoll.diagnose.report.markup import Markup, note, section, tag
from atoll.diagnose.report.totals import IslandTotals

_MIN_BYTES = 4096
"""The time of less than this tells nothing of a rate."""
_FAST_BYTES_PER_S = 300e6
_FAR_S = 0.02
_MAX_PATHS = 3
_MEANING = "Rows send and columns receive. A rate is the mean while data flowed, and a round trip the median."


@dataclass
class _Cell:
    flows: list[tuple[int, Flow]] = field(default_factory=list)
    soundings: list[tuple[int, Flow]] = field(default_factory=list)
    round_trips_s: list[tuple[int, float]] = field(default_factory=list)
    """Each with its step."""
    blame: str | None = None

    def rate_during(self, steps: range) -> float | None:
        traffic, sounded = ([flow for step, flow in some if step in steps] for some in (self.flows, self.soundings))
        return _rate(traffic) or _rate(sounded)

    def round_trip_during(self, steps: range) -> float:
        return median([seconds for step, seconds in self.round_trips_s if step in steps] or [0.0])


def links(
    shown: Mapping[str, IslandTotals], others: Sequence[Other], findings: Sequence[Finding], omitted: str | None
) -> Markup:
    if not (cells := _cells(shown, others)):
        why = (
            "One island has no links."
            if len(shown) == 1
            else f"No traffic is recorded{' between the islands shown' * bool(omitted)}."
        )
        return section("links", "Links", note(why, omitted), wide=True)
    for number, finding in reversed(list(enumerate(findings, 1))):
        if finding.kind == "slow_link":
            _blame(cells, number, finding)
    names = [name for name in shown if any(name in pair for pair in cells)]
    rows = [tag("tr", tag("td", "from \\ to"), *(tag("th", name, scope="col", title=name) for name in names))]
    for sender in names:
        row = (_draw(cells.get((sender, receiver)), sender == receiver) for receiver in names)
        rows.append(tag("tr", tag("th", sender, scope="row", title=sender), *row))
    is_local = any(cell.flows and not any(flow.seconds for _, flow in cell.flows) for cell in cells.values())
    meaning = note(_MEANING, "Local links, between the islands of one command, are not timed." * is_local, omitted)
    table = tag("div", tag("table", *rows, class_="matrix"), class_="scroll", tabindex=0)
    return section("links", "Links", table, meaning, wide=True)


def _cells(shown: Mapping[str, IslandTotals], others: Sequence[Other]) -> dict[Pair, _Cell]:
    cells: dict[Pair, _Cell] = defaultdict(_Cell)
    for name, island in shown.items():
        for step in island.steps:
            for flow in step.flows:
                if flow.sender in shown:
                    cells[flow.sender, name].flows.append((step.step, flow))
            for peer, seconds in step.round_trips_s.items():
                if peer in shown:
                    cells[peer, name].round_trips_s.append((step.step, seconds))
    for other in others:
        if isinstance(other, BandwidthSample) and other.sender in shown and other.receiver in shown:
            flow = Flow(other.sender, other.num_bytes, other.seconds)
            cells[other.sender, other.receiver].soundings.append((other.step, flow))
    return dict(cells)


def _rate(flows: Collection[Flow]) -> float | None:
    timed = [flow for flow in flows if flow.seconds and flow.num_bytes >= _MIN_BYTES]
    return sum(flow.num_bytes for flow in timed) / sum(flow.seconds for flow in timed) if timed else None


def _blame(cells: Mapping[Pair, _Cell], number: int, finding: Finding) -> None:
    """Mark the slowest of the links that a finding names, since a mean over the run may hide a short spell."""
    ends = {finding.island, finding.peer} - {None}
    steps = range(finding.first_step, finding.last_step + 1)
    named = [
        (cell, cell.rate_during(steps), cell.round_trip_during(steps))
        for pair, cell in cells.items()
        if ends <= set(pair)
    ]
    lowest = min((rate for _, rate, _ in named if rate), default=math.inf)
    best = min(max((cell.rate_during(steps) or 0.0 for cell in cells.values()), default=0.0), _FAST_BYTES_PER_S)
    limit = max(SLOW * lowest, math.sqrt(lowest * best))
    for cell, rate, round_trip_s in named:
        is_slow = rate is not None and rate < limit
        is_far = round_trip_s > _FAR_S
        if is_slow or (is_far and lowest == math.inf):
            figures = [bit_rate(rate) if rate else "", f"round trip {units.duration(round_trip_s)}" * is_far]
            cell.blame = f"Finding {number}: {', '.join(filter(None, figures))}"


def _draw(cell: _Cell | None, is_own: bool) -> Markup:
    if not cell or is_own:
        return tag("td", None if is_own else "no traffic", class_="own" if is_own else None)
    paths: dict[str, list[Flow]] = defaultdict(list)
    for _, flow in cell.flows:
        paths[flow.path].append(flow)
    carried = {path: sum(flow.num_bytes for flow in flows) for path, flows in paths.items()}
    # Paths carry at once, so no one rate stands for them all.
    rates = {path: _rate(paths[path]) for path in sorted(paths, key=lambda path: -carried[path])[:_MAX_PATHS]}
    lines = []
    if not any(rates.values()) and (sounded := _rate([flow for _, flow in cell.soundings])):
        lines.append(tag("div", tag("b", bit_rate(sounded)), " sounded"))
    for path, rate in rates.items():
        untimed = "" if any(flow.seconds for flow in paths[path]) else "local, "
        label = f"{units.clipped(path, 80) or 'direct'}: " * bool(path or len(paths) > 1)
        speed = (tag("b", bit_rate(rate)), ", ") if rate else (untimed,)
        lines.append(tag("div", label, *speed, units.size(carried[path])))
    if len(paths) > _MAX_PATHS:
        lines.append(tag("div", f"and {units.count(len(paths) - _MAX_PATHS, 'more path')}"))
    if cell.round_trips_s:
        lines.append(tag("div", f"round trip {units.duration(median(seconds for _, seconds in cell.round_trips_s))}"))
    blame = tag("div", cell.blame, class_="blame") if cell.blame else None
    return tag("td", *lines, blame, class_="slow" if blame else None)
