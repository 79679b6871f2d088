"""How a job fits one process's memory: whole, with smaller passes or recomputation, or else block by block."""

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
from atoll.core.device import best_seconds, free_memory, pick_dtype
from atoll.core.errors import UserError
from atoll.core.memory_limit import runtime_bytes, too_low
from atoll.kernels.select import select_backend
from atoll.models import source
from atoll.models.footprint import ActivationFootprint, guess
from atoll.models.meta_model import MetaModel, WeightSource, draw_outline
from atoll.parallel.offload.placement import MemoryDemand, OffloadPlacement
from atoll.parallel.offload.units import OffloadUnits
from atoll.training.adapter_options import adapters
from atoll.training.executors.sharded.options import most_hot, shares_of
from atoll.training.job import Job, JobInputs
from atoll.training.memory.sizing import SAFETY, MemoryBudget, Sizing, plan_sizes
from atoll.training.micro_batches import ACCELERATOR_TOKENS
from atoll.training.sync_options import may_exchange, wanted_sync

_CPU = torch.device("cpu")
_CACHE_BYTES_PER_S = 5e9
_STATE_TRIPS = 2.25
"""In a step, each byte of state is read and written, and the weights are read once more."""
_LOADING_COPIES = 3
"""The files' pages, fused weights and the flat tensor can all be in memory at once."""
_BLOCKWISE_CPU_TOKENS = 1024


@dataclass(frozen=True)
class OffloadPlan:
    outline: MetaModel
    units: OffloadUnits
    tiers: OffloadPlacement
    stash_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    sizing: Sizing
    blockwise: OffloadPlan | None = None


def origin_of(inputs: JobInputs, config: EvalConfig) -> WeightSource:
    lora = adapters(config, inputs.folder) if isinstance(config, TrainConfig) else None
    return WeightSource(inputs.folder, inputs.model_config, config.seed, config.trust_remote_code, lora)


def free_for_process(config: EvalConfig, device: torch.device) -> int:
    processes = config.islands * Degrees.parse(config.layout).size if isinstance(config, TrainConfig) else 1
    devices = 1 if device.type == "cpu" else torch.accelerator.device_count()
    return free_memory(device) // -(-processes // devices)


def size_job(job: Job, model: Any, device: torch.device, free_bytes: int, **measured: Any) -> Sizing:
    """`measured` is for `plan_sizes`."""
    config = job.config
    return plan_sizes(
        model,
        device,
        pick_dtype(config.dtype, device),
        free_bytes=_unreserved(job, device, free_bytes),
        longest_row=_longest_row(job) if config.memory else int(job.corpus.lengths.max()),
        rows=job.order.batch,
        moments=job.num_state_tensors,
        copies=_copies(job),
        micro_tokens=config.micro_tokens,
        recompute=config.recompute,
        shares=shares_of(config),
        hot_experts=most_hot(config, model),
        **measured,
    )


def fit_job(job: Job, device: torch.device, scratch: Path | None) -> MemoryPlan:
    """Without `scratch`, the disk is not looked at."""
    config = job.config
    origin = origin_of(job.inputs, job.config)
    free_bytes = free_for_process(job.config, device)
    empty = source.empty_model(origin.model_config, origin.trusted)
    empty = origin.lora(empty) if origin.lora else empty
    whole = size_job(job, empty, device, free_bytes)
    is_zo = config.optimizer == "zo"
    if whole.fits and not (config.memory or is_zo):
        return MemoryPlan(whole)

    outline = None
    hindrance = ""
    try:
        outline = draw_outline(
            origin, select_backend(device, pick_dtype(config.dtype, device)), config.dropout and not is_zo
        )
    except NotImplementedError as error:
        hindrance = f"{error}, so that it cannot run block by block"
    if is_zo and hindrance:
        raise UserError(f"This model cannot take --optimizer zo: {hindrance}.")
    room = room_for(config, device, _unreserved(job, device, free_bytes))
    whole_bytes = math.inf
    if config.memory and not is_zo:
        footprint = outline.footprint if outline else guess(empty)
        whole, whole_bytes = _under_ceiling(job, outline.model if outline else empty, device, footprint, room)
        if whole.fits:
            return MemoryPlan(whole)
    if hindrance or not outline:
        if config.memory:
            raise refusal(config, whole_bytes, f"for this run: {hindrance}")
        return MemoryPlan(whole)  # The estimate is cautious, and the machine may have swap.

    longest = _longest_row(job)
    choice = wanted_sync(config)
    demand = replace(
        demand_of(outline, "probes" if is_zo else "backward", longest, longest * job.samples_per_step),
        moments=job.num_state_tensors,
        copies=0 if is_zo or not choice or choice.kind == "exact" else max(_copies(job), 1),
    )
    plan, memory_bytes = plan_blockwise(config, outline, demand, room, scratch, whole_bytes)
    sizing = replace(whole, micro_tokens=plan.tiers.micro_tokens, recompute=plan.tiers.activations == "recomputed")
    sizing = replace(sizing, memory_bytes=memory_bytes, ceiling_bytes=room.ceiling_bytes, fits=True, tiers=plan.tiers)
    state = demand.state_bytes(plan.tiers)
    return MemoryPlan(
        replace(sizing, state_bytes=state["device"], scratch_bytes=state["disk"] + plan.stash_bytes), plan
    )


