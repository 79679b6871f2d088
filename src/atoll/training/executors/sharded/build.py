"""From a job to a sharded executor: try the model, arrange it, and send each process its weights."""

from dataclasses import replace
from pathlib import Path

import torch

from atoll.config.layout import Degrees
from atoll.core.device import pick_dtype, release_memory
from atoll.core.errors import UserError
from atoll.core.flat_index import FlatIndex
from atoll.models.adapter_limits import obstacle_to_sharding
from atoll.models.dummy_model import stand_in
from atoll.models.flat_params import in_order
from atoll.models.fused import fuse_as_tried, has_pairs
from atoll.models.kernels import Kernels
from atoll.parallel.mesh import context_teams
from atoll.parallel.plan import ParallelPlan
from atoll.training.executors.loaded import LoadedExecutor, describe_step
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.context_placement import ContextPlacer, context_costs
from atoll.training.executors.sharded.executor import ShardedExecutor
from atoll.training.executors.sharded.flags import check_options
from atoll.training.executors.sharded.options import arrange, settle_overlap
from atoll.training.executors.sharded.params import ShardAccess
from atoll.training.executors.sharded.sharder import ExpertReplicator, MicroBatchSharder
from atoll.training.executors.sharded.worker import RankWorker, means
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.memory.planner import fit_shards, origin_of
from atoll.training.memory.sizing import Sizing
from atoll.training.micro_batches import wanted_batches
from atoll.training.sync_options import may_exchange

_OVERLAPS = {"tiles": "T3's tiles", "halves": "TokenWeave's halves", "ladder": "Ladder residuals"}


def load_sharded(job: Job, world: World, scratch: Path) -> LoadedExecutor:
    """Whole tensors lie in nameless files in `scratch`."""
    config = job.config
    origin = origin_of(job.inputs, job.config)
    is_zo = job.config.optimizer == "zo"
    dtype = pick_dtype(config.dtype, world.device)
    lora = origin.lora
    trusted = origin.trusted
    degrees = check_options(config)
    if lora and lora.continued:
        obstacle = obstacle_to_sharding(lora(origin.skeleton(origin.model_config)), lora.has_dropout)
        if obstacle:
            raise UserError(f"This run cannot take --layout {config.layout}: {obstacle}. --islands works with any.")
    with world.at_work():
        world.tell_all(survey := commands.Inspect(times=degrees.pp * degrees.cp > 1 and not world.is_local))
        found = [means(world, config, survey), *(world.hear(rank, commands.RankResources) for rank in world.others)]

    model_config = origin.as_loaded()
    model = origin.skeleton(model_config)
    tried = stand_in(model_config, trusted)
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    parallel_plan = arrange(config, model, tried, [each.speed for each in found])
    drawn = origin.draw_adapters(tried, dtype)
    del tried
    model = lora(model) if lora else model
    sizing = fit_shards(job, model, world.device, min(each.free_bytes for each in found), [each.room for each in found])
    # As one process would have them, so that islands of any layouts can exchange.
    fuse_as_tried(model, Kernels(torch.device("cpu"), dtype), parallel_plan.traits.packed)
    overlap = settle_overlap(config, parallel_plan, has_pairs(model), _rows_per_pass(job, degrees, sizing))
    parallel_plan = replace(parallel_plan, recompute=sizing.recompute, overlap=overlap)
    layout = FlatIndex({name: tuple(p.shape) for name, p in in_order(model).items() if p.requires_grad})

    text = (origin.folder / "config.json").read_text("utf-8")
    tied = model_config.tie_word_embeddings
    state_on_disk = bool(sizing.scratch_bytes)
    setup = commands.BuildShard(
        text, tied, frozen, lora, parallel_plan, str(dtype).removeprefix("torch."), state_on_disk
    )
    with world.at_work():
        world.tell_all(setup)
        worker = RankWorker(world, config, setup)
        holdings = [worker.holdings, *(world.hear(rank, commands.ShardContents) for rank in world.others)]
    shards = ShardAccess(world, worker, holdings, layout, scratch, has_gradients=may_exchange(config) and not is_zo)
    with origin.values(model, drawn, scratch) as wholes:
        for name, buffer in worker.buffers.items():
            buffer.copy_(wholes[name])
        shards.scatter(commands.INITIAL, wholes)
    del wholes
    release_memory()

    pool = None
    if degrees.cp > 1:
        link = worker.context_link
        machines = [g * degrees.tp // world.per_machine for g in range(degrees.groups)]
        prices = context_costs(model, dtype.itemsize, link.unit_s * min(each.speed for each in found) if link else None)
        pool = ContextPlacer(context_teams(degrees), machines, sizing.row_tokens, prices)
    sharder = MicroBatchSharder(config, parallel_plan, sizing.micro_tokens, pool)
    executor = ShardedExecutor(world, degrees, shards, sharder, ExpertReplicator(config, parallel_plan, model, dtype))
    bytes_per_weight = 0 if state_on_disk else 4 * job.num_state_tensors
    state_bytes = max(each.state_bytes + bytes_per_weight * each.num_trained for each in holdings)
    sizing = replace(sizing, state_bytes=state_bytes)
    summary = describe_step(config, model, sizing, dtype, world.device, parallel_plan.traits)
    return LoadedExecutor(executor, sizing, f"{summary} {_describe(parallel_plan, sizing)}")


def _rows_per_pass(job: Job, degrees: Degrees, sizing: Sizing) -> float:
    passes = degrees.groups * wanted_batches(degrees, job.config.micro_batches)
    return min(len(job.rows(1)) / passes, sizing.micro_tokens / float(job.corpus.lengths.mean()))


def _describe(parallel_plan: ParallelPlan, sizing: Sizing) -> str:
    degrees = parallel_plan.degrees
    text = f"{degrees.size} processes ({degrees}) each hold up to {sizing.state_bytes / 1e6:,.1f} MB of its state."
    text += " The optimiser's state is on disk." * bool(sizing.scratch_bytes)
    if degrees.tp > 1:
        hidden = _OVERLAPS.get(parallel_plan.overlap)
        text += f" tp splits {len(parallel_plan.sublayers)} sublayers{' and the sequence' * parallel_plan.sequence}"
        text += f", and overlaps its transfers by {hidden}." if hidden else ", with no overlap."
    if degrees.cp > 1:
        text += f" cp splits rows of over {sizing.row_tokens:,} tokens, and shorter ones where that saves time."
    if degrees.pp > 1:
        stages = ", ".join(map(str, parallel_plan.stages))
        text += f" The pipeline is {parallel_plan.pipeline}, with stages of {stages} blocks."
    return text
