"""An executor whose model has been loaded, and the sentences that tell the user how it runs."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from atoll.config.train import TrainConfig
from atoll.kernels.quantized.tensor import quantized_parameters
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
        if sizing.kept_tokens:
            batching += f" beyond {sizing.kept_tokens:,} tokens (--recompute none is faster, and takes more memory)"
    dtype_name = str(dtype).removeprefix("torch.")
    text = f"Training {sizing.trainable:,} of {sizing.parameters:,} parameters in {dtype_name} on {device}"
    return f"{text}, {batching}.{_describe_quantized(model)}{describe_balance(config, model)}"


def _describe_quantized(model: Any) -> str:
    packed = quantized_parameters(model)
    if not packed:
        return ""
    num_bytes = sum(weight.nbytes for weight in packed)
    bits = 8 * num_bytes / sum(weight.numel() for weight in packed)
    return f" The quantized weights take {num_bytes / 1e6:,.1f} MB, at {bits:.1f} bits each."


def describe_ceiling(config: TrainConfig, sizing: Sizing) -> str:
    if config.pool or not (config.memory or sizing.scratch_bytes):
        return ""
    limit = f"--memory {config.memory}" if config.memory else "the memory that is free"
    disk = f", and {sizing.scratch_bytes / 1e6:,.0f} MB of disk" if sizing.scratch_bytes else ""
    return f" To fit {limit}, a process takes up to {sizing.memory_bytes / 1e6:,.0f} MB{disk}."
