"""From a job to its `Learner`: choose the executor, load the model, and put the parts together."""

from pathlib import Path

import torch

from atoll.core.device import pick_dtype, release_memory, reuse_buffers
from atoll.core.seeds import derive
from atoll.kernels.select import select_training_backend
from atoll.models.fused import Fuse
from atoll.models.loss_model import LossModel
from atoll.models.transforms import Recompute, Transform
from atoll.training.adapter_options import adapters
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.balance_loss import uses_balance_loss
from atoll.training.executors.loaded import LoadedExecutor, describe_ceiling, describe_step
from atoll.training.executors.local import LocalExecutor
from atoll.training.executors.loss_scaling import LossScalingExecutor
from atoll.training.executors.pooled.build import load_pooled
from atoll.training.executors.sharded.build import load_sharded
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.planner import OffloadPlan, fit_job, free_bytes_per_process, size_job
from atoll.training.memory.sizing import Sizing
from atoll.training.parts import TrainingParts, training_parts
from atoll.training.reference import ReferenceCache
from atoll.training.resident_model import load_with_adapters


def build_learner(
    job: Job,
    device: torch.device,
    scratch: Path,
    world: World | None = None,
    parts: TrainingParts | None = None,
) -> tuple[Learner, Sizing, str]:
    """The learner, its sizes, and a description of how the model runs.

    `world` holds the ranks of a `--layout`. `scratch` is the run's folder, which also takes nameless files.
    """
    parts = parts or training_parts(job.config)
    if job.config.pool:
        loaded = load_pooled(job, device, scratch, world)
    elif world:
        loaded = load_sharded(job, world, scratch)
    else:
        loaded = _load_in_one_process(job, device, scratch, parts)
    executor = parts.gradient_estimator(job, loaded.executor)
    if pick_dtype(job.config.dtype, world.device if world else device) == torch.float16:
        executor = LossScalingExecutor(executor, is_sweep=bool(job.config.sweep))
    release_memory()  # What loading has freed would otherwise lie beside the optimizer state.
    optimizer = parts.optimizer(job, executor)
    reference_cache = None
    if job.objective.needs_reference_sums:
        executor.keep_starting_weights(scratch)
        reference_cache = ReferenceCache(RunDirectory(scratch).reference_logprobs, _reference_id(job, device))
    learner = Learner(job, parts.source(job), job.objective, executor, optimizer, reference_cache)
    release_memory()
    reuse_buffers()
    return learner, loaded.sizing, loaded.summary + describe_ceiling(job.config, loaded.sizing)


def _reference_id(job: Job, device: torch.device) -> str:
    """Precision and kernels may change on resuming, and the reference must be rounded as the policy is."""
    computation = pick_dtype(job.config.dtype, device), device.type, job.config.kernels
    return f"{derive(str(sorted(job.identity.items())), str(computation)):x}"


def _load_in_one_process(job: Job, device: torch.device, scratch: Path, parts: TrainingParts) -> LoadedExecutor:
    plan = fit_job(job, device, scratch)
    if plan.offload:
        return _load_offloaded(job, plan.offload, plan.sizing, scratch, parts)
    return _load_local(job, device, plan.sizing)


def _load_offloaded(job: Job, plan: OffloadPlan, sizing: Sizing, scratch: Path, parts: TrainingParts) -> LoadedExecutor:
    meta_model = plan.meta_model
    summary = describe_step(
        job.config, meta_model.model, sizing, meta_model.backend.dtype, meta_model.backend.device, meta_model.traits
    )
    executor = parts.offloaded_executor(job, plan, scratch)
    return LoadedExecutor(executor, sizing, f"{summary} {executor.describe()}")


def _load_local(job: Job, device: torch.device, sizing: Sizing) -> LoadedExecutor:
    config = job.config
    backend = select_training_backend(device, pick_dtype(config.dtype, device), config.kernels)
    free_bytes = free_bytes_per_process(config, device)
    # Trained weights are fp32 under mixed precision too. Frozen ones need no more than the compute type.
    stored_dtype = backend.dtype if config.lora else torch.float32
    # Adapters go first: fusing merges them too.
    model = load_with_adapters(job.inputs.folder, adapters(config, job.inputs.folder), stored_dtype, config)
    if not config.memory:
        sizing = size_job(job, model, device, free_bytes)  # The files may untie the head.
    loss_model = LossModel(model.to(device), backend, config.dropout)
    transforms: list[Transform] = [Fuse(backend, loss_model.packed)]
    if sizing.recompute:
        transforms.append(Recompute(sizing.kept_tokens))
    for transform in transforms:
        transform(model)
    summary = describe_step(config, model, sizing, backend.dtype, device, loss_model)
    return LoadedExecutor(LocalExecutor(loss_model, sizing, uses_balance_loss(config)), sizing, summary)
