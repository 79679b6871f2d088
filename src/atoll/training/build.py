"""From a job to a learner: load the model, size the step, and apply the transforms in their order."""

from typing import Any

import torch

from atoll.core.device import free_memory, pick_dtype, release_memory, reuse_buffers
from atoll.models import source
from atoll.models.fused import Fuse
from atoll.models.kernels import Kernels
from atoll.models.scorer import Scorer
from atoll.models.transforms import AddLora, Recompute, Transform
from atoll.parallel.degrees import Degrees
from atoll.training.config import TrainConfig
from atoll.training.job import Job
from atoll.training.learner import Backprop, Learner
from atoll.training.optimizers import MOMENTS
from atoll.training.sharded.options import shares_of
from atoll.training.site import Site
from atoll.training.sizing import Sizing, plan_sizes
from atoll.training.sweep import Sweep
from atoll.training.sync_options import may_exchange, wanted_sync


def adapters(config: TrainConfig) -> AddLora | None:
    return AddLora(config.lora, config.lora_alpha, config.train_embeddings, config.seed) if config.lora else None


def size_job(job: Job, model: Any, device: torch.device, free_bytes: int) -> Sizing:
    config = job.config
    choice = wanted_sync(config)
    copies = choice.copies(config.first_islands) if choice else int(may_exchange(config))
    if config.sweep:
        copies += 1 + (len(job.runs) - 1) * (1 + len(MOMENTS[config.optimizer]))
    return plan_sizes(
        model,
        device,
        pick_dtype(config.dtype, device),
        free_bytes=free_bytes,
        longest_row=int(job.corpus.lengths.max()),
        moments=len(MOMENTS[config.optimizer]),
        copies=copies,
        micro_tokens=config.micro_tokens,
        recompute=config.recompute,
        shares=shares_of(config),
    )


def free_for_process(config: TrainConfig, device: torch.device) -> int:
    devices = 1 if device.type == "cpu" else torch.accelerator.device_count()
    return free_memory(device) // -(-config.islands * Degrees.parse(config.layout).size // devices)


def _for_job(job: Job, learner: Backprop) -> Learner:
    if job.is_federated and (choice := wanted_sync(job.config)):
        return Site(job, learner, choice)
    return Sweep(job, learner) if job.config.sweep else learner


def build_learner(job: Job, device: torch.device) -> tuple[Learner, Sizing, str]:
    """The learner, its sizes, and a sentence on the path that the model takes."""
    config, dtype = job.config, pick_dtype(job.config.dtype, device)
    free_bytes = free_for_process(config, device)
    # Trained weights are fp32, whatever the products are. Frozen ones need no more than the products do.
    stored = dtype if config.lora else torch.float32
    model = source.load_model(job.inputs.folder, stored, config.seed, config.trust_remote_code)
    # Adapters go first: fusing merges them too. They are drawn on the CPU, so every kind of device gets the same.
    if lora := adapters(config):
        model = lora(model)
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.float()  # A CPU takes any input with fp32 weights, but no fp32 input with narrower ones.
    sizing = size_job(job, model, device, free_bytes)
    scorer = Scorer(model.to(device), Kernels(device, dtype), config.dropout)
    transforms: list[Transform] = [Fuse(scorer.kernels, scorer.packed), *[Recompute()] * sizing.recompute]
    for transform in transforms:
        transform(model)
    learner = _for_job(job, Backprop(job, scorer, sizing.micro_tokens))
    release_memory()
    reuse_buffers()
    return learner, sizing, describe_step(model, sizing, dtype, device, scorer.packed, scorer.random)


def describe_step(
    model: Any, sizing: Sizing, dtype: torch.dtype, device: torch.device, packed: bool, random: bool
) -> str:
    passes = f"packed passes of up to {sizing.micro_tokens:,} tokens"
    if random or not packed:
        passes = f"one row at a time, since {'it has dropout' if packed else 'its rows cannot be packed'}"
    summary = (
        f"Training {sizing.trainable:,} of {sizing.parameters:,} parameters in {str(dtype).removeprefix('torch.')} "
        f"on {device}, {passes}{', with recomputation' * sizing.recompute}."
    )
    if getattr(model.config, "router_aux_loss_coef", 0):
        summary += " The router's load-balancing loss is not applied."
    return summary
