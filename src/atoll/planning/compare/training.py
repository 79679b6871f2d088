"""Compares a pool, replicas and one machine by the estimated time of a training step."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.core.errors import UserError
from atoll.planning import commands
from atoll.planning.compare.result import (
    NEEDS_TWO_MACHINES,
    TOO_LITTLE_MEMORY,
    Comparison,
    Option,
    describe_ring,
    impossible,
    ranked,
)
from atoll.planning.cost.offload import offloaded_training_s, one_device, training_floor, with_ample_memory
from atoll.planning.cost.pool import PoolHardware
from atoll.planning.cost.pool_step import pool_step
from atoll.planning.cost.setup import IslandHardware, StepWorkload
from atoll.planning.cost.step import StepCost
from atoll.planning.fleet import PlannedFleet, PlannedIsland, fleet_of, machines_as_islands, rank_fleets, share_batch
from atoll.planning.hardware.machines import Cluster, MachineGroup
from atoll.planning.search import LayoutSearch
from atoll.planning.workload import RunWorkload


class _DeviceCost(NamedTuple):
    cost: StepCost
    offloads: bool


def compare_training(config: PlanConfig, run: RunWorkload, cluster: Cluster) -> Comparison:
    options = [_pool(config, run, cluster)]
    config = config.without_pool()
    try:
        options.append(_replicas(config, run, cluster))
    except UserError as error:
        options.append(impossible("replicas", str(error)))
    options.append(_one_machine(config.without_sync(), run, cluster))
    return ranked(cluster, options)


def _pool(config: PlanConfig, run: RunWorkload, cluster: Cluster) -> Option:
    if cluster.num_machines < 2:
        return impossible("pool", NEEDS_TWO_MACHINES)
    step = pool_step(config, run.work, PoolHardware(cluster), run.batch)
    if step is None:
        return impossible("pool", TOO_LITTLE_MEMORY)
    flags = _filled_in(config, run) | commands.pool_options(config)
    return {
        **_option("pool", run, step.seconds, commands.island_per_device_commands(config, cluster, flags)),
        **describe_ring(step.ring, step.codec),
        "micro_batches": step.num_micro_batches,
        "parts": {name: seconds for name, seconds in step.parts.items() if seconds > 0},
    }


def _replicas(config: PlanConfig, run: RunWorkload, cluster: Cluster) -> Option:
    """Each machine as an island that holds the model in memory, or else each device as one that may offload."""
    if cluster.num_machines < 2:
        return impossible("replicas", NEEDS_TWO_MACHINES)
    if run.batch < cluster.num_machines:
        return impossible("replicas", f"--batch {run.batch} has fewer samples than there are machines")
    filled_in = _filled_in(config, run)
    with suppress(UserError):
        fleet = machines_as_islands(config, run.work, cluster, run.batch)
        if fleet:
            return _replicas_option(run, fleet, commands.train_commands(config, run.work, fleet, filled_in), False)
    if run.batch < cluster.devices:
        return impossible("replicas", f"--batch {run.batch} has fewer samples than there are devices")

    groups = cluster.groups
    speeds = [group.machine.matmul_flops for group in groups]
    for _ in range(2):
        shares = share_batch(run.batch, speeds, [group.devices for group in groups])
        members = []
        offloads = False
        for group, share in zip(groups, shares, strict=True):
            island = one_device(group.machine, share, in_fleet=True)
            device = _device_cost(config, run.work, island)
            if device is None:
                return impossible("replicas", TOO_LITTLE_MEMORY)
            members.append(PlannedIsland(island, group.devices, device.cost))
            offloads |= device.offloads
        speeds = [member.island.batch_size / member.cost.seconds for member in members]
    # The other presets keep copies of the trained weights, for which an island that offloads those has no room.
    is_exact = config.sync == "auto" and not run.work.lora_rank
    fleet = fleet_of(replace(config, sync="exact") if is_exact else config, run.work, cluster, members)
    return _replicas_option(run, fleet, commands.island_per_device_commands(config, cluster, filled_in), offloads)


def _replicas_option(run: RunWorkload, fleet: PlannedFleet, command: str, offloads: bool) -> Option:
    assert fleet.exchange
    details = {"offloads": offloads, "replicas": fleet.size, "sync": str(fleet.exchange.settings)}
    return _option("replicas", run, fleet.seconds, command) | details


def _one_machine(config: PlanConfig, run: RunWorkload, cluster: Cluster) -> Option:
    options = [_alone(config, run, group) for group in cluster.groups]
    possible = [option for option in options if option]
    return (
        min(possible, key=lambda option: option["seconds"])
        if possible
        else impossible("one_machine", TOO_LITTLE_MEMORY)
    )


def _alone(config: PlanConfig, run: RunWorkload, group: MachineGroup) -> Option | None:
    """With all the machine's devices in its best layout, or else with one that may offload."""
    machine = group.machine
    own = Cluster((MachineGroup(machine, min(group.devices, machine.devices)),))
    filled_in = _filled_in(config, run)
    with suppress(UserError):
        fleet = rank_fleets(replace(config, top=1), run.work, own, run.batch, None, may_divide=False)[0]
        if fleet.tightest.fits:
            command = commands.train_commands(config, run.work, fleet, filled_in)
            return _option("one_machine", run, fleet.seconds, command) | {"offloads": False, "machine": str(machine)}
    device = _device_cost(config, run.work, one_device(machine, run.batch))
    if device is None:
        return None
    command = commands.one_device_command(config, machine, filled_in)
    details = {"offloads": device.offloads, "machine": str(machine)}
    return _option("one_machine", run, device.cost.seconds, command) | details


def _device_cost(config: PlanConfig, work: StepWorkload, island: IslandHardware) -> _DeviceCost | None:
    """None if the device is too small even to offload."""
    if cost := LayoutSearch(work, island, config).tune(Degrees()):
        return _DeviceCost(cost, offloads=False)
    machine = island.first_machine
    if sum(training_floor(work, machine)) > machine.memory_bytes:
        return None
    ample = one_device(with_ample_memory(machine), island.batch_size, island.in_fleet)
    cost = LayoutSearch(work, ample, config).tune(Degrees())
    assert cost
    seconds = offloaded_training_s(work, machine, work.shape.num_parameters, cost.seconds)
    return _DeviceCost(replace(cost, seconds=seconds), offloads=True)


def _filled_in(config: PlanConfig, run: RunWorkload) -> dict[str, Any]:
    filled_in = {"batch": run.batch, "seq_len": run.seq_len}
    if not config.data or config.tokens:
        filled_in["steps"] = run.steps
    return filled_in


def _option(kind: str, run: RunWorkload, seconds: float, command: str) -> Option:
    tokens_per_s = run.batch * run.work.mean_length / seconds
    return {"kind": kind, "seconds": seconds, "tokens_per_second": tokens_per_s, "command": command}
