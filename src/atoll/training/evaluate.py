"""`eval`: a model's mean loss per loss token."""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from atoll.calibration.folder import quantized_folder
from atoll.config import combinations
from atoll.config.train import EvalConfig
from atoll.core.device import free_memory, pick_device, pick_dtype, reuse_buffers, use_threads
from atoll.core.errors import Float16Overflow, UserError
from atoll.core.files import cache_dir
from atoll.core.memory_limit import enforce_memory_limit
from atoll.core.progress import ProgressDisplay
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN_EVAL
from atoll.kernels.base import Backend
from atoll.kernels.select import select_training_backend
from atoll.models.adapters.virtual_tokens import load_virtual_tokens
from atoll.models.fused import Fuse
from atoll.models.loading import source
from atoll.models.loading.block_types import quantize_meta_model, stored_block_types
from atoll.models.loss_model import LossModel
from atoll.models.meta_model import prepare_meta_model
from atoll.parallel.offload.prefetcher import Prefetcher
from atoll.parallel.offload.units import WeightSlots
from atoll.training.adapter_options import unmerged_adapter
from atoll.training.executors.layerwise import LayerwiseModel
from atoll.training.executors.local import forward_in_memory
from atoll.training.job import JobInputs, open_inputs, require_data
from atoll.training.memory.planner import memory_budget, offload_demand, plan_offloading, weight_source_of
from atoll.training.memory.sizing import plan_sizes
from atoll.training.objectives.sft import CrossEntropy
from atoll.training.resident_model import load_with_adapters
from atoll.training.source import evaluation_batches


def evaluate(config: EvalConfig) -> dict[str, Any]:
    combinations.check(combinations.QUANTIZATION, config)
    use_threads(config.threads)
    require_data(config, BUILTIN_EVAL)
    device = pick_device(config.device)
    inputs = open_inputs(config).for_evaluation()
    source.require_weights(inputs.folder)
    if config.data and not config.seq_len:
        inputs = inputs.with_whole_chats(config.data)
    corpus = inputs.read(config.data or BUILTIN_EVAL)
    with closing(ProgressDisplay()) as display:
        # Not calibrated on --data, which would flatter its loss.
        folder = quantized_folder(inputs.folder, config, display.say, None, device, config.memory_bytes)
    has_weights = bool(source.weight_files(inputs.folder))
    inputs = replace(inputs, folder=folder)
    backend = select_training_backend(device, pick_dtype(config.dtype, device), config.kernels)
    empty = source.empty_model(inputs.model_config, config.trust_remote_code).requires_grad_(False)
    quantize_meta_model(empty, stored_block_types(inputs.folder, config.trust_remote_code))
    # Keeping no activations takes no more memory than recomputing them.
    sizing = plan_sizes(
        empty,
        device,
        backend.dtype,
        free_bytes=free_memory(device),
        longest_sample=1,
        micro_tokens=config.micro_tokens,
        recompute="all",
    )
    total_loss = None
    if config.memory or not sizing.fits:
        total_loss = _total_loss_offloaded(config, inputs, corpus, backend)
    if total_loss is None:
        total_loss = _total_loss_in_memory(config, inputs, corpus, backend, sizing.micro_tokens)
    if backend.dtype == torch.float16 and not math.isfinite(total_loss):
        raise Float16Overflow
    stats = corpus.stats
    notes = list(stats.notes)
    if not has_weights:
        notes.append("The model has no weights, so these are random ones.")
    return {"loss": total_loss / stats.scored_tokens, "tokens": stats.scored_tokens, "rows": stats.rows, "notes": notes}


def _total_loss_in_memory(
    config: EvalConfig, inputs: JobInputs, corpus: Corpus, backend: Backend, micro_tokens: int
) -> float:
    model = load_with_adapters(inputs.folder, unmerged_adapter(inputs.folder), backend.dtype, config)
    load_virtual_tokens(model, inputs.folder)
    loss_model = LossModel(model.requires_grad_(False).to(backend.device), backend)
    Fuse(backend, loss_model.packed)(model)
    reuse_buffers()
    batches = evaluation_batches(corpus, range(len(corpus)))
    return sum(forward_in_memory(loss_model, batch, CrossEntropy(), micro_tokens).loss for batch in batches)


def _total_loss_offloaded(config: EvalConfig, inputs: JobInputs, corpus: Corpus, backend: Backend) -> float | None:
    """With layer-wise offloading. None if the model does not allow that, and no `--memory` demands it."""
    try:
        meta_model = prepare_meta_model(weight_source_of(inputs, config), backend, dropout=False)
    except NotImplementedError as error:
        if config.memory:
            raise UserError(f"This model cannot be evaluated under --memory: {error}. Leave it out.") from None
        return None
    meta_model.model.requires_grad_(False)
    demand = offload_demand(meta_model, "losses", int(corpus.lengths.max()), corpus.stats.tokens)
    room = memory_budget(config, backend.device)
    plan, _ = plan_offloading(config, meta_model, demand, room, None)
    slots = WeightSlots(plan.units, plan.tiers.slots, backend.device)
    loaded = LayerwiseModel(plan, cache_dir("scratch"), slots)
    reuse_buffers()
    with enforce_memory_limit(room.ceiling_bytes):
        visit = Prefetcher(loaded.stored, slots, matmul_dtype=backend.dtype).as_one_variant
        batches = evaluation_batches(corpus, range(len(corpus)))
        return sum(loaded.forward(visit, batch, CrossEntropy()).loss for batch in batches)
