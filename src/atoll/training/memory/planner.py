"""Fits a job into one process's memory: by smaller micro-batches, by recomputation, or by layer-wise offloading."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from atoll.config.layout import Degrees
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.device import best_seconds, free_memory, has_unified_memory, pick_dtype
from atoll.core.errors import UserError
from atoll.core.memory_limit import memory_too_low_error, runtime_bytes
from atoll.core.memory_model import TeacherMemory, fp32_tensor_bytes
from atoll.kernels.quantized.block_types import Q4_1, Q8_0, BlockType
from atoll.kernels.quantized.tensor import quantized_parameters
from atoll.kernels.select import select_training_backend
from atoll.models.footprint import ActivationFootprint, estimate_footprint
from atoll.models.loading import source
from atoll.models.loading.block_types import quantize_meta_model, stored_block_types
from atoll.models.meta_model import MetaModel, WeightSource, prepare_meta_model
from atoll.parallel.offload.placement import MemoryDemand, OffloadPlacement
from atoll.parallel.offload.units import OffloadUnits
from atoll.training.adapter_options import adapters, unmerged_adapter
from atoll.training.executors.sharded.options import max_replicated_experts, shard_fractions
from atoll.training.job import Job, JobInputs
from atoll.training.memory.generation import generation_bytes
from atoll.training.memory.sizing import USABLE_MEMORY_SHARE, MemoryBudget, Sizing, plan_sizes
from atoll.training.memory.sync_copies import accelerator_codec_bytes, num_sync_copies
from atoll.training.micro_batches import ACCELERATOR_TOKENS
from atoll.training.optim.matrices import update_bytes
from atoll.training.sync_options import wanted_sync

_CPU = torch.device("cpu")
_PAGE_CACHE_BYTES_PER_S = 5e9
_STATE_TRANSFERS = 2.25
"""In a step, each byte of state is read and written, and the weights are read once more."""
_LOADING_COPIES = 3
"""The files' pages, fused weights and the flat tensor can all be in memory at once."""
_OFFLOADED_CPU_TOKENS = 1024
_UNIFIED_DEVICE_SHARE = 0.75
"""Of the memory that a GPU shares with the host, the most that the GPU gets. Only what is left counts as the host's."""


@dataclass(frozen=True)
class OffloadPlan:
    meta_model: MetaModel
    units: OffloadUnits
    tiers: OffloadPlacement
    activation_file_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    sizing: Sizing
    offload: OffloadPlan | None = None


def weight_source_of(inputs: JobInputs, config: EvalConfig) -> WeightSource:
    lora = adapters(config, inputs.folder) if isinstance(config, TrainConfig) else unmerged_adapter(inputs.folder)
    return WeightSource(inputs.folder, inputs.model_config, config.seed, config.trust_remote_code, lora)


