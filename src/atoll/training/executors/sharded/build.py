"""Builds the sharded executor of a job: inspect the ranks, plan the layout, and send each rank its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.device import pick_dtype, release_memory
from atoll.core.errors import UserError
from atoll.core.flat_index import FlatIndex
from atoll.core.memory_model import fp32_tensor_bytes
from atoll.kernels.select import select_backend
from atoll.models.adapters.limits import obstacle_to_sharding
from atoll.models.dummy_model import make_dummy_model
from atoll.models.flat_params import parameters_in_storage_order
from atoll.models.fused import fuse_model, has_fused_sublayers
from atoll.parallel.mesh import context_groups
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.split import split_inside_blocks
from atoll.training.executors.loaded import LoadedExecutor, describe_step
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.context_placement import ContextPlacer, context_costs
from atoll.training.executors.sharded.executor import ShardedExecutor
from atoll.training.executors.sharded.flags import check_options
from atoll.training.executors.sharded.options import final_overlap, make_parallel_plan
from atoll.training.executors.sharded.params import ShardAccess
from atoll.training.executors.sharded.sharder import ExpertReplicator, MicroBatchSharder
from atoll.training.executors.sharded.worker import RankWorker, inspect_rank
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.memory.planner import fit_shards, weight_source_of
from atoll.training.memory.sizing import Sizing
from atoll.training.micro_batches import wanted_micro_batches
from atoll.training.sync_options import may_exchange

_OVERLAP_NAMES = {"tiles": "T3's tiles", "halves": "TokenWeave's halves", "ladder": "Ladder residuals"}


@dataclass(frozen=True)
class ShardPlan:
    command: commands.BuildShard
    """Without recomputation, and with the optimizer state in memory."""
    model: Any
    """Whole, on the meta device, and with its adapters."""
    adapter_weights: dict[str, Tensor]
    resources: Sequence[commands.RankResources]
    note: str


def plan_shards(job: Job, world: World) -> ShardPlan:
    """Call it on rank 0."""
    config = job.config
    origin = weight_source_of(job.inputs, config)
    lora = origin.lora
    dtype = pick_dtype(config.dtype, world.device)
    degrees = check_options(config)
    if lora and lora.continued:
        obstacle = obstacle_to_sharding(lora(origin.skeleton(origin.model_config)), lora.has_dropout)
        if obstacle:
            raise UserError(f"This run cannot take --layout {config.layout}: {obstacle}. --islands works with any.")
    resources = _inspect_ranks(world, config, degrees)
    model_config = origin.as_loaded()
    model = origin.skeleton(model_config)
    dummy = make_dummy_model(model_config, origin.trusted)
    frozen_names = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    plan = make_parallel_plan(config, model, dummy, [each.speed for each in resources])
    if config.pool:  # Its stages get whole hidden states, one micro-batch at a time.
        plan = replace(plan, sequence_parallel=False, overlap="none")
    adapter_weights = origin.init_adapters(dummy, dtype)
    del dummy
    note = _expand_split_blocks(model, plan)
    command = commands.BuildShard(
        config_json=(origin.folder / "config.json").read_text("utf-8"),
        ties_embeddings=model_config.tie_word_embeddings,
        frozen_names=frozen_names,
        block_types={name: block_type.name for name, block_type in origin.block_types.items()},
        lora=lora,
        plan=plan,
        dtype=str(dtype).removeprefix("torch."),
        optimizer_state_on_disk=False,
    )
    return ShardPlan(command, lora(model) if lora else model, adapter_weights, resources, note)


def load_sharded(job: Job, world: World, scratch: Path) -> LoadedExecutor:
    """Call it on rank 0. Full tensors are kept in temporary files in `scratch`."""
    config = job.config
    dtype = pick_dtype(config.dtype, world.device)
    shard_plan = plan_shards(job, world)
    model = shard_plan.model
    resources = shard_plan.resources
    plan = shard_plan.command.plan
    degrees = plan.degrees
    free_bytes = min(each.free_bytes for each in resources)
    sizing = fit_shards(job, model, world.device, free_bytes, [each.budget for each in resources])
    # Fused and ordered as on one process, so that islands of any layouts can exchange.
    fuse_model(model, select_backend(torch.device("cpu"), dtype), plan.traits.packed)
    layout = FlatIndex(
        {name: tuple(each.shape) for name, each in parameters_in_storage_order(model).items() if each.requires_grad}
    )
    num_samples = _samples_per_micro_batch(job, degrees, sizing)
    overlap = final_overlap(config, plan, has_fused_sublayers(model), num_samples, is_cpu=world.device.type == "cpu")
    plan = replace(plan, recompute=sizing.recompute, overlap=overlap)

    command = structs.replace(shard_plan.command, plan=plan, optimizer_state_on_disk=bool(sizing.scratch_bytes))
    worker, contents = build_shards(world, config, command)
    has_gradients = may_exchange(config) and config.optimizer != "zo"
    shards = ShardAccess(world, worker, contents, model, layout, scratch, has_gradients)
    with weight_source_of(job.inputs, config).values(model, shard_plan.adapter_weights, scratch) as weights:
        for name, buffer in worker.buffers.items():
            buffer.copy_(weights[name])
        shards.scatter(commands.INITIAL, weights)
    del weights
    release_memory()

    slowest = min(each.speed for each in resources)
    placer = _context_placer(world, worker, degrees, model, dtype, sizing, slowest) if degrees.cp > 1 else None
    sharder = MicroBatchSharder(config, plan, sizing.micro_tokens, placer)
    executor = ShardedExecutor(world, degrees, shards, sharder, ExpertReplicator(config, plan, model, dtype))
    num_tensors = 0 if command.optimizer_state_on_disk else job.num_state_tensors(model)
    state_bytes = max(each.state_bytes + fp32_tensor_bytes(each.num_trained, num_tensors) for each in contents)
    sizing = replace(sizing, state_bytes=state_bytes)
    summary = describe_step(config, model, sizing, dtype, world.device, plan.traits)
    return LoadedExecutor(executor, sizing, f"{summary} {_describe(plan, sizing)}{shard_plan.note}")


def _expand_split_blocks(model: Any, plan: ParallelPlan) -> str:
    """Makes the meta model as large as the ranks will hold it. Returns a sentence about that, if it has grown."""
    if not plan.sublayers:
        return ""
    sublayers = find_plan(model).sublayers
    parameters = split_inside_blocks(model, TensorPlan(tuple(sublayers[i] for i in plan.sublayers)), plan.degrees.tp)
    if not parameters:
        return ""
    for parameter in parameters:
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(parameter.shape, device="meta"), False))
    share = sum(parameter.numel() for parameter in parameters) / model.num_parameters()
    return f" tp cuts through the quantization blocks of {share:.0%} of the weights, so those are held expanded."


def _inspect_ranks(world: World, config: TrainConfig, degrees: Degrees) -> Sequence[commands.RankResources]:
    # Speeds decide the pipeline's stages and the cost of `cp` transfers, and matter only across machines.
    command = commands.Inspect(measures_speed=degrees.pp * degrees.cp > 1 and not world.is_local)
    with world.running_command():
        world.broadcast_message(command)
        own = inspect_rank(world, config, command)
        return [own, *(world.receive_message(rank, commands.RankResources) for rank in world.others)]


def build_shards(
    world: World, config: TrainConfig, command: commands.BuildShard
) -> tuple[RankWorker, list[commands.ShardContents]]:
    with world.running_command():
        world.broadcast_message(command)
        worker = RankWorker(world, config, command)
        return worker, [
            worker.contents,
            *(world.receive_message(rank, commands.ShardContents) for rank in world.others),
        ]


def _context_placer(
    world: World, worker: RankWorker, degrees: Degrees, model: Any, dtype: torch.dtype, sizing: Sizing, speed: float
) -> ContextPlacer:
    link = worker.cp_link
    machines = [data_rank * degrees.tp // world.per_machine for data_rank in range(degrees.groups)]
    costs = context_costs(model, dtype.itemsize, link.unit_s * speed if link else None)
    return ContextPlacer(context_groups(degrees), machines, sizing.row_tokens, costs)


def _samples_per_micro_batch(job: Job, degrees: Degrees, sizing: Sizing) -> float:
    num_micro_batches = degrees.groups * wanted_micro_batches(degrees, job.config.micro_batches)
    return min(len(job.rows(1)) / num_micro_batches, sizing.micro_tokens / float(job.corpus.lengths.mean()))


def _describe(plan: ParallelPlan, sizing: Sizing) -> str:
    degrees = plan.degrees
    text = f"{degrees.size} processes ({degrees}) each hold up to {sizing.state_bytes / 1e6:,.1f} MB of its state."
    if sizing.scratch_bytes:
        text += " The optimizer state is on disk."
    if degrees.tp > 1:
        text += f" tp splits {len(plan.sublayers)} sublayers"
        if plan.sequence_parallel:
            text += " and the sequence"
        if plan.overlap == "none":
            text += ", with no overlap."
        else:
            text += f", and overlaps its communication by {_OVERLAP_NAMES[plan.overlap]}."
    if degrees.cp > 1:
        text += f" cp splits samples of over {sizing.row_tokens:,} tokens, and shorter ones where that saves time."
    if degrees.pp > 1:
        stages = ", ".join(map(str, plan.blocks_per_stage))
        text += f" The pipeline is {plan.pipeline}, with stages of {stages} blocks."
    return text
