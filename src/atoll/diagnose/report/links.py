"""The report's link matrix, in which a row is a sender and a column is a receiver."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from atoll.core.units import bit_rate
from atoll.diagnose.doctor import OtherEntry
from atoll.diagnose.entries import BandwidthSample, Finding, Flow
from atoll.diagnose.links import FAST_BYTES_PER_S, MIN_ROUND_TRIP_S, SLOW_FACTOR, is_timed
from atoll.diagnose.matrix import Pair
from atoll.diagnose.report import units
from atoll.diagnose.report.islands import StepsByIsland

_MAX_PATHS = 3


class PathTraffic(NamedTuple):
    name: str
    num_bytes: int
    rate: float | None
    is_local: bool


class LinkCell(NamedTuple):
    paths: list[PathTraffic]
    """The busiest paths. They carry data at the same time, so no one rate stands for them all."""
    num_more_paths: int
    tested_rate: float | None
    """The rate in bandwidth tests, if the traffic gives none."""
    round_trip_s: float | None
    blame: str | None


class LinkMatrix(NamedTuple):
    islands: list[str]
    cells: dict[Pair, LinkCell]
    has_local_links: bool


@dataclass
class _LinkHistory:
    """The measurements of one link, each with its step."""

    flows: list[tuple[int, Flow]] = field(default_factory=list)
    tests: list[tuple[int, Flow]] = field(default_factory=list)
    round_trips_s: list[tuple[int, float]] = field(default_factory=list)

    @property
    def is_local(self) -> bool:
        return bool(self.flows) and not any(flow.seconds for _, flow in self.flows)

    def rate_during(self, steps: range) -> float | None:
        flows = [flow for step, flow in self.flows if step in steps]
        tests = [flow for step, flow in self.tests if step in steps]
        return _rate(flows) or _rate(tests)

    def round_trip_during(self, steps: range) -> float:
        return median([seconds for step, seconds in self.round_trips_s if step in steps] or [0.0])


def link_matrix(shown: StepsByIsland, others: Sequence[OtherEntry], findings: Sequence[Finding]) -> LinkMatrix:
    links = _histories(shown, others)
    blames: dict[Pair, str] = {}
    for number, finding in enumerate(findings, 1):
        if finding.kind == "slow_link":
            for pair, figures in _slowest_links(links, finding).items():
                blames.setdefault(pair, f"Finding {number}: {figures}")
    return LinkMatrix(
        islands=[name for name in shown if any(name in pair for pair in links)],
        cells={pair: _cell(link, blames.get(pair)) for pair, link in links.items()},
        has_local_links=any(link.is_local for link in links.values()),
    )


def _histories(shown: StepsByIsland, others: Sequence[OtherEntry]) -> dict[Pair, _LinkHistory]:
    links: dict[Pair, _LinkHistory] = defaultdict(_LinkHistory)
    for receiver, steps in shown.items():
        for entry in steps:
            for flow in entry.flows:
                if flow.sender in shown:
                    links[flow.sender, receiver].flows.append((entry.step, flow))
            for peer, seconds in entry.round_trips_s.items():
                if peer in shown:
                    links[peer, receiver].round_trips_s.append((entry.step, seconds))
    for test in others:
        if isinstance(test, BandwidthSample) and test.sender in shown and test.receiver in shown:
            flow = Flow(test.sender, test.num_bytes, test.seconds)
            links[test.sender, test.receiver].tests.append((test.step, flow))
    return dict(links)


def _rate(flows: Collection[Flow]) -> float | None:
    timed = [flow for flow in flows if is_timed(flow)]
    return sum(flow.num_bytes for flow in timed) / sum(flow.seconds for flow in timed) if timed else None


def _slowest_links(links: Mapping[Pair, _LinkHistory], finding: Finding) -> dict[Pair, str]:
    """The slowest of the links that a finding names, with their figures in its steps, which a mean may hide."""
    ends = {finding.island, finding.peer} - {None}
    steps = range(finding.first_step, finding.last_step + 1)
    all_rates = {pair: link.rate_during(steps) for pair, link in links.items()}
    rates = {pair: rate for pair, rate in all_rates.items() if ends <= set(pair)}
    lowest = min(filter(None, rates.values()), default=math.inf)
    best = min(max(filter(None, all_rates.values()), default=0.0), FAST_BYTES_PER_S)
    limit = max(SLOW_FACTOR * lowest, math.sqrt(lowest * best))
    slowest = {}
    for pair, rate in rates.items():
        round_trip_s = links[pair].round_trip_during(steps)
        is_slow = rate is not None and rate < limit
        is_far = round_trip_s > MIN_ROUND_TRIP_S
        if is_slow or (is_far and lowest == math.inf):
            figures = [bit_rate(rate)] if rate else []
            if is_far:
                figures.append(f"round trip {units.duration(round_trip_s)}")
            slowest[pair] = ", ".join(figures)
    return slowest


def _cell(link: _LinkHistory, blame: str | None) -> LinkCell:
    by_path: dict[str, list[Flow]] = defaultdict(list)
    for _, flow in link.flows:
        by_path[flow.path].append(flow)
    paths = []
    for name, flows in by_path.items():
        is_local = not any(flow.seconds for flow in flows)
        paths.append(PathTraffic(name, sum(flow.num_bytes for flow in flows), _rate(flows), is_local))
    busiest = sorted(paths, key=lambda path: -path.num_bytes)[:_MAX_PATHS]
    tested_rate = None if any(path.rate for path in busiest) else _rate([flow for _, flow in link.tests])
    round_trip_s = median(seconds for _, seconds in link.round_trips_s) if link.round_trips_s else None
    return LinkCell(busiest, len(paths) - len(busiest), tested_rate, round_trip_s, blame)
