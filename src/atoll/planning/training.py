"""Plans for training, ranked, each with its goodput, days, cost and command."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from atoll.config.plan import PlanConfig
from atoll.config.train import TrainConfig, check_new_run
from atoll.core.errors import UserError
from atoll.diagnose.report.units import duration, size
from atoll.planning import commands
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.cost.step import StepCost
from atoll.planning.fleet import PlannedFleet, rank_fleets
from atoll.planning.hardware.find import find_cluster
from atoll.planning.hardware.machines import DAY_S, Cluster, Machine, MachineGroup
from atoll.planning.shape import ModelShape
from atoll.planning.simulate.lifetime import CheckpointCosts, RunLifetime, live
from atoll.planning.simulate.pipeline import pipeline_tracks
from atoll.planning.simulate.timeline import Track
from atoll.planning.text import why
from atoll.planning.traces import FaultTrace, read_faults
from atoll.planning.workload import Workload, find_workload
from atoll.training.sweep_runs import variants

_FLEET_INTERVAL_S = 3600.0


def search(
    config: PlanConfig, shape: ModelShape, may_divide: bool = True
) -> tuple[Cluster, Workload, list[PlannedFleet]]:
    """The fastest first. If none fits, the one that comes nearest."""
    degrees = config.degrees
    _check_as_train_does(config)
    cluster = find_cluster(config, config.devices or (degrees.size * config.first_islands if degrees else None))
    load = find_workload(config, shape, cluster)
    each = cluster.devices // config.first_islands
    if degrees and each != degrees.size and each % degrees.size == 0 and each:
        load.notes.append(f"--layout {degrees} leaves devices over, so dp takes them.")
        degrees = replace(degrees, dp=degrees.dp * each // degrees.size)
    fleets = rank_fleets(config, load.work, cluster, load.batch, degrees, may_divide)
    return cluster, load, sorted(fleets, key=lambda fleet: fleet.seconds)


def plan_training(config: PlanConfig, shape: ModelShape) -> tuple[dict[str, Any], dict[str, list[Track]]]:
    """The result, and the panels of the best plan's timeline."""
    faults = read_faults(config.faults, config.trace_machines) if config.faults else None
    cluster, load, fleets = search(config, shape)
    if not fleets[0].tightest.fits:
        if not config.degrees:
            nearest = fleets[0].tightest
            raise UserError(f"No layout fits {cluster}. The nearest is {shortfall(nearest)} {_remedy(config, nearest)}")
        load.notes.append(f"It does not fit: {shortfall(fleets[0].tightest)}")
    plans = []
    lives = dict[tuple[tuple[Cluster, int], ...], RunLifetime]()
    for fleet in fleets:
        saving = _saving(load.work, fleet.members[0].island.cluster)
        if (key := tuple((member.island.cluster, member.copies) for member in fleet.members)) not in lives:
            lives[key] = _live(config, fleet, saving, faults)
        plans.append((_describe(config, load, fleet, lives[key], saving), fleet, lives[key], saving))
    if faults:
        plans.sort(key=lambda plan: plan[0]["days"] or math.inf)
    best, fleet, life, saving = plans[0]
    if faults and not (faults.is_spot or config.trace_machines):
        load.notes.append(
            f"The trace names {faults.machines:,} machines. If others never failed, give --trace-machines."
        )
    load.notes.extend(_remarks(config, load, cluster, fleet, best))
    ranked = [plan for plan, *_ in plans[: config.top]]
    result = {
        "hardware": str(cluster),
        "devices": cluster.devices,
        "batch": load.batch,
        "seq_len": load.seq_len,
        "steps": _lengths(config, load, fleet)[1],
        "plans": ranked,
        "why": why(ranked),
        "notes": load.notes,
    }
    if not config.timeline:
        return result, {}
    panels = {
        f"The passes of a step under {fleet.members[0].price.setup.degrees}": pipeline_tracks(fleet.members[0].price),
        "Steps and exchanges": fleet.exchange.tracks if fleet.exchange else [],
        "Faults": life.tracks(best["checkpoint_every"] * fleet.seconds, saving, (best["days"] or math.inf) * DAY_S),
    }
    return result, {title: tracks for title, tracks in panels.items() if tracks}


def shortfall(price: StepCost) -> str:
    parts = ", ".join(f"{name} {size(amount)}" for name, amount in price.memory._asdict().items())
    return (
        f"{price.setup.degrees} needs {size(price.memory_bytes)} of memory on a device that has "
        f"{size(price.limit_bytes)}, and is {size(price.memory_bytes - price.limit_bytes)} short ({parts})."
    )


def _check_as_train_does(config: PlanConfig) -> None:
    """These checks import torch, so they run only where they can fail."""
    names = (field.name for field in fields(TrainConfig) if field.name.startswith(("sync", "outer", "zo", "optimizer")))
    if any(getattr(config, name) != getattr(TrainConfig, name) for name in names):
        from atoll.training.sync_options import wanted_sync

        training = config.as_training()
        check_new_run(training)
        wanted_sync(training)


def _remedy(config: PlanConfig, price: StepCost) -> str:
    state = price.memory.state
    rest = price.memory_bytes - price.memory.state
    if rest >= price.limit_bytes:
        return "Try devices with more memory, more --devices, or a shorter --seq-len."
    devices = math.ceil(price.setup.degrees.size * state / (price.limit_bytes - rest))
    lora = "" if config.lora else ", or --lora"
    return f"Try about {devices:,} such devices{lora}. One process can also train from disk, which is not planned."


