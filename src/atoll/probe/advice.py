"""Turns a probe's measurements into recommended settings. It does no I/O and reads no clock."""

import math
from collections.abc import Iterator

from atoll.core.units import bit_rate, duration, scaled
from atoll.diagnose.probe_results import DISABLING, ComputeSpeed, ProbedIsland, ProbeResult, Recommendation
from atoll.net import address as addresses

_CLEAR_SPEEDUP = 1.2
"""Rates that differ by less may be noise."""
_SPEEDUP_TO_MOVE_LISTENER = 1.5


def advise(result: ProbeResult, batch_size: int, failure_timeout_s: float) -> list[Recommendation]:
    hardware = result.usable
    islands = [island for island in result.islands if island.name in hardware]
    names_by_machine: dict[str, list[str]] = {}
    for island in islands:
        names_by_machine.setdefault(island.machine, []).append(island.name)
    advice = [*_faults(result), *_stragglers(result, batch_size)]
    for names in names_by_machine.values():
        # Flags are given to a command, so its first island speaks for the others.
        compute = hardware[names[0]].compute
        advice += [_dtype(names, compute), _islands_and_threads(names, compute)]
    if len(names_by_machine) > 1:
        advice += _listener(result)
        advice += _advertise(result, islands)
    if len(islands) > 1:
        advice.append(_failure_timeout(islands, failure_timeout_s))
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
            yield Recommendation("leave_out", names, None, "Fix their link or leave one out, since a run would use it.")
        elif finding.kind == "inconclusive":
            reason = (
                "Probe again with two machines that are known to be good, or, if tests ran late, a longer --timeout."
            )
            yield Recommendation("probe_again", [], None, reason)
        elif finding.kind == "slow_link" and not finding.peer:
            reason = "The slowest link sets how much --sync auto compresses for all. Leave it out if that matters more."
            yield Recommendation("slow_link", names, None, reason)


def _stragglers(result: ProbeResult, batch_size: int) -> Iterator[Recommendation]:
    flops = {name: hardware.compute.best_flops for name, hardware in result.usable.items()}
    for finding in result.findings:
        name = finding.island
        if finding.kind != "slow_compute" or name is None or name not in flops:
            continue
        share = flops[name] / sum(flops.values())
        has_share = f"It has {share:.1%} of the fleet's compute"
        if share * batch_size >= 1:
            yield Recommendation("keep", [name], None, f"Keep it. {has_share}, and samples are shared by speed.")
        else:
            reason = (
                f"{has_share}, less than one of {batch_size} samples. "
                f"Leave it out, or raise --batch to {math.ceil(1 / share)}."
            )
            yield Recommendation("leave_out", [name], None, reason)


def _dtype(names: list[str], compute: ComputeSpeed) -> Recommendation:
    float32_flops = compute.float32_flops
    half_flops = compute.half_precision_flops
    if half_flops is None:
        return Recommendation("dtype", names, "--dtype float32", "The device has no native bfloat16, as auto knows.")
    half = "bfloat16" if compute.bfloat16_flops else "float16"
    dtype = half if half_flops > _CLEAR_SPEEDUP * float32_flops else "float32"
    reason = f"Matmuls run at {_flops(half_flops)} in {half} and {_flops(float32_flops)} in float32."
    return Recommendation("dtype", names, f"--dtype {dtype}", reason)


def _islands_and_threads(names: list[str], compute: ComputeSpeed) -> Recommendation:
    if compute.accelerators:
        reason = f"An island uses one accelerator, and the machine has {compute.accelerators}."
        return Recommendation("islands", names, f"--islands {compute.accelerators}", reason)
    threads = compute.threads
    total_threads = len(names) * threads
    if total_threads > compute.cores > 0:
        islands = min(len(names), compute.cores)
        reason = f"{total_threads} threads would take turns on {compute.cores} cores."
        return Recommendation("threads", names, f"--islands {islands} --threads {compute.cores // islands}", reason)
    reason = f"That takes {total_threads} of the {compute.cores} cores."
    if compute.half_threads_flops:
        reason = (
            f"Matmuls run at {_flops(compute.float32_flops)} with {threads}, "
            f"and {_flops(compute.half_threads_flops)} with {threads // 2}."
        )
        if compute.half_threads_flops > _CLEAR_SPEEDUP * compute.float32_flops:
            threads //= 2
            reason += " Other programs may be using the cores."
    return Recommendation("threads", names, f"--threads {threads}", reason)


def _slowest_upload_rates(result: ProbeResult) -> dict[str, float]:
    """For each island that all others can reach, the lowest rate at which it has sent."""
    links = result.usable_links
    return {
        name: min((link.bytes_per_s for link in links if link.source == name and link.bytes_per_s), default=0.0)
        for name in result.usable
        if all(link.reachable and not link.relayed for link in links if link.target == name)
    }


def _listener(result: ProbeResult) -> Iterator[Recommendation]:
    """Which island should listen. Joiners fetch the model and the data from it, so its upload rate counts."""
    rates = _slowest_upload_rates(result)
    if not rates and any(link.relayed for link in result.usable_links):
        reason = "No usable island can be called directly by all the others. Give the run the same --relay."
        yield Recommendation("relay", [], None, reason)
        return
    if not rates:
        reason = "No usable island can be called by all the others. Open a port on one."
        yield Recommendation("listen", [], None, reason)
        return
    first = result.islands[0]
    fastest_name = max(rates, key=rates.__getitem__)
    best = next(island for island in result.islands if island.name == fastest_name)
    if first.name in rates:
        is_clearly_faster = rates[best.name] > _SPEEDUP_TO_MOVE_LISTENER * rates[first.name]
        if best.machine == first.machine or not is_clearly_faster:
            best = first
    if not (rates[best.name] and best.address and first.address):
        return
    address = best.address
    reason = f"All can call it, and it sends to each measured partner at {bit_rate(rates[best.name])} or more."
    if best is not first:
        host, _ = addresses.split(address, "An island's address")
        _, port = addresses.split(first.address, "--listen")
        address = addresses.join(_host_to_bind(host), port)
        reason += f" The others then join {addresses.join(host, port)}, if its firewall lets that port in."
    yield Recommendation("listen", [best.name], f"--listen {address}", reason)


def _host_to_bind(advertised_host: str) -> str:
    """Every interface, since what an island advertises may be a router's address."""
    if addresses.is_loopback(advertised_host):
        return advertised_host
    return "::" if ":" in advertised_host else "0.0.0.0"


def _advertise(result: ProbeResult, islands: list[ProbedIsland]) -> Iterator[Recommendation]:
    unreachable = {finding.island for finding in result.findings if finding.kind == "unreachable"}
    first = result.islands[0]
    for island in islands:
        if island.name in unreachable and island.machine != first.machine and island.address and island.seen_from:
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


def _failure_timeout(islands: list[ProbedIsland], timeout_s: float) -> Recommendation:
    """Twice the longest silence, which is also what a run allows after a near miss."""
    worst = max(islands, key=lambda island: island.longest_silence_s)
    needed_s = 2 * worst.longest_silence_s
    if needed_s > timeout_s:
        timeout_s = math.ceil(needed_s)
    reason = f"The longest silence, from {worst.name}, lasted {duration(worst.longest_silence_s)}."
    return Recommendation("failure_timeout", [], f"--failure-timeout {timeout_s:g}", reason)
