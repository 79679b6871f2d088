"""`eval`: a model's mean loss per loss token."""

from typing import Any

from atoll.config.train import EvalConfig
from atoll.core.device import free_memory, pick_device, pick_dtype, reuse_buffers, use_threads
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.core.memory_limit import keeping_under
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN_EVAL
from atoll.kernels.base import Backend
from atoll.kernels.select import select_backend
from atoll.models import source
from atoll.models.fused import Fuse
from atoll.models.loss_model import LossModel
from atoll.models.meta_model import draw_outline
from atoll.models.virtual_tokens import load_virtual_tokens
from atoll.parallel.offload.prefetcher import Prefetcher
from atoll.parallel.offload.units import WeightSlots
from atoll.training.executors.layerwise import LayerwiseModel
from atoll.training.executors.local import forward_in_memory
from atoll.training.job import JobInputs, open_inputs, require_data
from atoll.training.memory.planner import demand_of, origin_of, plan_blockwise, room_for
from atoll.training.memory.sizing import plan_sizes
from atoll.training.objectives.sft import CrossEntropy
from atoll.training.source import evaluation_batches


def evaluate(config: EvalConfig) -> dict[str, Any]:
    use_threads(config.threads)
    require_data(config, BUILTIN_EVAL)
    device = pick_device()
    inputs = open_inputs(config).for_evaluation()
    source.require_weights(inputs.folder)
    if config.data and not config.seq_len:
        inputs = inputs.with_whole_chats(config.data)
    corpus = inputs.read(config.data or BUILTIN_EVAL)
    kernels = select_backend(device, pick_dtype(config.dtype, device))
    empty = source.empty_model(inputs.model_config, config.trust_remote_code).requires_grad_(False)
    # Keeping no activations takes no more memory than recomputing them.
    sizing = plan_sizes(
        empty,
        device,
        kernels.dtype,
        free_bytes=free_memory(device),
        longest_row=1,
        micro_tokens=config.micro_tokens,
        recompute="all",
    )
    total_loss = None
    if config.memory or not sizing.fits:
        total_loss = _total_loss_offloaded(config, inputs, corpus, kernels)
    if total_loss is None:
        total_loss = _total_loss_in_memory(config, inputs, corpus, kernels, sizing.micro_tokens)
    stats = corpus.stats
    notes = list(stats.notes)
    if not source.weight_files(inputs.folder):
        notes.append("The model has no weights, so these are random ones.")
    return {"loss": total_loss / stats.scored_tokens, "tokens": stats.scored_tokens, "rows": stats.rows, "notes": notes}


def _total_loss_in_memory(
    config: EvalConfig, inputs: JobInputs, corpus: Corpus, kernels: Backend, micro_tokens: int
) -> float:
    model = source.load_model(inputs.folder, kernels.dtype, config.seed, config.trust_remote_code)
    load_virtual_tokens(model, inputs.folder)
    loss_model = LossModel(model.requires_grad_(False).to(kernels.device), kernels)
    Fuse(kernels, loss_model.packed)(model)
    reuse_buffers()
    batches = evaluation_batches(corpus, range(len(corpus)))
    return sum(forward_in_memory(loss_model, batch, CrossEntropy(), micro_tokens).loss for batch in batches)


def _total_loss_offloaded(config: EvalConfig, inputs: JobInputs, corpus: Corpus, kernels: Backend) -> float | None:
    """With layer-wise offloading. None if the model does not allow that, and no `--memory` demands it."""
    try:
        outline = draw_outline(origin_of(inputs, config), kernels, dropout=False)
    except NotImplementedError as error:
        if config.memory:
            raise UserError(f"This model cannot be evaluated under --memory: {error}. Leave it out.") from None
        return None
    outline.model.requires_grad_(False)
    demand = demand_of(outline, "losses", int(corpus.lengths.max()), corpus.stats.tokens)
    room = room_for(config, kernels.device)
    plan, _ = plan_blockwise(config, outline, demand, room, None)
    slots = WeightSlots(plan.units, plan.tiers.slots, kernels.device)
    loaded = LayerwiseModel(plan, cache_dir("scratch"), slots)
    reuse_buffers()
    with keeping_under(room.ceiling_bytes):
        visit = Prefetcher(loaded.stored, slots).as_one_variant
        batches = evaluation_batches(corpus, range(len(corpus)))
        return sum(loaded.forward(visit, batch, CrossEntropy()).loss for batch in batches)
