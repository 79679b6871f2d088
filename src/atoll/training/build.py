"""From a job to a learner: load the model, size the step, and apply the transforms in their order."""

from pathlib import Path

import torch

from atoll.config.train import TrainConfig
from atoll.core.device import pick_dtype, release_memory, reuse_buffers
from atoll.methods.federated.site import Site
from atoll.methods.sweep import Sweep
from atoll.methods.zeroth_order.executor import ZerothOrder
from atoll.methods.zeroth_order.layerwise import OnePass
from atoll.models import source
from atoll.models.fused import Fuse
from atoll.models.kernels import Kernels
from atoll.models.loss_model import LossModel
from atoll.models.starting_point import load_starting_adapter
from atoll.models.transforms import Recompute, Transform
from atoll.training.adapter_options import adapters
from atoll.training.balance_loss import describe_balance
from atoll.training.executors.offloaded import OffloadedExecutor
from atoll.training.job import Job
from atoll.training.learner import Backprop, Learner
from atoll.training.memory.planner import OffloadPlan, fit_job, free_for_process, size_job
from atoll.training.memory.sizing import Sizing
from atoll.training.sync_options import wanted_sync


def _for_job(job: Job, learner: Backprop) -> Learner:
    if job.is_federated and (choice := wanted_sync(job.config)):
        return Site(job, learner, choice)
    return Sweep(job, learner) if job.config.sweep else learner


def build_learner(job: Job, device: torch.device, scratch: Path) -> tuple[Learner, Sizing, str]:
    """The learner, its sizes, and words on the path that the model takes. Nameless files may go to `scratch`."""
    fit = fit_job(job, device, scratch)
    if fit.blockwise:
        learner, sizing, summary = _blockwise(job, fit.blockwise, fit.sizing, scratch)
    else:
        loss_model, sizing, summary = load_whole(job, device, fit.sizing)
        learner = _for_job(job, Backprop(job, loss_model, sizing.micro_tokens))
    release_memory()
    reuse_buffers()
    return learner, sizing, summary + describe_ceiling(job.config, sizing)


def _blockwise(job: Job, plan: OffloadPlan, sizing: Sizing, scratch: Path) -> tuple[Learner, Sizing, str]:
    kernels, traits = plan.outline.kernels, plan.outline.traits
    summary = describe_step(sizing, kernels.dtype, kernels.device, traits.packed, traits.random)
    summary += describe_balance(job.config, plan.outline.model)
    if job.config.optimizer == "zo":
        prober = OnePass(job, plan, scratch)
        return ZerothOrder(job, prober), sizing, f"{summary} {prober.describe()}"
    learner = OffloadedExecutor(job, plan, scratch)
    return learner, sizing, f"{summary} {learner.describe()}"


def load_whole(
    job: Job, device: torch.device, sizing: Sizing | None = None, kept_bytes: int = 0
) -> tuple[LossModel, Sizing, str]:
    """A `sizing` is needed only under a ceiling. `kept_bytes` of the free memory are for something else."""
    config, dtype = job.config, pick_dtype(job.config.dtype, device)
    free_bytes = free_for_process(config, device) - kept_bytes
    # Trained weights are fp32, whatever the products are. Frozen ones need no more than the products do.
    stored = dtype if config.lora else torch.float32
    model = source.load_model(job.inputs.folder, stored, config.seed, config.trust_remote_code)
    # Adapters go first: fusing merges them too. They are drawn on the CPU, so every kind of device gets the same.
    if lora := adapters(config, job.inputs.folder):
        model = lora(model)
        load_starting_adapter(model, job.inputs.folder)
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.float()  # A CPU takes any input with fp32 weights, but no fp32 input with narrower ones.
    if not (sizing and config.memory):
        sizing = size_job(job, model, device, free_bytes)  # The files may untie the head.
    loss_model = LossModel(model.to(device), Kernels(device, dtype), config.dropout)
    transforms: list[Transform] = [Fuse(loss_model.kernels, loss_model.packed), *[Recompute()] * sizing.recompute]
    for transform in transforms:
        transform(model)
    summary = describe_step(sizing, dtype, device, loss_model.packed, loss_model.random)
    return loss_model, sizing, summary + describe_balance(config, model)


def describe_ceiling(config: TrainConfig, sizing: Sizing) -> str:
    if not (config.memory or sizing.scratch_bytes):
        return ""
    limit = f"--memory {config.memory}" if config.memory else "the memory that is free"
    disk = f", and {sizing.scratch_bytes / 1e6:,.0f} MB of disk" * bool(sizing.scratch_bytes)
    return f" To fit {limit}, a process takes up to {sizing.memory_bytes / 1e6:,.0f} MB{disk}."


def describe_step(sizing: Sizing, dtype: torch.dtype, device: torch.device, packed: bool, random: bool) -> str:
    passes = f"packed passes of up to {sizing.micro_tokens:,} tokens"
    if random or not packed:
        passes = f"one row at a time, since {'it has dropout' if packed else 'its rows cannot be packed'}"
    return (
        f"Training {sizing.trainable:,} of {sizing.parameters:,} parameters in {str(dtype).removeprefix('torch.')} "
        f"on {device}, {passes}{', with recomputation' * sizing.recompute}."
    )
