"""Makes the executor of a pool's island. It holds no weights until a generation gives it a stage."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.device import pick_dtype
from atoll.core.errors import UserError
from atoll.kernels.select import select_training_backend
from atoll.models.experts import find_experts
from atoll.models.meta_model import prepare_meta_model
from atoll.training.balance_loss import describe_balance
from atoll.training.executors.loaded import LoadedExecutor
from atoll.training.executors.pooled.executor import PooledExecutor
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.memory.planner import free_bytes_per_process, size_job, weight_source_of


def load_pooled(job: Job, device: torch.device, scratch: Path, world: World | None) -> LoadedExecutor:
    config = job.config
    device = world.device if world else device
    backend = select_training_backend(device, pick_dtype(config.dtype, device), config.kernels)
    try:
        meta_model = prepare_meta_model(weight_source_of(job.inputs, config), backend, config.dropout)
        if world:
            _check_layout(config, meta_model.model)
        sizing = size_job(job, meta_model.model, device, free_bytes_per_process(config, device))
        balance = describe_balance(config, meta_model.model)
        executor = PooledExecutor(job, meta_model, scratch, world)
    except NotImplementedError as error:
        raise UserError(f"This model cannot be cut into the stages of a --pool: {error}. Leave --pool out.") from None
    dtype_name = str(backend.dtype).removeprefix("torch.")
    summary = (
        f"Training {sizing.trainable:,} of {sizing.parameters:,} parameters in {dtype_name} on {device}, in a pool."
    )
    return LoadedExecutor(
        executor,
        replace(sizing, memory_bytes=0, fits=True, ceiling_bytes=config.memory_bytes, kept_tokens=0),
        summary + balance,
    )


def _check_layout(config: TrainConfig, model: Any) -> None:
    """A joiner learns only from the run that it is a pool, so its options cannot be checked sooner."""
    degrees = Degrees.parse(config.layout)
    advice = f"Give --islands {degrees.size} in its place, and each process holds a stage or shares one."
    if degrees.tp != degrees.size:
        raise UserError(f"A stage of a --pool takes only tp in --layout, and not {degrees}. {advice}")
    if find_experts(model) or config.ladder:
        raise UserError(f"A stage of a --pool takes no --layout with experts or Ladder residuals. {advice}")
