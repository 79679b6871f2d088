"""Plans for training, ranked, each with its goodput, days, cost and command."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, NamedTuple

from atoll.config.plan import PlanConfig
from atoll.config.train import TrainConfig, check_new_run
from atoll.core import memory_model
from atoll.core.errors import UserError
from atoll.diagnose.report.units import duration, size
from atoll.planning import commands
from atoll.planning.compare.result import should_compare, without_plans
from atoll.planning.compare.training import compare_training
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.cost.step import StepCost
from atoll.planning.fleet import PlannedFleet, rank_fleets
from atoll.planning.hardware.find import find_cluster
from atoll.planning.hardware.machines import DAY_S, Cluster, Machine, MachineGroup
from atoll.planning.shape import ModelShape
from atoll.planning.simulate.lifetime import CheckpointCosts, RunLifetime, simulate_lifetime
from atoll.planning.simulate.pipeline import pipeline_tracks
from atoll.planning.simulate.timeline import Track
from atoll.planning.text import explain_ranking
from atoll.planning.traces import FaultTrace, read_faults
from atoll.planning.workload import RunWorkload, find_workload

_FLEET_INTERVAL_S = 3600.0


class _DescribedPlan(NamedTuple):
    description: dict[str, Any]
    fleet: PlannedFleet
    lifetime: RunLifetime
    checkpoint: CheckpointCosts


def search_fleets(
    config: PlanConfig, shape: ModelShape, may_divide: bool = True
) -> tuple[Cluster, RunWorkload, list[PlannedFleet]]:
    """The fastest first. If none fits, the one that comes nearest."""
    degrees = config.degrees
    _check_as_train_does(config)
    cluster = find_cluster(config, config.devices or (degrees.size * config.first_islands if degrees else None))
    run = find_workload(config, shape, cluster)
    island_size = cluster.devices // config.first_islands
    if degrees and island_size > degrees.size and island_size % degrees.size == 0:
        run.notes.append(f"--layout {degrees} leaves devices over, so dp takes them.")
        degrees = replace(degrees, dp=degrees.dp * island_size // degrees.size)
    return cluster, run, rank_fleets(config, run.work, cluster, run.batch, degrees, may_divide)


def plan_training(config: PlanConfig, shape: ModelShape) -> tuple[dict[str, Any], dict[str, list[Track]]]:
    """The result, and the panels of the best plan's timeline."""
    faults = read_faults(config.faults, config.trace_machines) if config.faults else None
    given = config
    config = given.without_pool()
    cluster, run, fleets = search_fleets(config, shape)
    comparison = compare_training(given, run, cluster) if should_compare(given, cluster) else None
    result = {"hardware": str(cluster), "devices": cluster.devices, "batch": run.batch, "seq_len": run.seq_len}
    nearest = fleets[0].tightest
    if not nearest.fits:
        shortfall = describe_shortfall(nearest)
        if not config.degrees:
            why = f"No layout fits {cluster}. The nearest is {shortfall} {_remedy(config, nearest)}"
            return result | {"steps": run.steps, "notes": run.notes} | without_plans(given, comparison, why), {}
        run.notes.append(f"It does not fit: {shortfall}")

    plans = _describe_all(config, run, fleets, faults)
    if faults:
        plans.sort(key=lambda plan: plan.description["days"] or math.inf)
        if not (faults.is_spot or config.trace_machines):
            run.notes.append(
                f"The trace names {faults.machines:,} machines. If others never failed, give --trace-machines."
            )
    best = plans[0]
    run.notes.extend(_remarks(config, run, cluster, best))
    if comparison and comparison["fastest"] and best.fleet.seconds < 0.95 * comparison["options"][0]["seconds"]:
        run.notes.append("The best plan is faster than a pool, replicas or one machine, which are compared too.")
    ranked = [plan.description for plan in plans[: config.top]]
    _, optimizer_steps = _step_counts(config, run, best.fleet)
    result |= {
        "steps": optimizer_steps,
        "plans": ranked,
        "why": explain_ranking(ranked),
        "notes": run.notes,
        "comparison": comparison,
    }
    return result, _timeline_panels(best) if config.timeline else {}


def describe_shortfall(cost: StepCost) -> str:
    parts = ", ".join(f"{name} {size(amount)}" for name, amount in cost.memory._asdict().items())
    return (
        f"{cost.setup.degrees} needs {size(cost.memory_bytes)} of memory on a device that has "
        f"{size(cost.limit_bytes)}, and is {size(cost.memory_bytes - cost.limit_bytes)} short ({parts})."
    )


