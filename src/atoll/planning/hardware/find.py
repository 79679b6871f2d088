"""Finds the devices to plan for: a preset, a file, or this machine."""

import os
from dataclasses import replace
from pathlib import Path

from atoll.config.layout import MAX_PROCESSES
from atoll.config.plan import PlanConfig
from atoll.config.platforms import can_connect_processes
from atoll.config.sections import ComputeOptions
from atoll.core.errors import UserError
from atoll.planning.hardware.file import read_hardware
from atoll.planning.hardware.machines import CARDS, Cluster, MachineGroup, card_name
from atoll.planning.hardware.probed import probe_here, read_probe

_MAX_CPU_PROCESSES = 8


def find_cluster(config: PlanConfig, devices: int | None) -> Cluster:
    """With so many `devices`, or those that the hardware has."""
    cluster = _resized(_read_cluster(config, devices), devices)
    if cluster.devices > MAX_PROCESSES:
        raise UserError(f"{config.hardware} has {cluster.devices:,} devices, and the limit is {MAX_PROCESSES:,}.")
    groups = []
    for group in cluster.groups:
        machine = group.machine if config.price is None else replace(group.machine, price=config.price)
        if config.memory_bytes and machine.is_cpu:
            machine = replace(machine, memory_bytes=min(machine.memory_bytes, config.memory_bytes))
        groups.append(MachineGroup(machine, group.devices))
    return replace(cluster, groups=tuple(groups))


def local_devices(options: ComputeOptions, cpu_processes: int = _MAX_CPU_PROCESSES) -> int:
    """The accelerators, or else the processes that the cores can run."""
    from atoll.core.device import num_accelerators, num_cores

    if not can_connect_processes():
        return 1
    if num_gpus := num_accelerators(options.device):
        return num_gpus
    return max(num_cores() // options.threads, 1) if options.threads else min(num_cores(), cpu_processes)


def _read_cluster(config: PlanConfig, devices: int | None) -> Cluster:
    if not config.hardware:
        num_local = local_devices(config)
        cluster = probe_here(min(devices or num_local, num_local), config)
        machine = cluster.groups[0].machine
        # Under torchrun, the other machines are taken to be like this one.
        processes = int(os.environ.get("LOCAL_WORLD_SIZE") or devices or 0)
        if machine.is_cpu and processes > machine.devices:
            return Cluster((MachineGroup(machine.shared_by(processes), processes),))
        return cluster
    if name := card_name(config.hardware):
        machine = CARDS[name].machine(name, config.dtype)
        return Cluster((MachineGroup(machine, machine.devices),))
    path = Path(config.hardware).expanduser()
    if not path.is_file():
        raise UserError(f"--hardware {config.hardware} is not a file, nor one of the presets: {', '.join(CARDS)}.")
    if path.suffix.lower() == ".json":
        return read_probe(path, config.dtype)
    return read_hardware(path, config.dtype)


def _resized(cluster: Cluster, devices: int | None) -> Cluster:
    """One kind of machine is taken as often as needed. Several are taken in their order."""
    if not devices:
        return cluster
    if len(cluster.groups) == 1:
        return replace(cluster, groups=(MachineGroup(cluster.groups[0].machine, devices),))
    if devices > cluster.devices:
        raise UserError(f"{devices:,} devices are needed, and --hardware has {cluster}.")
    groups = []
    for group in cluster.groups:
        if devices > 0:
            groups.append(MachineGroup(group.machine, min(group.devices, devices)))
        devices -= group.devices
    return replace(cluster, groups=tuple(groups))
