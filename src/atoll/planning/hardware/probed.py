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

from atoll.config.sections import ComputeOptions
from atoll.core.bounded_reads import read_text
from atoll.core.errors import AtollError, UserError
from atoll.core.formats import Versioned, check_format
from atoll.diagnose.probe_results import FORMAT, Hardware, Precision, ProbedLink, ProbeResult
from atoll.diagnose.report.units import count
from atoll.planning.hardware.machines import CARDS, CPU_COPIES, GB, GBIT, Cluster, Machine, MachineGroup, NetworkLink

_MAX_CHARS = 64_000_000
# Python's time for a block's forward pass and for one transfer, in units of the probe's empty operation.
_BLOCK_CALLS = 180
_TRANSFER_CALLS = 230
_CPU_CONSTANTS: dict[str, Any] = {"eager_passes": 13.5, "compiled_passes": 13.5, "hidden_share": 0.75}
_UNMEASURED = NetworkLink(10 * GBIT, 1e-4)


def read_probe(path: Path, dtype: str) -> Cluster:
    try:
        text = read_text(path, _MAX_CHARS)
        check_format(path, msgspec.json.decode(text, type=Versioned).format, FORMAT)
        result = msgspec.json.decode(text, type=ProbeResult)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as the output of atoll probe --json: {error}.") from None
    return cluster_of(result, dtype, str(path))


def probe_here(devices: int, options: ComputeOptions) -> Cluster:
    """With all devices busy at once, as in a run."""
    print("Measuring this machine. --hardware names another.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--islands", str(devices), "--device", options.device, "--out", folder]
        if options.threads:
            flags += ["--threads", str(options.threads)]
        # -P keeps the working folder off the import path, so that a user's file cannot hide a module.
        command = [sys.executable, "-P", "-m", "atoll", "probe", *flags, "--no-all-pairs", "--json"]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        failure = UserError if done.returncode == UserError.exit_code else AtollError
        raise failure(f"The probe of this machine failed: {done.stderr.strip()[-400:]}")
    return cluster_of(msgspec.json.decode(done.stdout, type=ProbeResult), options.dtype, "The probe of this machine")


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
    half: Precision = "float16" if compute.float16_flops else "bfloat16"
    in_16_bits = dtype != "float32" and all(half in each.product_flops for each in rates)
    precision: Precision = half if in_16_bits else "float32"
    memory_rate = fmean(each.memory_bytes_per_s for each in rates)
    call_s = fmean(each.call_s for each in rates)
    speeds = [link.bytes_per_s for link in links if link.bytes_per_s]
    round_trip_s = max((link.round_trip_s or 0.0 for link in links), default=0.0)
    disks = [each.disk.write_bytes_per_s for each in devices if each.disk.write_bytes_per_s]
    machine = Machine(
        name=rates[0].model or f"CPU process of {count(compute.threads, 'thread')}",
        devices=len(devices),
        memory_bytes=max(min(each.free_memory_bytes for each in devices), 1),
        matmul_flops=fmean(each.product_flops.get(precision, 1.0) for each in rates),
        attention_flops=fmean(each.attention_flops.get(precision, 1.0) for each in rates),
        memory_bytes_per_s=memory_rate,
        intra_node=NetworkLink(memory_rate / CPU_COPIES, 0.0),
        inter_node=NetworkLink(min(speeds), round_trip_s / 2) if speeds else _UNMEASURED,
        itemsize=2 if in_16_bits else 4,
        block_overhead_s=_BLOCK_CALLS * call_s,
        disk_bytes_per_s=sum(disks) or 0.5 * GB,
        link_efficiency=1.0 if speeds else 0.95,
    )
    if compute.device.startswith("cpu"):
        machine = replace(
            machine,
            is_cpu=True,
            threads=compute.threads,
            transfer_overhead_s=_TRANSFER_CALLS * call_s,
            **_CPU_CONSTANTS,
        )
        return replace(machine, restart_s=20.0, host_bytes=len(devices) * machine.memory_bytes)
    # The probe's own traffic goes through sockets, and says nothing of the links between accelerators.
    model = rates[0].model.lower().replace(" ", "")
    card = next((card for name, card in CARDS.items() if name in model), CARDS["rtx4090"])
    return replace(machine, intra_node=card.machine("", dtype).intra_node)


def _merged(groups: list[MachineGroup]) -> tuple[MachineGroup, ...]:
    """Machines within a tenth of each other count as the slowest of them, so that they can share a stage."""
    merged: list[MachineGroup] = []
    for group in sorted(groups, key=lambda each: (each.machine.name, each.devices, each.machine.matmul_flops)):
        machine = group.machine
        last = merged[-1].machine if merged else None
        alike = last and (last.name, last.devices, last.itemsize) == (machine.name, machine.devices, machine.itemsize)
        if not (last and alike and machine.matmul_flops < 1.1 * last.matmul_flops):
            merged.append(group)
            continue
        inter_node = min(last.inter_node, machine.inter_node, key=lambda link: link.bytes_per_s)
        weakest = replace(last, inter_node=inter_node, memory_bytes=min(last.memory_bytes, machine.memory_bytes))
        merged[-1] = MachineGroup(weakest, merged[-1].devices + group.devices)
    return tuple(merged)
