"""The options that make `train` do what was priced, and the commands that start it."""

import math
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from atoll.config.options import flag
from atoll.config.plan import PlanConfig
from atoll.config.train import TrainConfig
from atoll.models.preset_shapes import PRESETS
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.fleet import PlannedFleet, PlannedIsland
from atoll.planning.search import default_setup
from atoll.training.executors.sharded.flags import LAYOUT_OPTIONS
from atoll.training.micro_batches import wanted_batches

TOKEN_LINE = "export ATOLL_TOKEN=...  # the same on every machine"
_PORT = 7700
_DATA_PLACEHOLDER = "YOUR_DATA"
_SET_BY_PLAN = ("hardware", "json", "layout", "islands", "min_islands")
_OF_A_JOINER = ("dtype", "compile", "memory", "trust_remote_code", "micro_tokens", "micro_batches", *LAYOUT_OPTIONS)


def pinned(config: PlanConfig, work: StepWorkload, member: PlannedIsland) -> dict[str, Any]:
    """Beside the layout, what differs from `train`'s own choice."""
    island = member.island
    setup = member.price.setup
    degrees = setup.degrees
    usual = default_setup(work, island, config, setup.degrees)
    options: dict[str, Any] = {"layout": str(degrees)} if degrees.size > 1 else {}
    if work.optimizer != "zo":
        options["recompute"] = "all" if setup.recompute else "none"
    if (setup.batches, setup.row_parts) != (usual.batches, usual.row_parts):
        tokens = max(-(-setup.own_rows(island) // setup.batches) * work.row, work.longest_row)
        options["micro_tokens"] = math.ceil(tokens / setup.row_parts)
    if setup.batches < min(wanted_batches(degrees, config.micro_batches), setup.own_rows(island)):
        options["micro_batches"] = setup.batches
    if (shards := (setup.weight_shards, setup.gradient_shards)) != (usual.weight_shards, usual.gradient_shards):
        zero = {(1, 1): 1, (1, degrees.sharers): 2, (degrees.sharers,) * 2: 3}.get(shards)
        options |= {"zero": zero} if zero else {"shard_degrees": "{},{}".format(*shards)}
    if (setup.pipeline, setup.chunks) != (usual.pipeline, usual.chunks):
        has_chunks = setup.pipeline in ("interleaved", "breadth-first")
        options |= {"pipeline": setup.pipeline} | ({"pipeline_chunks": setup.chunks} if has_chunks else {})
    if len(set(member.price.stages)) > 1 or len(island.cluster.groups) > 1:
        options["stages"] = ",".join(map(str, member.price.stages))
    if degrees.tp > 1 and setup.overlap != usual.overlap:
        options["overlap"] = setup.overlap
    if setup.splits_rows:
        options["split_rows"] = "all"
    if len(threads := {group.machine.threads for group in island.cluster.groups}) == 1 and None not in threads:
        options["threads"] = threads.pop()
    return options


def train_commands(config: PlanConfig, work: StepWorkload, fleet: PlannedFleet, run: dict[str, Any]) -> str:
    """One line for each kind of machine. `run` has the options that the plan has filled in."""
    usual, (first, *others) = TrainConfig(), fleet.members
    given = {field.name: getattr(config, field.name) for field in fields(TrainConfig) if field.name not in _SET_BY_PLAN}
    given = {name: value for name, value in given.items() if value not in (None, getattr(usual, name))}
    if (path := Path(config.model or "")).name == "config.json":
        given["model"] = str(path.parent)
    if not config.data and config.model not in PRESETS:
        given["data"] = _DATA_PLACEHOLDER
    options = given | run | pinned(config, work, first)
    if fleet.size == 1:
        return _line(first, options, "")
    if not others and first.homes == 1:
        return _line(first, options | {"islands": first.copies}, "")
    listen = config.listen or f"0.0.0.0:{_PORT}"
    lines = [
        TOKEN_LINE,
        _line(first, options | {"listen": listen, "min_islands": fleet.size} | _local(first), "the first"),
    ]
    kept = _OF_A_JOINER + ("data",) * config.is_federated
    joining = {"join": f"FIRST:{listen.rpartition(':')[2]}"} | {name: given[name] for name in kept if name in given}
    for member in [first] * (first.homes > 1) + others:
        own = joining | pinned(config, work, member) | _local(member)
        lines.append(_line(member, own, "each other" if member is first else "each"))
    return "\n".join(lines)


def as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag(name), *value]
        else:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return shlex.join(words)


def _local(member: PlannedIsland) -> dict[str, Any]:
    return {"islands": member.neighbours} if member.neighbours > 1 else {}


def _line(member: PlannedIsland, options: dict[str, Any], which: str) -> str:
    groups = member.island.cluster.groups
    machines = sum(group.machines for group in groups)
    kind = groups[0].machine
    where = (
        f"  # on {which} {'island' if machines > 1 else 'machine'} of {kind.name}"
        + f" at {kind.site}" * bool(kind.site)
        if which
        else ""
    )
    if machines == 1:
        return f"atoll train {as_flags(options)}{where}"
    lines = []
    rank = 0
    host = "HEAD" if "join" in options else "FIRST"
    for group in groups:
        whole, rest = divmod(group.devices, group.machine.devices)
        for count, each in ((whole, group.machine.devices), (bool(rest), rest)):
            if count:
                start = f"torchrun --nnodes {machines} --nproc-per-node {each} --node-rank R --master-addr {host}"
                ranks = f"R = {rank}" + f" to {rank + count - 1}" * (count > 1)
                remark = f"{where}, {ranks}" if where else f"  # {ranks}"
                lines.append(f"{start} --max-restarts 3 -m atoll train {as_flags(options)}{remark}")
                rank += count
    return "\n".join(lines)