def fit_shards(
    job: Job, model: Any, device: torch.device, free_bytes: int, others: Sequence[MemoryBudget] = ()
) -> Sizing:
    """For a process of a layout. If the shards do not fit, the optimiser's go to disk."""
    config = job.config
    size = partial(size_job, job, model, device, free_bytes)
    if config.memory and device.type == "cpu":
        kernels = select_backend(device, pick_dtype(config.dtype, device))
        footprint = draw_outline(origin_of(job.inputs, config), kernels, config.dropout).footprint
        size = partial(size, footprint=footprint, room=min([room_for(config, device), *others], key=lambda r: r.host))
    if (sizing := size()).fits or (sizing := size(moments_on_disk=True)).fits or not sizing.ceiling_bytes:
        return sizing
    reason = f"for the shards of --layout {config.layout}; only a run without --layout can keep its weights on disk"
    raise refusal(config, sizing.memory_bytes, reason)


def room_for(config: EvalConfig, device: torch.device, max_free_bytes: float = math.inf) -> MemoryBudget:
    """At most `max_free_bytes` of the device's memory count as free."""
    runtime = runtime_bytes()
    under_ceiling = (config.memory_bytes or math.inf) - runtime
    on_device = SAFETY * min(free_for_process(config, device), max_free_bytes)
    if device.type == "cpu":
        on_host = min(on_device, under_ceiling)
        return MemoryBudget(runtime, on_host, on_host)
    return MemoryBudget(runtime, min(SAFETY * free_for_process(config, _CPU), under_ceiling), on_device)


def demand_of(
    outline: MetaModel, work: Literal["backward", "probes", "losses"], longest: int, tokens: int
) -> MemoryDemand:
    is_cpu = outline.kernels.device.type == "cpu"
    return MemoryDemand(
        OffloadUnits(outline.model), outline.footprint, work, longest, tokens, not outline.traits.packed, is_cpu
    )


def plan_blockwise(
    config: EvalConfig,
    outline: MetaModel,
    demand: MemoryDemand,
    room: MemoryBudget,
    scratch: Path | None,
    otherwise: float = math.inf,
) -> tuple[OffloadPlan, int]:
    """The plan and its peak, or a refusal. `otherwise` is the least memory that another way needs."""
    recompute = config.recompute if isinstance(config, TrainConfig) and demand.work == "backward" else "none"
    least = demand.smallest(config.micro_tokens, recompute == "all")
    on_device, on_host = demand.need(least)
    is_drawn = not source.weight_files(outline.origin.folder)  # One whole tensor at a time.
    drawing = 4 * max(parameter.numel() for parameter in outline.model.parameters()) * is_drawn
    if (resident := max(on_device if demand.is_cpu else on_host, drawing)) > room.host:
        reason = f"for even one block of this model, with rows of up to {demand.longest_row:,} tokens"
        if demand.copies:
            reason = f"for the {demand.copies} copies of the weights that this --sync keeps; exact keeps none"
        raise refusal(config, min(room.runtime + resident, otherwise), reason)
    if on_device > room.device:
        raise UserError(
            f"Even one block of this model, with rows of up to {demand.longest_row:,} tokens, needs "
            f"{on_device / 1e6:,.0f} MB of {outline.kernels.device}. Lower --seq-len, or add --layout tp=2."
        )
    best = config.micro_tokens or (_BLOCKWISE_CPU_TOKENS if demand.is_cpu else ACCELERATOR_TOKENS)
    tiers = demand.fastest(least, best, room.device, room.host)
    if scratch and demand.work == "backward" and tiers.activations == "swapped" and recompute == "auto":
        tiers = tiers if _swapping_pays(outline, demand, tiers, scratch) else replace(tiers, activations="recomputed")
    disk_bytes = demand.state_bytes(tiers)["disk"] + demand.stash_bytes(tiers)
    if scratch and disk_bytes > (free := shutil.disk_usage(scratch).free):
        raise UserError(
            f"What does not fit in memory needs {disk_bytes / 1e6:,.0f} MB of disk in {scratch}, which has "
            f"{free / 1e6:,.0f} MB free. Free some, or give --out a folder on another disk."
        )
    peak = room.runtime + max(demand.need(tiers)[not demand.is_cpu], drawing)
    return OffloadPlan(outline, demand.units, tiers, demand.stash_bytes(tiers)), peak


