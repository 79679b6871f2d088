"""From measurements to what is wrong, with the evidence. No I/O and no clock."""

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
    sound = {
        island.name: island.hardware.compute
        for island in islands
        if island.hardware and not island.hardware.compute.error and island.name not in losses
    }
    verdict = judge(list(sound), tests)
    among = [link for link in links if {link.source, link.target} <= sound.keys()]
    # A link inside one machine says nothing about that machine's connection.
    machines = {island.name: island.machine for island in islands}
    outer = judge(list(sound), [test for test in tests if machines[test.pair[0]] != machines[test.pair[1]]])
    rated = [link for link in among if link.bytes_per_s and machines[link.source] != machines[link.target]]
    findings = [
        *(ProbeFinding(loss.kind, name, f"{name} {loss.how}.") for name, loss in losses.items()),
        *_own_faults(islands),
        *_failures(verdict, [test for test in tests if test.seconds is None and {*test.pair} <= sound.keys()]),
        *_slow_compute(sound),
        *_slow_links(outer, rated),
        *_closed_ports([island for island in islands if island.name in sound], among, machines),
    ]
    return ProbeResult(all(finding.kind in HARMLESS for finding in findings), islands, links, tests, findings)


def _own_faults(islands: list[ProbedIsland]) -> Iterator[ProbeFinding]:
    for name, own in ((island.name, island.hardware) for island in islands if island.hardware):
        if own.compute.error:
            yield ProbeFinding("bad_numbers", name, f"On {name}'s {own.compute.device}, {own.compute.error}.")
        if own.disk.error:
            yield ProbeFinding("bad_disk", name, f"{name} cannot write in {own.disk.path}: {own.disk.error}.")


def _failures(verdict: SearchResult, failed: list[PairTest]) -> Iterator[ProbeFinding]:
    for name in verdict.bad:
        own = [
            f"with {other} ({test.error})" for test in failed if name in test.pair for other in {*test.pair} - {name}
        ]
        doubt = " It had no other partner, so the link may be to blame." * (len(own) == 1)
        yield ProbeFinding("bad_machine", name, f"{name} passed no test, and failed {' and '.join(own)}.{doubt}")
    for test in failed:
        if test.pair in verdict.bad_links:
            evidence = "{} and {} each passed with others, but failed together ({}).".format(*test.pair, test.error)
            yield ProbeFinding("bad_link", test.pair[0], evidence, test.pair[1])
    if verdict.undecided:
        first = next(test for test in failed if {*test.pair} & {*verdict.undecided})
        evidence = f"No pair among {', '.join(verdict.undecided)} passed ({first.error}), so none can be cleared."
        yield ProbeFinding("inconclusive", None, evidence)


def _slow_compute(sound: Mapping[str, ComputeSpeed]) -> Iterator[ProbeFinding]:
    rates = {name: own.best_flops for name, own in sound.items()}
    for name, rate in rates.items():
        others = [other for peer, other in rates.items() if peer != name]
        if others and SLOW_FACTOR * rate < (usual := median_low(others)):
            evidence = f"{name} computes {scaled(rate, 'FLOP/s')}, and the others' median is {scaled(usual, 'FLOP/s')}."
            yield ProbeFinding("slow_compute", name, evidence)


def _slow_links(verdict: SearchResult, measured: list[ProbedLink]) -> Iterator[ProbeFinding]:
    def best(links: list[ProbedLink], name: str) -> str:
        sent = max(link.bytes_per_s or 0 for link in links if link.source == name)
        received = max(link.bytes_per_s or 0 for link in links if link.target == name)
        round_trip_s = min(link.round_trip_s or 0 for link in links if link.source == name)
        return (
            f"sends {bit_rate(sent)} and receives {bit_rate(received)}, with a round trip of {duration(round_trip_s)}"
        )

    for name in verdict.slow:
        assert verdict.usual
        usual = f"The median island {best(measured, verdict.usual)}"
        yield ProbeFinding("slow_link", name, f"With its best partners, {name} {best(measured, name)}. {usual}.")
    for a, b in verdict.slow_links:
        between = [link for link in measured if {link.source, link.target} == {a, b}]
        yield ProbeFinding("slow_link", a, f"With {b}, {a} {best(between, a)}. Each is faster with others.", b)


def _closed_ports(
    islands: list[ProbedIsland], links: list[ProbedLink], machines: Mapping[str, str]
) -> Iterator[ProbeFinding]:
    closed = {(link.source, link.target): link.error for link in links if link.reachable is False}
    opened = {link.target for link in links if link.reachable and machines[link.source] != machines[link.target]}

    def detours(name: str, others: list[str]) -> str:
        if apart := [other for other in others if (name, other) in closed and (other, name) in closed]:
            return (
                f" Its tensors for {', '.join(apart)} would go through a third island, at the cost of that one's "
                "bandwidth, and they would go on apart if it died."
            )
        return ""

    for island in islands:
        name = island.name
        if name not in opened and (callers := [source for source, target in closed if target == name]):
            evidence = (
                f"{', '.join(callers)} cannot call {name} at {island.address} ({closed[callers[0], name]}). It can "
                "still train, since it calls out, but no other machine can join through it."
            )
            yield ProbeFinding("unreachable", name, evidence + detours(name, callers))
        if targets := [target for source, target in closed if source == name and target in opened]:
            evidence = f"{name} cannot call {', '.join(targets)} ({closed[name, targets[0]]}), although others can."
            yield ProbeFinding("blocked", name, evidence + detours(name, targets))