def _saving(work: StepWorkload, cluster: Cluster) -> CheckpointCosts:
    """An island's first process collects and writes a checkpoint. What its memory cannot hold waits for the disk."""
    machine = cluster.groups[0].machine
    num_bytes = 4 * work.trained * (1 + work.moments)
    collecting_s = num_bytes / (machine.memory_bytes_per_s / 2 if machine.is_cpu else machine.host_bytes_per_s)
    if cluster.devices > machine.devices:
        collecting_s = max(collecting_s, num_bytes / machine.outside.bytes_per_s)
    writing_s = max(num_bytes / machine.disk_bytes_per_s, collecting_s)
    return CheckpointCosts(max(collecting_s, (num_bytes - machine.host_bytes) / machine.disk_bytes_per_s), writing_s)


def _live(config: PlanConfig, fleet: PlannedFleet, saving: CheckpointCosts, faults: FaultTrace | None) -> RunLifetime:
    islands: list[list[Machine]] = []
    for member in fleet.members:
        machines = [group.machine for group in member.island.cluster.groups for _ in range(group.machines)]
        islands += [machines] * member.homes
    return live(islands, saving.writing_s, faults, config.spares, config.seed)


def _lengths(config: PlanConfig, load: Workload, fleet: PlannedFleet) -> tuple[int, int]:
    """As `train` counts its --steps, and in steps of the optimiser."""
    if not (fleet.exchange and config.is_federated):
        return load.steps, load.steps * len(variants(config.as_training()))
    # train counts rounds, and every site has the whole batch.
    every = fleet.exchange.choice.every
    sites = 1 if config.data and not config.tokens else fleet.size
    rounds = config.steps or math.ceil(load.steps / sites / every)
    return rounds, rounds * every


def _remarks(
    config: PlanConfig, load: Workload, cluster: Cluster, fleet: PlannedFleet, best: dict[str, Any]
) -> Iterator[str]:
    machine = fleet.groups[0].machine
    if best["devices"] < cluster.devices:
        yield f"The best plan uses only the {Cluster(tuple(fleet.groups))}. The others would slow it."
    if fleet.exchange and not machine.is_cpu:
        yield f"Islands talk through sockets, at an assumed {size(machine.socket.bytes_per_s)}/s at most."
    if best["goodput"] < 0.9:
        yield "Faults and checkpoints lower the goodput. It is a long run's mean, and a short run may meet no fault."
    whole = cluster.devices // machine.devices * machine.devices
    if len(cluster.groups) == config.first_islands == 1 and not config.degrees and 0 < whole < cluster.devices:
        fewer = replace(cluster, groups=(MachineGroup(machine, whole),))
        with suppress(UserError):
            other = min(rank_fleets(config, load.work, fewer, load.batch, None, True), key=lambda each: each.seconds)
            if other.tightest.fits and other.seconds < fleet.seconds:
                yield f"Whole machines are faster: with --devices {whole}, a step takes {duration(other.seconds)}."


def _describe(
    config: PlanConfig, load: Workload, fleet: PlannedFleet, life: RunLifetime, saving: CheckpointCosts
) -> dict[str, Any]:
    first = fleet.members[0]
    tightest = fleet.tightest
    step_s = fleet.seconds
    slowest = max((member.price for member in fleet.members), key=lambda price: price.seconds)
    parts = slowest.parts | {"sync": max(step_s - slowest.seconds, 0.0)}
    # Faults that strike all islands at once are not simulated, so a fleet saves as often as is nearly free.
    longest_s = DAY_S if fleet.size == 1 else max(_FLEET_INTERVAL_S, 100 * saving.blocked_s)
    every = config.checkpoint_every or life.best_interval(step_s, saving, longest_s)
    rows = [each.island.rows * each.copies / each.homes for each in fleet.members for _ in range(each.homes)]
    goodput = life.goodput(
        [own / sum(rows) for own in rows], every * step_s, saving, config.failure_timeout + step_s / 2
    )

    steps, all_steps = _lengths(config, load, fleet)
    days = all_steps * step_s / goodput / DAY_S if goodput else None
    spare = fleet.groups[0].machine
    devices = sum(group.devices for group in fleet.groups)
    hourly = sum(g.devices * g.machine.price for g in fleet.groups) + (config.spares or 0) * spare.devices * spare.price
    run = {"batch": load.batch, "seq_len": load.seq_len} | (
        {} if config.data and not (config.tokens or config.is_federated) else {"steps": steps}
    )
    if (config.faults or devices > spare.devices) and every < steps and not config.is_federated:
        run["checkpoint_every"] = every
    return {
        "layout": str(first.price.setup.degrees),
        "step_seconds": step_s,
        "memory_bytes": round(tightest.memory_bytes),
        "devices": devices,
        "fits": tightest.fits,
        "memory": {name: round(amount) for name, amount in tightest.memory._asdict().items()},
        "seconds": {name: seconds for name, seconds in parts.items() if seconds > 0},
        "tokens_per_second": load.batch * load.work.row * (fleet.size if config.is_federated else 1) / step_s,
        "goodput": goodput,
        "checkpoint_every": every,
        "faults_per_day": life.losses / life.length_s * DAY_S,
        "days": days,
        "cost": days * 24 * hourly if days and hourly else None,
        "sync": str(fleet.exchange.choice) if fleet.exchange else None,
        "islands": [
            {
                "hardware": str(member.island.cluster),
                "count": member.copies,
                "rows": member.island.rows,
                "micro_batches": member.price.setup.batches,
                "options": commands.pinned(config, load.work, member),
            }
            for member in fleet.members
        ],
        "command": commands.train_commands(config, load.work, fleet, run),
    }
