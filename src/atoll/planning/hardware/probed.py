"""Machines as `atoll probe` has measured them."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from atoll.core.bounded_reads import read_text
from atoll.core.errors import AtollError, UserError
from atoll.core.formats import Versioned, check_format
from atoll.diagnose.probe_results import FORMAT, Hardware, ProbedLink, ProbeResult
from atoll.planning.hardware.machines import CARDS, CPU_COPIES, GB, GBIT, Cluster, Machine, MachineGroup, NetworkLink

_MAX_CHARS = 64_000_000
_BLOCK_CALLS, _TRANSFER_CALLS = 180, 230
"""The Python of a block's forward and of one transfer, in the probe's empty operations."""
_CPU: dict[str, Any] = {"eager_passes": 13.5, "compiled_passes": 13.5, "hidden_share": 0.75}
_UNMEASURED = NetworkLink(10 * GBIT, 1e-4)


def read_probe(path: Path, dtype: str) -> Cluster:
    try:
        text = read_text(path, _MAX_CHARS)
        check_format(path, msgspec.json.decode(text, type=Versioned).format, FORMAT)
        result = msgspec.json.decode(text, type=ProbeResult)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as the output of atoll probe --json: {error}.") from None
    return cluster_of(result, dtype, str(path))


def probe_here(devices: int, threads: int | None, dtype: str) -> Cluster:
    """With all devices busy at once, as in a run."""
    print("Measuring this machine. --hardware names another.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--islands", str(devices), "--out", folder, *["--threads", str(threads)] * bool(threads)]
        done = subprocess.run(
            [sys.executable, "-m", "atoll", "probe", *flags, "--no-all-pairs", "--json"], capture_output=True, text=True
        )
    if done.returncode:
        raise AtollError(f"The probe of this machine failed: {done.stderr.strip()[-400:]}")
    return cluster_of(msgspec.json.decode(done.stdout, type=ProbeResult), dtype, "The probe of this machine")


def cluster_of(result: ProbeResult, dtype: str, source: str) -> Cluster:
    usable = result.usable
    names = defaultdict[object, list[str]](list)
    for island in result.islands:
        if island.name in usable:
            names[island.machine].append(island.name)
    if not names:
        raise UserError(f"{source} has no machine that passed. See what atoll probe says.")
    if not all(each.compute.rates and "float32" in each.compute.rates.product_flops for each in usable.values()):
        raise UserError(f"{source} lacks the rates that a plan needs. Run atoll probe --json again.")
    groups = []
    for own in names.values():
        links = [link for link in result.usable_links if (link.source in own) != (link.target in own)]
        groups.append(MachineGroup(_machine([usable[name] for name in own], links, dtype), len(own)))
    return Cluster(_merged(groups))


def _machine(devices: list[Hardware], links: list[ProbedLink], dtype: str) -> Machine:
    compute = devices[0].compute
    rates = [each.compute.rates for each in devices if each.compute.rates]
    is_short = dtype != "float32" and all("bfloat16" in each.product_flops for each in rates)
    products, attention = (
        fmean(getattr(each, name).get("bfloat16" if is_short else "float32", 1.0) for each in rates)
        for name in ("product_flops", "attention_flops")
    )
    memory_rate = fmean(each.memory_bytes_per_s for each in rates)
    call_s = fmean(each.call_s for each in rates)
    speeds = [link.bytes_per_s for link in links if link.bytes_per_s]
    trip_s = max((link.round_trip_s or 0.0 for link in links), default=0.0)
    disks = [each.disk.write_bytes_per_s for each in devices if each.disk.write_bytes_per_s]
    machine = Machine(
        rates[0].model or f"CPU process of {compute.threads} thread{'s' * (compute.threads != 1)}",
        len(devices),
        max(min(each.free_memory_bytes for each in devices), 1),
        products,
        attention,
        memory_rate,
        NetworkLink(memory_rate / CPU_COPIES, 0.0),
        NetworkLink(min(speeds), trip_s / 2) if speeds else _UNMEASURED,
        itemsize=2 if is_short else 4,
        block_s=_BLOCK_CALLS * call_s,
        disk_bytes_per_s=sum(disks) or 0.5 * GB,
        link_share=1.0 if speeds else 0.95,
    )
    if compute.device.startswith("cpu"):
        machine = replace(machine, is_cpu=True, threads=compute.threads, transfer_s=_TRANSFER_CALLS * call_s, **_CPU)
        return replace(machine, restart_s=20.0, host_bytes=len(devices) * machine.memory_bytes)
    # The probe's own traffic goes through sockets, and says nothing of the links between accelerators.
    model = rates[0].model.lower().replace(" ", "")
    card = next((card for name, card in CARDS.items() if name in model), CARDS["rtx4090"])
    return replace(machine, inside=card.machine("", dtype).inside)


def _merged(groups: list[MachineGroup]) -> tuple[MachineGroup, ...]:
    """Machines within a tenth of each other count as the slowest of them, so that they can share a stage."""
    merged: list[MachineGroup] = []
    for group in sorted(groups, key=lambda each: (each.machine.name, each.devices, each.machine.product_flops)):
        ours = group.machine
        last = merged[-1].machine if merged else None
        alike = last and (last.name, last.devices, last.itemsize) == (ours.name, ours.devices, ours.itemsize)
        if not (last and alike and ours.product_flops < 1.1 * last.product_flops):
            merged.append(group)
            continue
        outside = min(last.outside, ours.outside, key=lambda line: line.bytes_per_s)
        weakest = replace(last, outside=outside, memory_bytes=min(last.memory_bytes, ours.memory_bytes))
        merged[-1] = MachineGroup(weakest, merged[-1].devices + group.devices)
    return tuple(merged)
