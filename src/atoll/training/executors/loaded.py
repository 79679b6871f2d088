"""An executor whose model has been loaded, and the sentences that tell the user how it runs."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from atoll.config.train import TrainConfig
from atoll.training.balance_loss import describe_balance
from atoll.training.executors.base import ForwardExecutor
from atoll.training.memory.sizing import Sizing


@dataclass(frozen=True)
class LoadedExecutor:
    executor: ForwardExecutor
    sizing: Sizing
    summary: str


class _Traits(Protocol):
    @property
    def packed(self) -> bool: ...

    @property
    def random(self) -> bool: ...


def describe_step(
    config: TrainConfig, model: Any, sizing: Sizing, dtype: torch.dtype, device: torch.device, traits: _Traits
) -> str:
    if not traits.packed:
        batching = "one sample at a time, since its samples cannot be packed"
    elif traits.random:
        batching = "one sample at a time, since it has dropout"
    else:
        batching = f"packed micro-batches of up to {sizing.micro_tokens:,} tokens"
    if sizing.recompute:
        batching += ", with activation checkpointing"
    dtype_name = str(dtype).removeprefix("torch.")
    text = f"Training {sizing.trainable:,} of {sizing.parameters:,} parameters in {dtype_name} on {device}"
    return f"{text}, {batching}.{describe_balance(config, model)}"


def describe_ceiling(config: TrainConfig, sizing: Sizing) -> str:
    if not (config.memory or sizing.scratch_bytes):
        return ""
    limit = f"--memory {config.memory}" if config.memory else "the memory that is free"
    disk = f", and {sizing.scratch_bytes / 1e6:,.0f} MB of disk" if sizing.scratch_bytes else ""
    return f" To fit {limit}, a process takes up to {sizing.memory_bytes / 1e6:,.0f} MB{disk}."