def refusal(config: EvalConfig, needed_bytes: float, reason: str) -> UserError:
    """It blames `--memory`, or else the machine."""
    return too_low(config.memory if (config.memory_bytes or math.inf) < needed_bytes else None, needed_bytes, reason)


def _unreserved(job: Job, device: torch.device, free_bytes: int) -> int:
    """Training keeps at least half. Whatever the rest is reserved for says so itself if it does not fit."""
    return max(free_bytes - job.reserved_bytes(device), free_bytes // 2)


def _longest_row(job: Job) -> int:
    return max(int(corpus.lengths.max()) for corpus in (job.corpus, job.eval_corpus) if corpus)


def _copies(job: Job) -> int:
    config = job.config
    choice = wanted_sync(job.config)
    if config.optimizer == "zo":
        return 0
    copies = choice.copies(config.first_islands) if choice else int(may_exchange(config))
    if config.memory and choice and choice.kind != "exact":
        # Messages are on their way, and the last ones are kept for an island that may lack them.
        messages = (1 + max(config.first_islands, 2)) * (2 + choice.delay // choice.every)
        copies += 1 + (messages if choice.codec == "fp32" else math.ceil(messages / 2))
    if config.memory and config.snapshot_every and (choice.steps_alone if choice else may_exchange(config)):
        # Two generations, and a third while it is made: the weights, parity, moments and the policy's state.
        copies += 3 * (3 + job.num_state_tensors + (choice.copies(config.first_islands) if choice else 1))
    return copies


def _under_ceiling(
    job: Job, model: Any, device: torch.device, footprint: ActivationFootprint, room: MemoryBudget
) -> tuple[Sizing, int]:
    """With the whole model in memory, and the least that this could do with."""
    free_bytes = free_for_process(job.config, device)
    sizing = size_job(job, model, device, free_bytes, footprint=footprint, room=room)
    least = room.runtime + 4 * _LOADING_COPIES * sizing.parameters
    if device.type == "cpu":
        tight = size_job(job, model, device, free_bytes, footprint=footprint, room=replace(room, device=0))
        least = max(least, tight.memory_bytes)
    return replace(sizing, fits=sizing.fits and least <= room.ceiling_bytes), least


def _swapping_pays(outline: MetaModel, demand: MemoryDemand, tiers: OffloadPlacement, scratch: Path) -> bool:
    """Whether the disk brings activations back sooner than a second forward would, and has room beside a checkpoint."""
    state = demand.state_bytes(tiers)["disk"]
    stash = demand.stash_bytes(tiers)
    if 2 * state + stash > shutil.disk_usage(scratch).free:
        return False
    kernels = outline.kernels
    is_cached = state + stash < free_memory(_CPU) - sum(demand.need(tiers))
    square = torch.ones(side := 768 if demand.is_cpu else 4096, side, dtype=kernels.dtype, device=kernels.device)
    product_s = best_seconds(lambda: kernels.linear(square, square), kernels.device) / side**3
    forward_s = product_s * tiers.round_tokens * sum(unit.size() for unit in (*demand.units.blocks, *demand.units.head))
    rate = _CACHE_BYTES_PER_S if is_cached else _disk_bytes_per_s(scratch)
    return (_STATE_TRIPS * state + 2 * stash) / rate < max(4 * forward_s, _STATE_TRIPS * state / rate)


def _disk_bytes_per_s(folder: Path, num_pieces: int = 16) -> float:
    piece = os.urandom(4 << 20)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.perf_counter()
        written = sum(file.write(piece) for _ in range(num_pieces))
        os.fsync(file.fileno())
        return written / (time.perf_counter() - start)
