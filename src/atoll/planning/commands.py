"""The options that make `train` or `serve` do what was planned, and the commands that start it."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from atoll.config.options import flag
from atoll.config.plan import PlanConfig
from atoll.config.rendezvous import RELAY
from atoll.config.train import TrainConfig
from atoll.diagnose.report.units import count
from atoll.models.loading.preset_shapes import PRESETS
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.fleet import PlannedFleet, PlannedIsland
from atoll.planning.hardware.machines import Cluster, Machine, MachineGroup
from atoll.planning.search import CHUNKED_SCHEDULES, LayoutSearch
from atoll.training.executors.sharded.flags import LAYOUT_OPTIONS
from atoll.training.micro_batches import wanted_micro_batches

TOKEN_LINE = "export ATOLL_TOKEN=...  # the same on every machine"
API_KEY_LINE = "export ATOLL_API_KEY=...  # on the first: the clients' key, a different secret"
SERVER_ADDRESS = "0.0.0.0:8000"
SERVER_TO_JOIN = "FIRST:8000"
_PORT = 7700
_DATA_PLACEHOLDER = "YOUR_DATA"
_SET_BY_PLAN = ("hardware", "json", "layout", "islands", "min_islands", "pool", "pool_codec", "pool_stages")
_JOINER_OPTIONS = (
    "dtype",
    "kernels",
    "compile",
    "memory",
    "trust_remote_code",
    "micro_tokens",
    "micro_batches",
    *LAYOUT_OPTIONS,
)


def pinned_options(config: PlanConfig, work: StepWorkload, member: PlannedIsland) -> dict[str, Any]:
    """The layout, and the options in which the plan differs from `train`'s own choice."""
    island = member.island
    setup = member.cost.setup
    degrees = setup.degrees
    default = LayoutSearch(work, island, config).default_setup(degrees)
    options: dict[str, Any] = {"layout": str(degrees)} if degrees.size > 1 else {}
    if not work.is_zeroth_order:
        options["recompute"] = "all" if setup.recompute else "none"
    if (setup.num_micro_batches, setup.sequence_parts) != (default.num_micro_batches, default.sequence_parts):
        options["micro_tokens"] = math.ceil(setup.max_tokens(work, island))
    if setup.num_micro_batches < min(
        wanted_micro_batches(degrees, config.micro_batches), setup.samples_per_rank(island)
    ):
        options["micro_batches"] = setup.num_micro_batches
    if setup.shards != default.shards:
        zero_stages = {(1, 1): 1, (1, degrees.sharers): 2, (degrees.sharers, degrees.sharers): 3}
        if stage := zero_stages.get((setup.weight_shards, setup.gradient_shards)):
            options["zero"] = stage
        else:
            options["shard_degrees"] = f"{setup.weight_shards},{setup.gradient_shards}"
    if (setup.pipeline, setup.chunks) != (default.pipeline, default.chunks):
        options["pipeline"] = setup.pipeline
        if setup.pipeline in CHUNKED_SCHEDULES:
            options["pipeline_chunks"] = setup.chunks
    if len(set(member.cost.stages)) > 1 or len(island.cluster.groups) > 1:
        options["stages"] = ",".join(map(str, member.cost.stages))
    if degrees.tp > 1 and setup.overlap != default.overlap:
        options["overlap"] = setup.overlap
    if setup.splits_sequences:
        options["split_rows"] = "all"
    threads = {group.machine.threads for group in island.cluster.groups}
    if len(threads) == 1 and None not in threads:
        options["threads"] = threads.pop()
    return options


def train_commands(config: PlanConfig, work: StepWorkload, fleet: PlannedFleet, filled_in: dict[str, Any]) -> str:
    """One line for each kind of machine. `filled_in` has the run's options that the plan chose, such as the batch."""
    first, *others = fleet.members
    given = _given_options(config)
    options = given | filled_in | pinned_options(config, work, first)
    if fleet.size == 1:
        return _launch(first, options)
    if not others and first.failure_domains == 1:
        return _launch(first, options | {"islands": first.replicas})

    listen = config.listen or f"0.0.0.0:{_PORT}"
    options |= {"listen": listen, "min_islands": fleet.size} | _local_islands(first)
    lines = [TOKEN_LINE, _launch(first, options, "the first")]
    repeated = (*_JOINER_OPTIONS, "data") if config.is_federated else _JOINER_OPTIONS
    joining = _way_to_first(config, listen) | {name: given[name] for name in repeated if name in given}
    for member in fleet.members if first.failure_domains > 1 else others:
        options = joining | pinned_options(config, work, member) | _local_islands(member)
        lines.append(_launch(member, options, "each other" if member is first else "each"))
    return "\n".join(lines)


