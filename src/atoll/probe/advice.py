"""From measurements to settings. No I/O and no clock."""

import math
from collections.abc import Iterable, Iterator

from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import DISABLING, Hardware, ProbedIsland, ProbeResult, Recommendation
from atoll.net import address as addresses

_CLEARLY = 1.2
"""Rates that differ by less may be noise."""
_WORTH_MOVING = 1.5


def advise(result: ProbeResult, batch: int, failure_timeout_s: float) -> list[Recommendation]:
    usable = [
        (island, island.hardware) for island in result.islands if island.hardware and island.name in result.usable
    ]
    machines: dict[str, list[str]] = {}
    for island, _ in usable:
        machines.setdefault(island.machine, []).append(island.name)
    advice = [*_faults(result), *_stragglers(result, batch)]
    for names in machines.values():
        # Flags are given to a command, so its first island speaks for the others.
        advice += [_dtype(names, result.usable[names[0]]), _processes(names, result.usable[names[0]])]
    if len(machines) > 1:
        advice += _listener(result)
        advice += _advertise(result, [island for island, _ in usable])
    if len(usable) > 1:
        advice += _failure_timeout((island for island, _ in usable), failure_timeout_s)
    return advice


def _flops(rate: float) -> str:
    return scaled(rate, "FLOP/s")


def _faults(result: ProbeResult) -> Iterator[Recommendation]:
    for finding in result.findings:
        names = [name for name in (finding.island, finding.peer) if name]
        if finding.kind == "bad_disk":
            yield Recommendation("leave_out", names, None, "Give it an --out that it can write to, or leave it out.")
        elif finding.kind in DISABLING:
            yield Recommendation("leave_out", names, None, f"Leave it out until it passes a probe ({finding.kind}).")
        elif finding.kind == "bad_link":
            yield Recommendation(
                "leave_out", names, None, "Mend their link or leave one out, since a run would use it."
            )
        elif finding.kind == "inconclusive":
            reason = (
                "Probe again with two machines that are known to be good, or, if tests ran late, a longer --timeout."
            )
            yield Recommendation("probe_again", [], None, reason)
        elif finding.kind == "slow_link" and not finding.peer:
            reason = "The slowest link sets how much --sync auto compresses for all. Leave it out if that matters more."
            yield Recommendation("slow_link", names, None, reason)


def _stragglers(result: ProbeResult, batch: int) -> Iterator[Recommendation]:
    rates = {name: own.compute.best_flops for name, own in result.usable.items()}
    for name in (finding.island for finding in result.findings if finding.kind == "slow_compute"):
        if name and name in rates:
            share = rates[name] / sum(rates.values())
            has = f"It has {share:.1%} of the fleet's compute"
            if share * batch >= 1:
                yield Recommendation("keep", [name], None, f"Keep it. {has}, and rows are shared by speed.")
            else:
                reason = (
                    f"{has}, less than one of {batch} rows. Leave it out, or raise --batch to {math.ceil(1 / share)}."
                )
                yield Recommendation("leave_out", [name], None, reason)


def _dtype(names: list[str], own: Hardware) -> Recommendation:
    full = own.compute.float32_flops
    half = own.compute.bfloat16_flops
    if half is None:
        return Recommendation("dtype", names, "--dtype float32", "The device has no native bfloat16, as auto knows.")
    reason = f"Products run at {_flops(half)} in bfloat16 and {_flops(full)} in float32."
    return Recommendation("dtype", names, f"--dtype {'bfloat16' if half > _CLEARLY * full else 'float32'}", reason)


def _processes(names: list[str], own: Hardware) -> Recommendation:
    compute = own.compute
    count = len(names)
    if compute.accelerators:
        reason = f"An island uses one accelerator, and the machine has {compute.accelerators}."
        return Recommendation("islands", names, f"--islands {compute.accelerators}", reason)
    if count * compute.threads > compute.cores > 0:
        islands = min(count, compute.cores)
        reason = f"{count * compute.threads} threads would take turns on {compute.cores} cores."
        return Recommendation("threads", names, f"--islands {islands} --threads {compute.cores // islands}", reason)
    threads = compute.threads
    reason = f"That takes {count * compute.threads} of the {compute.cores} cores."
    if halved := compute.half_threads_flops:
        reason = (
            f"Products run at {_flops(compute.float32_flops)} with {threads}, and {_flops(halved)} with {threads // 2}."
        )
        if halved > _CLEARLY * compute.float32_flops:
            threads = threads // 2
            reason = f"{reason} Other programs may be using the cores."
    return Recommendation("threads", names, f"--threads {threads}", reason)


def _listener(result: ProbeResult) -> Iterator[Recommendation]:
    """Joiners fetch the model and the data from it, so what counts is the least that it sends."""
    links = result.usable_links
    first = result.islands[0]
    sends = {
        name: min((link.bytes_per_s for link in links if link.source == name and link.bytes_per_s), default=0.0)
        for name in result.usable
        if all(link.reachable for link in links if link.target == name)
    }
    if not sends:
        yield Recommendation(
            "listen", [], None, "No usable island can be called by all the others. Open a port on one."
        )
        return
    best = max(sends, key=sends.__getitem__)
    island = next(island for island in result.islands if island.name == best)
    if first.name in sends and (island.machine == first.machine or sends[best] <= _WORTH_MOVING * sends[first.name]):
        best = first.name
        island = first
    if not (sends[best] and island.address and first.address):
        return
    address = island.address
    reason = f"All can call it, and it sends to each measured partner at {bit_rate(sends[best])} or more."
    if island is not first:
        host = addresses.split(address, "An island's address")[0]
        port = addresses.split(first.address, "--listen")[1]
        # What it advertises may be a router's address.
        address = addresses.join(host if addresses.is_loopback(host) else "::" if ":" in host else "0.0.0.0", port)
        reason += f" The others then join {addresses.join(host, port)}, if its firewall lets that port in."
    yield Recommendation("listen", [best], f"--listen {address}", reason)


def _advertise(result: ProbeResult, islands: list[ProbedIsland]) -> Iterator[Recommendation]:
    closed = {finding.island for finding in result.findings if finding.kind == "unreachable"}
    first = result.islands[0]
    for island in islands:
        if island.name in closed and island.machine != first.machine and island.address and island.seen_from:
            host = addresses.split(island.address, "An island's address")[0]
            if addresses.is_loopback(island.seen_from):
                reason = "It came in through a tunnel on loopback. Over a VPN, the others could call it too."
                yield Recommendation("advertise", [island.name], None, reason)
                continue
            reason = "Open a PORT in its firewall, so that others can call it."
            if host != island.seen_from:
                reason = f"It gave {host} but calls from {island.seen_from}, as behind NAT. Forward a PORT there to it."
            flags = f"--advertise {addresses.join(island.seen_from, 0).removesuffix('0')}PORT"
            yield Recommendation("advertise", [island.name], flags, reason)


def _failure_timeout(islands: Iterable[ProbedIsland], timeout_s: float) -> Iterator[Recommendation]:
    """Twice the longest silence, which is also what a run allows after a near miss."""
    worst = max(islands, key=lambda island: island.longest_silence_s)
    wanted_s = math.ceil(2 * worst.longest_silence_s) if 2 * worst.longest_silence_s > timeout_s else timeout_s
    reason = f"The longest silence, from {worst.name}, lasted {duration(worst.longest_silence_s)}."
    yield Recommendation("failure_timeout", [], f"--failure-timeout {wanted_s:g}", reason)
