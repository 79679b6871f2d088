"""From a job to a sharded learner: try the model, arrange it, and send each process its weights."""

from dataclasses import replace
from pathlib import Path

import torch

from atoll.core.device import pick_dtype, release_memory
from atoll.core.errors import UserError
from atoll.core.layout import Layout
from atoll.models.adapter_limits import obstacle_to_sharding
from atoll.models.arena import in_order
from atoll.models.fused import fuse_as_tried, has_pairs
from atoll.models.kernels import Kernels
from atoll.models.standin import stand_in
from atoll.parallel.arrangement import Arrangement
from atoll.parallel.degrees import Degrees
from atoll.parallel.mesh import context_teams
from atoll.training.balance import describe_balance
from atoll.training.build import describe_ceiling, describe_step
from atoll.training.fitting import fit_shards, origin_of
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.optimizers import MOMENTS
from atoll.training.passes import wanted_batches
from atoll.training.sharded import orders
from atoll.training.sharded.dealer import Dealer, Lender
from atoll.training.sharded.flags import check_options
from atoll.training.sharded.learner import Sharded
from atoll.training.sharded.mirror import Mirror
from atoll.training.sharded.options import arrange, settle_overlap
from atoll.training.sharded.spreading import Pool, prices_of
from atoll.training.sharded.worker import Worker, means
from atoll.training.sharded.world import World
from atoll.training.sizing import Sizing
from atoll.training.sync_options import may_exchange
from atoll.training.zo.learner import ZerothOrder

_OVERLAPS = {"tiles": "T3's tiles", "halves": "TokenWeave's halves", "ladder": "Ladder residuals"}


def build_sharded(job: Job, world: World, scratch: Path) -> tuple[Learner, Sizing, str]:
    """As `build_learner`. Whole tensors lie in nameless files in `scratch`."""
    config, origin, is_zo = job.config, origin_of(job.inputs, job.config), job.config.optimizer == "zo"
    dtype, lora, trusted = pick_dtype(config.dtype, world.device), origin.lora, origin.trusted
    degrees = check_options(config)
    if lora and lora.continued:
        obstacle = obstacle_to_sharding(lora(origin.skeleton(origin.model_config)), lora.has_dropout)
        if obstacle:
            raise UserError(f"This run cannot take --layout {config.layout}: {obstacle}. --islands works with any.")
    with world.at_work():
        world.tell_all(survey := orders.Survey(times=degrees.pp * degrees.cp > 1 and not world.is_local))
        found = [means(world, config, survey), *(world.hear(rank, orders.Means) for rank in world.others)]

    model_config = origin.as_loaded()
    model, tried = origin.skeleton(model_config), stand_in(model_config, trusted)
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    arrangement = arrange(config, model, tried, [each.speed for each in found])
    drawn = origin.draw_adapters(tried, dtype)
    del tried
    model = lora(model) if lora else model
    sizing = fit_shards(job, model, world.device, min(each.free_bytes for each in found), [each.room for each in found])
    # As one process would have them, so that islands of any layouts can exchange.
    fuse_as_tried(model, Kernels(torch.device("cpu"), dtype), arrangement.traits.packed)
    overlap = settle_overlap(config, arrangement, has_pairs(model), _rows_per_pass(job, degrees, sizing))
    arrangement = replace(arrangement, recompute=sizing.recompute, overlap=overlap)
    layout = Layout({name: tuple(p.shape) for name, p in in_order(model).items() if p.requires_grad})

    text, tied = (origin.folder / "config.json").read_text("utf-8"), model_config.tie_word_embeddings
    recipe = config.optimizer, config.weight_decay, config.clip, bool(sizing.scratch_bytes)
    setup = orders.Setup(text, tied, frozen, lora, arrangement, str(dtype).removeprefix("torch."), *recipe)
    with world.at_work():
        world.tell_all(setup)
        worker = Worker(world, config, setup)
        holdings = [worker.holdings, *(world.hear(rank, orders.Holdings) for rank in world.others)]
    mirror = Mirror(
        world, worker, holdings, layout, MOMENTS[config.optimizer], scratch, may_exchange(config) and not is_zo
    )
    with origin.values(model, drawn, scratch) as wholes:
        for name, buffer in worker.buffers.items():
            buffer.copy_(wholes[name])
        mirror.scatter(orders.INITIAL, wholes)
    del wholes
    release_memory()

    pool = None
    if degrees.cp > 1:
        link, machines = worker.context_link, [g * degrees.tp // world.per_machine for g in range(degrees.groups)]
        prices = prices_of(model, dtype.itemsize, link.unit_s * min(each.speed for each in found) if link else None)
        pool = Pool(context_teams(degrees), machines, sizing.row_tokens, prices)
    dealer = Dealer(config, arrangement, sizing.micro_tokens, pool)
    learner = Sharded(job, world, worker, mirror, dealer, Lender(config, arrangement, model, dtype))
    sizing = replace(sizing, state_bytes=max(each.state_bytes for each in holdings))
    summary = describe_step(sizing, dtype, world.device, arrangement.traits.packed, arrangement.traits.random)
    summary += describe_balance(config, model)
    summary += f" {_describe(arrangement, sizing)}{describe_ceiling(config, sizing)}"
    return ZerothOrder(job, learner) if is_zo else learner, sizing, summary


def _rows_per_pass(job: Job, degrees: Degrees, sizing: Sizing) -> float:
    passes = degrees.groups * wanted_batches(degrees, job.config.micro_batches)
    return min(len(job.rows(1)) / passes, sizing.micro_tokens / float(job.corpus.lengths.mean()))


def _describe(arrangement: Arrangement, sizing: Sizing) -> str:
    degrees = arrangement.degrees
    text = f"{degrees.size} processes ({degrees}) each hold up to {sizing.state_bytes / 1e6:,.1f} MB of its state."
    text += " The optimiser's state is on disk." * bool(sizing.scratch_bytes)
    if degrees.tp > 1:
        hidden = _OVERLAPS.get(arrangement.overlap)
        text += f" tp splits {len(arrangement.sublayers)} sublayers{' and the sequence' * arrangement.sequence}"
        text += f", and overlaps its transfers by {hidden}." if hidden else ", with no overlap."
    if degrees.cp > 1:
        text += f" cp splits rows of over {sizing.row_tokens:,} tokens, and shorter ones where that saves time."
    if degrees.pp > 1:
        text += (
            f" The pipeline is {arrangement.pipeline}, with stages of {', '.join(map(str, arrangement.stages))} blocks."
        )
    return text