def island_per_device_commands(config: PlanConfig, cluster: Cluster, filled_in: dict[str, Any]) -> str:
    """Every device is an island, and `train` fits each into its memory. One line for each kind of machine."""
    given = _given_options(config)
    listen = config.listen or f"0.0.0.0:{_PORT}"
    first = cluster.groups[0]
    options = given | filled_in | {"listen": listen, "min_islands": cluster.devices}
    joining = _way_to_first(config, listen) | {name: given[name] for name in _JOINER_OPTIONS if name in given}
    lines = [TOKEN_LINE]
    for group in cluster.groups:
        machine = group.machine
        for num_nodes, num_islands in _nodes_of(group):
            local = _threads(machine) | ({"islands": num_islands} if num_islands > 1 else {})
            num_joiners = num_nodes
            if len(lines) == 1:
                lines.append(f"atoll train {as_flags(options | local)}  # on the first machine of {machine}")
                num_joiners -= 1
            if num_joiners:
                where = count(num_joiners, "more machine" if group is first else "machine")
                lines.append(f"atoll train {as_flags(joining | local)}  # on {where} of {machine}")
    return "\n".join(lines)


def one_device_command(config: PlanConfig, machine: Machine, filled_in: dict[str, Any]) -> str:
    """A device that offloads what does not fit."""
    options = _given_options(config) | filled_in | _threads(machine)
    # On an accelerator, --memory would limit the host.
    if machine.is_cpu and not config.memory and config.compile != "always":
        options["memory"] = memory_flag(machine)
    return f"atoll train {as_flags(options)}"


def memory_flag(machine: Machine) -> str:
    return f"{int(machine.memory_bytes / 1e6)}MB"


def pool_options(config: PlanConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"pool": True}
    if config.pool_codec != "auto":
        options["pool_codec"] = config.pool_codec
    if config.pool_stages and not config.requests:
        options["pool_stages"] = config.pool_stages
    return options


def served_model_options(config: PlanConfig) -> dict[str, Any]:
    return {
        "model": config.model,
        **{name: getattr(config, name) for name in ("quantize", "quantize_size", "calibrate", "calibrate_tokens")},
        "dtype": None if config.dtype == "auto" else config.dtype,
        "cache_dtype": None if config.cache_dtype == "auto" else config.cache_dtype,
    }


def serve_line(options: dict[str, Any]) -> str:
    return f"atoll serve {as_flags({name: value for name, value in options.items() if value})}"


def as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag(name), *value]
        elif str(value).startswith("-"):
            words.append(f"{flag(name)}={value}")
        else:
            words += [flag(name), str(value)]
    return shlex.join(words)


def _way_to_first(config: PlanConfig, listen: str) -> dict[str, Any]:
    """The options with which a machine joins the one that listens at `listen`."""
    if config.relay:
        return {"join": RELAY, "relay": config.relay}
    return {"join": f"FIRST:{listen.rpartition(':')[2]}"}


def _given_options(config: PlanConfig) -> dict[str, Any]:
    defaults = TrainConfig()
    given = {}
    for field in fields(TrainConfig):
        value = getattr(config, field.name)
        if field.name not in _SET_BY_PLAN and value not in (None, getattr(defaults, field.name)):
            given[field.name] = value
    model = Path(config.model or "")
    if model.name == "config.json":
        given["model"] = str(model.parent)
    if not config.data and config.model not in PRESETS:
        given["data"] = _DATA_PLACEHOLDER
    return given


def _threads(machine: Machine) -> dict[str, Any]:
    return {"threads": machine.threads} if machine.threads else {}


def _local_islands(member: PlannedIsland) -> dict[str, Any]:
    return {"islands": member.per_machine} if member.per_machine > 1 else {}


def _launch(member: PlannedIsland, options: dict[str, Any], which: str = "") -> str:
    """The lines that start one island. `which` says in a comment on which of its kind to run them."""
    groups = member.island.cluster.groups
    num_machines = sum(group.machines for group in groups)
    train = f"atoll train {as_flags(options)}"
    where = f"on {which} {'island' if num_machines > 1 else 'machine'} of {member.island.first_machine}"
    if num_machines == 1:
        return f"{train}  # {where}" if which else train

    lines = []
    node_rank = 0
    host = "HEAD" if "join" in options else "FIRST"
    for group in groups:
        for num_nodes, num_processes in _nodes_of(group):
            torchrun = f"torchrun --nnodes {num_machines} --nproc-per-node {num_processes} --node-rank R"
            ranks = f"R = {node_rank}" if num_nodes == 1 else f"R = {node_rank} to {node_rank + num_nodes - 1}"
            comment = f"{where}, {ranks}" if which else ranks
            lines.append(f"{torchrun} --master-addr {host} --max-restarts 3 -m {train}  # {comment}")
            node_rank += num_nodes
    return "\n".join(lines)


def _nodes_of(group: MachineGroup) -> Iterator[tuple[int, int]]:
    """The number of nodes and their number of processes: the full machines, and then one that is partly used."""
    num_full, left_over = divmod(group.devices, group.machine.devices)
    if num_full:
        yield num_full, group.machine.devices
    if left_over:
        yield 1, left_over