def free_bytes_per_process(config: EvalConfig, device: torch.device) -> int:
    processes = config.islands * Degrees.parse(config.layout).size if isinstance(config, TrainConfig) else 1
    devices = 1 if device.type == "cpu" else torch.accelerator.device_count()
    processes_per_device = -(-processes // devices)
    return free_memory(device) // processes_per_device


def size_job(job: Job, model: Any, device: torch.device, free_bytes: int, **options: Any) -> Sizing:
    """`options` are passed on to `plan_sizes`."""
    config = job.config
    num_trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    num_state_tensors = job.num_state_tensors(model)
    return plan_sizes(
        model,
        device,
        pick_dtype(config.dtype, device),
        free_bytes=_unreserved(job, device, free_bytes),
        longest_sample=_longest_sample(job) if config.memory else int(job.corpus.lengths.max()),
        batch_size=job.order.batch,
        num_state_tensors=num_state_tensors,
        update_bytes=update_bytes(job.optimizer, model, device.type == "cpu", Degrees.parse(config.layout).size),
        copies=num_sync_copies(config, num_state_tensors),
        codec_bytes=0 if device.type == "cpu" else accelerator_codec_bytes(config, num_trainable),
        saves_memory=job.optimizer.saves_memory,
        micro_tokens=config.micro_tokens,
        recompute=config.recompute,
        shards=shard_fractions(config),
        hot_experts=max_replicated_experts(config, model),
        teacher=_teacher_memory(job),
        **options,
    )


def empty_model_of(job: Job) -> Any:
    """The job's model on the meta device, with its adapters."""
    origin = weight_source_of(job.inputs, job.config)
    model = source.empty_model(origin.model_config, origin.trusted)
    quantize_meta_model(model, _planned_block_types(job, model))
    return origin.lora(model) if origin.lora else model


def _planned_block_types(job: Job, model: Any) -> dict[str, BlockType]:
    """Until the weights have been quantized or downloaded, a type of about the size that they will have."""
    folder = job.inputs.folder
    if not job.is_qlora:
        return {}
    files = source.weight_files(folder)
    if source.is_quantized(folder) and files and all(file.exists() for file in files):
        return stored_block_types(folder, job.config.trust_remote_code)
    block_type = Q8_0 if job.config.quantize == "int8" else Q4_1
    matrices = {name: p for name, p in model.named_parameters() if p.ndim > 1}
    return {name: block_type for name, matrix in matrices.items() if matrix.shape[-1] % block_type.size == 0}


def fit_job(job: Job, device: torch.device, scratch: Path | None) -> MemoryPlan:
    """For an island of one process. Without `scratch`, the disk is not looked at."""
    config = job.config
    is_zeroth_order = config.optimizer == "zo"
    free_bytes = free_bytes_per_process(config, device)
    empty = empty_model_of(job)
    resident = size_job(job, empty, device, free_bytes)
    if resident.fits and not (config.memory or is_zeroth_order):
        return MemoryPlan(resident)

    meta_model = None
    obstacle = ""
    try:
        meta_model = _meta_model_of(job, device, config.dropout and not is_zeroth_order)
    except NotImplementedError as error:
        obstacle = f"{error}, so that it cannot use layer-wise offloading"
    if is_zeroth_order and not meta_model:
        raise UserError(f"This model cannot take --optimizer zo: {obstacle}.")

    budget = training_budget(job, device)
    resident_bytes = math.inf
    if config.memory and not is_zeroth_order:
        model = meta_model.model if meta_model else empty
        footprint = meta_model.footprint if meta_model else estimate_footprint(empty)
        resident, resident_bytes = _under_ceiling(job, model, device, footprint, budget)
        if resident.fits:
            return MemoryPlan(resident)
    if meta_model:
        return _fit_offloaded(job, meta_model, resident, budget, scratch, resident_bytes)
    if config.memory:
        raise _too_little_memory(config, resident_bytes, f"for this run: {obstacle}")
    return MemoryPlan(resident)  # The estimate is cautious, and the machine may have swap.


def fit_shards(
    job: Job, model: Any, device: torch.device, free_bytes: int, other_budgets: Sequence[MemoryBudget] = ()
) -> Sizing:
    """For a rank of a layout. If its shards do not fit, the optimizer state goes to disk."""
    config = job.config
    size = partial(size_job, job, model, device, free_bytes)
    if config.memory and device.type == "cpu":
        footprint = _meta_model_of(job, device, config.dropout).footprint
        smallest = min([memory_budget(config, device), *other_budgets], key=lambda budget: budget.host)
        size = partial(size, footprint=footprint, budget=_beside_generation(job, smallest))
    sizing = size()
    if not sizing.fits:
        sizing = size(moments_on_disk=True)
    if sizing.fits or not sizing.ceiling_bytes:
        return sizing
    reason = f"for the shards of --layout {config.layout}; only a run without --layout can keep its weights on disk"
    raise _too_little_memory(config, sizing.memory_bytes, reason)


def memory_budget(config: EvalConfig, device: torch.device, max_free_bytes: float = math.inf) -> MemoryBudget:
    """At most `max_free_bytes` of the device's memory count as free."""
    runtime = runtime_bytes()
    under_ceiling = (config.memory_bytes or math.inf) - runtime
    on_device = USABLE_MEMORY_SHARE * min(free_bytes_per_process(config, device), max_free_bytes)
    if device.type == "cpu":
        on_host = min(on_device, under_ceiling)
        return MemoryBudget(runtime, on_host, on_host)
    on_host = USABLE_MEMORY_SHARE * free_bytes_per_process(config, _CPU)
    if has_unified_memory(device):
        on_device = min(on_device, _UNIFIED_DEVICE_SHARE * on_host)
        on_host -= on_device
    return MemoryBudget(runtime, min(on_host, under_ceiling), on_device)


def training_budget(job: Job, device: torch.device) -> MemoryBudget:
    """The `memory_budget` without what the job's engines need."""
    free_bytes = _unreserved(job, device, free_bytes_per_process(job.config, device))
    return _beside_generation(job, memory_budget(job.config, device, free_bytes))


def offload_demand(
    meta_model: MetaModel, work: Literal["backward", "probes", "losses"], longest_sample: int, step_tokens: int
) -> MemoryDemand:
    return MemoryDemand(
        OffloadUnits(meta_model.model),
        meta_model.footprint,
        work,
        longest_sample,
        step_tokens,
        has_masks=not meta_model.traits.packed,
        is_cpu=meta_model.backend.device.type == "cpu",
    )


def plan_offloading(
    config: EvalConfig,
    meta_model: MetaModel,
    demand: MemoryDemand,
    budget: MemoryBudget,
    scratch: Path | None,
    resident_bytes: float = math.inf,
) -> tuple[OffloadPlan, int]:
    """The plan for layer-wise offloading, and its peak memory. A refusal quotes `resident_bytes` if that is less."""
    recompute = config.recompute if isinstance(config, TrainConfig) and demand.work == "backward" else "none"
    smallest = demand.smallest(config.micro_tokens, recompute == "all")
    on_device, on_host = demand.need(smallest)
    init_bytes = _random_init_bytes(meta_model)
    host_bytes = max(on_device if demand.is_cpu else on_host, init_bytes)
    one_block = f"one block of this model, with sequences of up to {demand.longest_sample:,} tokens"
    if host_bytes > budget.host:
        reason = f"for even {one_block}"
        if demand.copies:
            reason = f"for the {demand.copies} copies of the weights that this --sync keeps; exact keeps none"
        raise _too_little_memory(config, min(budget.runtime + host_bytes, resident_bytes), reason)
    if on_device > budget.device:
        raise UserError(
            f"Even {one_block}, needs {on_device / 1e6:,.0f} MB of {meta_model.backend.device}. "
            "Lower --seq-len, or add --layout tp=2."
        )

    best_tokens = config.micro_tokens or (_OFFLOADED_CPU_TOKENS if demand.is_cpu else ACCELERATOR_TOKENS)
    placement = demand.fastest(smallest, best_tokens, budget.device, budget.host)
    if scratch:
        may_recompute = recompute == "auto" and placement.activations == "swapped"
        if may_recompute and not _swapping_pays(meta_model, demand, placement, scratch):
            placement = replace(placement, activations="recomputed")
        _check_disk(scratch, demand.state_bytes(placement)["disk"] + demand.activation_file_bytes(placement))
    on_device, on_host = demand.need(placement)
    peak_bytes = budget.runtime + max(on_device if demand.is_cpu else on_host, init_bytes)
    return OffloadPlan(meta_model, demand.units, placement, demand.activation_file_bytes(placement)), peak_bytes


def _fit_offloaded(
    job: Job, meta_model: MetaModel, resident: Sizing, budget: MemoryBudget, scratch: Path | None, resident_bytes: float
) -> MemoryPlan:
    config = job.config
    is_zeroth_order = config.optimizer == "zo"
    longest = _longest_sample(job)
    sync = wanted_sync(config)
    num_state_tensors = job.num_state_tensors(meta_model.model)
    copies = 0
    if sync and sync.kind != "exact" and not is_zeroth_order:
        copies = max(num_sync_copies(config, num_state_tensors), 1)
    demand = offload_demand(
        meta_model, "probes" if is_zeroth_order else "backward", longest, longest * job.samples_per_step
    )
    codec_bytes = accelerator_codec_bytes(config, demand.units.layout.size)
    demand = replace(
        demand,
        teacher=_teacher_memory(job),
        num_state_tensors=num_state_tensors,
        update_bytes=update_bytes(job.optimizer, meta_model.model, demand.is_cpu),
        copies=copies,
        codec_bytes=codec_bytes,
    )
    plan, peak_bytes = plan_offloading(config, meta_model, demand, budget, scratch, resident_bytes)
    state_bytes = demand.state_bytes(plan.tiers)
    sizing = replace(
        resident,
        micro_tokens=plan.tiers.micro_tokens,
        recompute=plan.tiers.activations == "recomputed",
        memory_bytes=peak_bytes,
        state_bytes=state_bytes["device"],
        fits=True,
        ceiling_bytes=budget.ceiling_bytes,
        tiers=plan.tiers,
        scratch_bytes=state_bytes["disk"] + plan.activation_file_bytes,
    )
    return MemoryPlan(sizing, plan)


def _meta_model_of(job: Job, device: torch.device, dropout: bool) -> MetaModel:
    dtype = pick_dtype(job.config.dtype, device)
    backend = select_training_backend(device, dtype, job.config.kernels)
    return prepare_meta_model(weight_source_of(job.inputs, job.config), backend, dropout)


def _random_init_bytes(meta_model: MetaModel) -> int:
    """A model without stored weights is initialized one whole tensor at a time."""
    if source.weight_files(meta_model.origin.folder):
        return 0
    return fp32_tensor_bytes(int(max(parameter.numel() for parameter in meta_model.model.parameters())), 1)


def _check_disk(scratch: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(scratch).free
    if needed_bytes > free_bytes:
        raise UserError(
            f"What does not fit in memory needs {needed_bytes / 1e6:,.0f} MB of disk in {scratch}, which has "
            f"{free_bytes / 1e6:,.0f} MB free. Free some, or give --out a folder on another disk."
        )


def _too_little_memory(config: EvalConfig, needed_bytes: float, reason: str) -> UserError:
    """It blames `--memory`, or else the machine."""
    is_ceiling_too_low = (config.memory_bytes or math.inf) < needed_bytes
    return memory_too_low_error(config.memory if is_ceiling_too_low else None, needed_bytes, reason)


def _unreserved(job: Job, device: torch.device, free_bytes: int) -> int:
    """Training keeps at least half. Whatever the rest is reserved for says so itself if it does not fit."""
    return max(free_bytes - job.reserved_bytes(device), free_bytes // 2)


def _beside_generation(job: Job, budget: MemoryBudget) -> MemoryBudget:
    """The budget without what `--metric` needs under `--memory`, which then counts as the process's own."""
    reserved = generation_bytes(job)
    on_host = budget.host - reserved
    return MemoryBudget(budget.runtime + reserved, on_host, on_host if budget.device == budget.host else budget.device)


def _teacher_memory(job: Job) -> TeacherMemory | None:
    return job.teacher_targets.spec.sizes if job.teacher_targets else None


def _longest_sample(job: Job) -> int:
    return max(int(corpus.lengths.max()) for corpus in (job.corpus, job.eval_corpus) if corpus)


def _under_ceiling(
    job: Job, model: Any, device: torch.device, footprint: ActivationFootprint, budget: MemoryBudget
) -> tuple[Sizing, int]:
    """The sizes with the whole model in memory, and the lowest ceiling under which that could work."""
    size = partial(size_job, job, model, device, free_bytes_per_process(job.config, device), footprint=footprint)
    sizing = size(budget=budget)
    packed = quantized_parameters(model)
    num_unpacked = sizing.parameters - sum(weight.numel() for weight in packed)
    min_bytes = budget.runtime + fp32_tensor_bytes(num_unpacked, _LOADING_COPIES)
    min_bytes += sum(weight.nbytes for weight in packed)
    if device.type == "cpu":
        min_bytes = max(min_bytes, size(budget=replace(budget, device=0)).memory_bytes)
    return replace(sizing, fits=sizing.fits and min_bytes <= budget.ceiling_bytes), min_bytes


def _swapping_pays(meta_model: MetaModel, demand: MemoryDemand, placement: OffloadPlacement, scratch: Path) -> bool:
    """Whether the disk returns activations sooner than recomputation would, and has room beside a checkpoint."""
    state_bytes = demand.state_bytes(placement)["disk"]
    swapped_bytes = demand.activation_file_bytes(placement)
    if 2 * state_bytes + swapped_bytes > shutil.disk_usage(scratch).free:
        return False
    fits_page_cache = state_bytes + swapped_bytes < free_memory(_CPU) - sum(demand.need(placement))
    num_weights = sum(demand.units.num_weights(unit) for unit in (*demand.units.blocks, *demand.units.head))
    forward_s = _multiply_add_s(meta_model, demand.is_cpu) * placement.round_tokens * num_weights
    rate = _PAGE_CACHE_BYTES_PER_S if fits_page_cache else _disk_bytes_per_s(scratch)
    swapping_s = (_STATE_TRANSFERS * state_bytes + 2 * swapped_bytes) / rate
    recomputing_s = max(4 * forward_s, _STATE_TRANSFERS * state_bytes / rate)
    return swapping_s < recomputing_s


def _multiply_add_s(meta_model: MetaModel, is_cpu: bool) -> float:
    backend = meta_model.backend
    side = 768 if is_cpu else 4096
    square = torch.ones(side, side, dtype=backend.dtype, device=backend.device)
    return best_seconds(lambda: backend.linear(square, square), backend.device) / side**3


def _disk_bytes_per_s(folder: Path, num_writes: int = 16) -> float:
    content = os.urandom(4 << 20)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.perf_counter()
        written = sum(file.write(content) for _ in range(num_writes))
        os.fsync(file.fileno())
        return written / (time.perf_counter() - start)
