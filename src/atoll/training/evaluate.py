"""`eval`: a model's mean loss per scored token."""

from typing import Any

from atoll.config.train import EvalConfig
from atoll.core.device import free_memory, pick_device, pick_dtype, reuse_buffers, use_threads
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.core.memory_limit import keeping_under
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN_EVAL
from atoll.models import source
from atoll.models.fused import Fuse
from atoll.models.kernels import Kernels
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
    kernels = Kernels(device, pick_dtype(config.dtype, device))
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
    total = _block_by_block(config, inputs, corpus, kernels) if config.memory or not sizing.fits else None
    if total is None:
        model = source.load_model(inputs.folder, kernels.dtype, config.seed, config.trust_remote_code)
        load_virtual_tokens(model, inputs.folder)
        loss_model = LossModel(model.requires_grad_(False).to(device), kernels)
        Fuse(kernels, loss_model.packed)(model)
        reuse_buffers()
        batches = evaluation_batches(corpus, range(len(corpus)))
        total = sum(forward_in_memory(loss_model, batch, CrossEntropy(), sizing.micro_tokens).loss for batch in batches)
    stats = corpus.stats
    loss = total / corpus.stats.scored_tokens
    random = ["The model has no weights, so these are random ones."] * (not source.weight_files(inputs.folder))
    return {"loss": loss, "tokens": stats.scored_tokens, "rows": stats.rows, "notes": [*stats.notes, *random]}


def _block_by_block(config: EvalConfig, inputs: JobInputs, corpus: Corpus, kernels: Kernels) -> float | None:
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
    loaded = LayerwiseModel(
        plan, cache_dir("scratch"), slots := WeightSlots(plan.units, plan.tiers.slots, kernels.device)
    )
    reuse_buffers()
    with keeping_under(room.ceiling_bytes):
        visit = Prefetcher(loaded.stored, slots).as_one_variant
        batches = evaluation_batches(corpus, range(len(corpus)))
        return sum(loaded.forward(visit, batch, CrossEntropy()).loss for batch in batches)