def _check_as_train_does(config: PlanConfig) -> None:
    """These checks import torch, so they run only where they can fail."""
    names = (field.name for field in fields(TrainConfig) if field.name.startswith(("sync", "outer", "zo", "optimizer")))
    if any(getattr(config, name) != getattr(TrainConfig, name) for name in names):
        from atoll.training.sync_options import wanted_sync

        training = config.as_training()
        check_new_run(training)
        wanted_sync(training)


def _remedy(config: PlanConfig, cost: StepCost) -> str:
    unshardable_bytes = cost.memory_bytes - cost.memory.state
    if unshardable_bytes >= cost.limit_bytes:
        return "Try devices with more memory, more --devices, or a shorter --seq-len."
    devices = math.ceil(cost.setup.degrees.size * cost.memory.state / (cost.limit_bytes - unshardable_bytes))
    lora = "" if config.lora else ", or --lora"
    return f"Try about {devices:,} such devices{lora}. One process can also train from disk."


def _describe_all(
    config: PlanConfig, run: RunWorkload, fleets: list[PlannedFleet], faults: FaultTrace | None
) -> list[_DescribedPlan]:
    plans = []
    lifetimes = {}  # Fleets that differ only in their layouts meet the same faults.
    for fleet in fleets:
        checkpoint = _checkpoint_costs(run.work, fleet.members[0].island.cluster)
        partition = tuple((member.island.cluster, member.replicas) for member in fleet.members)
        if partition not in lifetimes:
            domains = _failure_domains(fleet)
            lifetimes[partition] = simulate_lifetime(domains, checkpoint.writing_s, faults, config.spares, config.seed)
        lifetime = lifetimes[partition]
        plans.append(_DescribedPlan(_describe(config, run, fleet, lifetime, checkpoint), fleet, lifetime, checkpoint))
    return plans


def _checkpoint_costs(work: StepWorkload, cluster: Cluster) -> CheckpointCosts:
    """An island's first rank collects and writes a checkpoint. What its memory cannot hold waits for the disk."""
    machine = cluster.groups[0].machine
    num_bytes = memory_model.checkpoint_bytes(work.num_trainable, work.num_state_tensors(is_sharded=False))
    collecting_s = num_bytes / (machine.memory_bytes_per_s / 2 if machine.is_cpu else machine.host_bytes_per_s)
    if cluster.devices > machine.devices:
        collecting_s = max(collecting_s, num_bytes / machine.inter_node.bytes_per_s)
    return CheckpointCosts(
        blocked_s=max(collecting_s, (num_bytes - machine.host_bytes) / machine.disk_bytes_per_s),
        writing_s=max(collecting_s, num_bytes / machine.disk_bytes_per_s),
    )


def _failure_domains(fleet: PlannedFleet) -> list[list[Machine]]:
    """The machines of each set of islands that fails as one."""
    domains = []
    for member in fleet.members:
        machines = [group.machine for group in member.island.cluster.groups for _ in range(group.machines)]
        domains += [machines] * member.failure_domains
    return domains


def _batch_shares(fleet: PlannedFleet) -> list[float]:
    """Each failure domain's share of the batch."""
    samples = []
    for member in fleet.members:
        samples += [member.island.batch_size * member.replicas / member.failure_domains] * member.failure_domains
    return [count / sum(samples) for count in samples]


def _step_counts(config: PlanConfig, run: RunWorkload, fleet: PlannedFleet) -> tuple[int, int]:
    """The value of `train`'s --steps, and the number of optimizer steps."""
    if not (fleet.exchange and config.is_federated):
        return run.steps, run.steps * run.work.num_runs
    # A federated run counts rounds, and every site has the whole batch.
    steps_per_round = fleet.exchange.settings.every
    num_sites = 1 if config.data and not config.tokens else fleet.size
    num_rounds = config.steps or math.ceil(run.steps / num_sites / steps_per_round)
    return num_rounds, num_rounds * steps_per_round


