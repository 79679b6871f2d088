"""Turns a probe's measurements into findings, each with its evidence. It does no I/O and reads no clock."""

from collections.abc import Iterator, Mapping
from statistics import median_low

from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import (
    HARMLESS,
    ComputeSpeed,
    PairTest,
    ProbedIsland,
    ProbedLink,
    ProbeFinding,
    ProbeResult,
)
from atoll.probe.connection import ConnectionLoss
from atoll.probe.search import SLOW_FACTOR, SearchResult, judge


def diagnose(
    islands: list[ProbedIsland], links: list[ProbedLink], tests: list[PairTest], losses: Mapping[str, ConnectionLoss]
) -> ProbeResult:
    healthy = {
        island.name: island.hardware.compute
        for island in islands
        if island.hardware and not island.hardware.compute.error and island.name not in losses
    }
    healthy_links = [link for link in links if link.source in healthy and link.target in healthy]
    failed_tests = [test for test in tests if test.seconds is None and set(test.pair) <= healthy.keys()]
    # A link inside one machine says nothing about that machine's connection.
    machines = {island.name: island.machine for island in islands}
    remote_tests = [test for test in tests if machines[test.pair[0]] != machines[test.pair[1]]]
    remote_links = [link for link in healthy_links if machines[link.source] != machines[link.target]]
    findings = [
        *(ProbeFinding(loss.kind, name, f"{name} {loss.description}.") for name, loss in losses.items()),
        *_hardware_faults(islands),
        *_failed_tests(judge(list(healthy), tests), failed_tests),
        *_slow_compute(healthy),
        *_slow_links(judge(list(healthy), remote_tests), [link for link in remote_links if link.bytes_per_s]),
        *_closed_ports([island for island in islands if island.name in healthy], healthy_links, machines),
    ]
    ok = all(finding.kind in HARMLESS for finding in findings)
    return ProbeResult(ok, islands, links, tests, findings)


def _hardware_faults(islands: list[ProbedIsland]) -> Iterator[ProbeFinding]:
    for island in islands:
        if not island.hardware:
            continue
        name = island.name
        compute = island.hardware.compute
        disk = island.hardware.disk
        if compute.error:
            yield ProbeFinding("bad_numbers", name, f"On {name}'s {compute.device}, {compute.error}.")
        if disk.error:
            yield ProbeFinding("bad_disk", name, f"{name} cannot write in {disk.path}: {disk.error}.")


def _failed_tests(outcome: SearchResult, failed: list[PairTest]) -> Iterator[ProbeFinding]:
    for name in outcome.bad:
        failures = [f"with {_partner(test, name)} ({test.error})" for test in failed if name in test.pair]
        evidence = f"{name} passed no test, and failed {' and '.join(failures)}."
        if len(failures) == 1:
            evidence += " It had no other partner, so the link may be to blame."
        yield ProbeFinding("bad_machine", name, evidence)
    for test in failed:
        if test.pair in outcome.bad_links:
            a, b = test.pair
            evidence = f"{a} and {b} each passed with others, but failed together ({test.error})."
            yield ProbeFinding("bad_link", a, evidence, peer=b)
    if outcome.undecided:
        first = next(test for test in failed if not set(test.pair).isdisjoint(outcome.undecided))
        evidence = f"No pair among {', '.join(outcome.undecided)} passed ({first.error}), so none can be cleared."
        yield ProbeFinding("inconclusive", None, evidence)


def _partner(test: PairTest, name: str) -> str:
    a, b = test.pair
    return b if name == a else a


def _slow_compute(speeds: Mapping[str, ComputeSpeed]) -> Iterator[ProbeFinding]:
    for name, speed in speeds.items():
        others = [other.best_flops for peer, other in speeds.items() if peer != name]
        if not others:
            continue
        median = median_low(others)
        if SLOW_FACTOR * speed.best_flops < median:
            own = scaled(speed.best_flops, "FLOP/s")
            evidence = f"{name} computes {own}, and the others' median is {scaled(median, 'FLOP/s')}."
            yield ProbeFinding("slow_compute", name, evidence)


def _slow_links(outcome: SearchResult, links: list[ProbedLink]) -> Iterator[ProbeFinding]:
    for name in outcome.slow:
        assert outcome.usual
        own = _describe_best_rates(links, name)
        median = _describe_best_rates(links, outcome.usual)
        yield ProbeFinding("slow_link", name, f"With its best partners, {name} {own}. The median island {median}.")
    for a, b in outcome.slow_links:
        between = [link for link in links if {link.source, link.target} == {a, b}]
        evidence = f"With {b}, {a} {_describe_best_rates(between, a)}. Each is faster with others."
        yield ProbeFinding("slow_link", a, evidence, peer=b)


def _describe_best_rates(links: list[ProbedLink], name: str) -> str:
    sent = max(link.bytes_per_s or 0 for link in links if link.source == name)
    received = max(link.bytes_per_s or 0 for link in links if link.target == name)
    round_trip_s = min(link.round_trip_s or 0 for link in links if link.source == name)
    return f"sends {bit_rate(sent)} and receives {bit_rate(received)}, with a round trip of {duration(round_trip_s)}"


def _closed_ports(
    islands: list[ProbedIsland], links: list[ProbedLink], machines: Mapping[str, str]
) -> Iterator[ProbeFinding]:
    dial_errors = {(link.source, link.target): link.error for link in links if link.reachable is False}
    reachable = {link.target for link in links if link.reachable and machines[link.source] != machines[link.target]}

    def describe_relaying(name: str, others: list[str]) -> str:
        cut_off = [other for other in others if (name, other) in dial_errors and (other, name) in dial_errors]
        if not cut_off:
            return ""
        return (
            f" Its tensors for {', '.join(cut_off)} would go through a third island, at the cost of that one's "
            "bandwidth, and they would go on apart if it died."
        )

    for island in islands:
        name = island.name
        callers = [source for source, target in dial_errors if target == name]
        if callers and name not in reachable:
            evidence = (
                f"{', '.join(callers)} cannot call {name} at {island.address} ({dial_errors[callers[0], name]}). "
                "It can still train, since it calls out, but no other machine can join through it."
            )
            yield ProbeFinding("unreachable", name, evidence + describe_relaying(name, callers))
        targets = [target for source, target in dial_errors if source == name and target in reachable]
        if targets:
            error = dial_errors[name, targets[0]]
            evidence = f"{name} cannot call {', '.join(targets)} ({error}), although others can."
            yield ProbeFinding("blocked", name, evidence + describe_relaying(name, targets))