def _remarks(config: PlanConfig, run: RunWorkload, cluster: Cluster, best: _DescribedPlan) -> Iterator[str]:
    fleet = best.fleet
    machine = fleet.groups[0].machine
    if best.description["devices"] < cluster.devices:
        yield f"The best plan uses only the {Cluster(tuple(fleet.groups))}. The others would slow it."
    if fleet.exchange and not machine.is_cpu:
        yield f"Islands talk through sockets, at an assumed {size(machine.socket.bytes_per_s)}/s at most."
    if best.description["goodput"] < 0.9:
        yield "Faults and checkpoints lower the goodput. It is a long run's mean, and a short run may meet no fault."
    devices = cluster.devices // machine.devices * machine.devices
    if len(cluster.groups) == config.first_islands == 1 and not config.degrees and 0 < devices < cluster.devices:
        whole_machines = replace(cluster, groups=(MachineGroup(machine, devices),))
        with suppress(UserError):
            other = rank_fleets(config, run.work, whole_machines, run.batch, None, may_divide=True)[0]
            if other.tightest.fits and other.seconds < fleet.seconds:
                yield f"Whole machines are faster: with --devices {devices}, a step takes {duration(other.seconds)}."


def _timeline_panels(plan: _DescribedPlan) -> dict[str, list[Track]]:
    fleet = plan.fleet
    cost = fleet.members[0].cost
    interval_s = plan.description["checkpoint_every"] * fleet.seconds
    run_s = (plan.description["days"] or math.inf) * DAY_S
    panels = {
        f"The micro-batches of a step under {cost.setup.degrees}": pipeline_tracks(cost),
        "Steps and exchanges": fleet.exchange.tracks if fleet.exchange else [],
        "Faults": plan.lifetime.tracks(interval_s, plan.checkpoint, run_s),
    }
    return {title: tracks for title, tracks in panels.items() if tracks}


def _describe(
    config: PlanConfig, run: RunWorkload, fleet: PlannedFleet, lifetime: RunLifetime, checkpoint: CheckpointCosts
) -> dict[str, Any]:
    tightest = fleet.tightest
    step_s = fleet.seconds
    slowest = max((member.cost for member in fleet.members), key=lambda cost: cost.seconds)
    parts = slowest.parts | {"sync": max(step_s - slowest.seconds, 0.0)}

    # Faults that strike all islands at once are not simulated, so a fleet saves as often as is nearly free.
    max_interval_s = DAY_S if fleet.size == 1 else max(_FLEET_INTERVAL_S, 100 * checkpoint.blocked_s)
    every = config.checkpoint_every or lifetime.best_interval(step_s, checkpoint, max_interval_s)
    goodput = lifetime.goodput(_batch_shares(fleet), every * step_s, checkpoint, config.failure_timeout + step_s / 2)
    steps, optimizer_steps = _step_counts(config, run, fleet)
    days = optimizer_steps * step_s / goodput / DAY_S if goodput else None

    machine = fleet.groups[0].machine
    devices = sum(group.devices for group in fleet.groups)
    hourly_price = sum(group.devices * group.machine.price for group in fleet.groups)
    hourly_price += (config.spares or 0) * machine.devices * machine.price

    filled_in = {"batch": run.batch, "seq_len": run.seq_len}
    if not config.data or config.tokens or config.is_federated:
        filled_in["steps"] = steps
    if (config.faults or devices > machine.devices) and every < steps and not config.is_federated:
        filled_in["checkpoint_every"] = every
    return {
        "layout": str(fleet.members[0].cost.setup.degrees),
        "step_seconds": step_s,
        "memory_bytes": round(tightest.memory_bytes),
        "devices": devices,
        "fits": tightest.fits,
        "memory": {name: round(amount) for name, amount in tightest.memory._asdict().items()},
        "seconds": {name: seconds for name, seconds in parts.items() if seconds > 0},
        "tokens_per_second": run.batch * run.work.mean_length * (fleet.size if config.is_federated else 1) / step_s,
        "goodput": goodput,
        "checkpoint_every": every,
        "faults_per_day": lifetime.num_faults / lifetime.length_s * DAY_S,
        "days": days,
        "cost": days * 24 * hourly_price if days and hourly_price else None,
        "sync": str(fleet.exchange.settings) if fleet.exchange else None,
        "islands": [
            {
                "hardware": str(member.island.cluster),
                "count": member.replicas,
                "rows": member.island.batch_size,
                "micro_batches": member.cost.setup.num_micro_batches,
                "options": commands.pinned_options(config, run.work, member),
            }
            for member in fleet.members
        ],
        "command": commands.train_commands(config, run.work, fleet, filled_in),
    }
