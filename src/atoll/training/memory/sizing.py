"""How much memory and disk a job needs, and the micro-batch and recomputation that follow."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atoll.models.experts import stacked_parameters
from atoll.models.footprint import ActivationFootprint
from atoll.models.head import chunk_tokens
from atoll.models.transforms import blocks
from atoll.parallel.offload.placement import OffloadPlacement
from atoll.training.micro_batches import pass_tokens

# Python, torch and transformers, once loaded.
RUNTIME_BYTES = 450 * 2**20
SAFETY = 0.85


@dataclass(frozen=True)
class Sizing:
    parameters: int
    trainable: int
    micro_tokens: int
    recompute: bool
    memory_bytes: int
    """An estimate of one process's peak."""
    checkpoint_bytes: int
    state_bytes: int
    """The weights, gradients and optimiser's state of one process."""
    fits: bool
    ceiling_bytes: int | None = None
    """What the process is kept under, if that is near."""
    tiers: OffloadPlacement | None = None
    """If the model runs block by block."""
    scratch_bytes: int = 0
    """On disk, for what does not fit in memory."""
    row_tokens: int = 0
    """The most tokens of one row that a process should hold."""


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes: what a process takes before it has a model, and what it may add. On a CPU the last two are one."""

    runtime: int
    host: float
    device: float

    @property
    def ceiling_bytes(self) -> int:
        return int(self.runtime + self.host)


@dataclass(frozen=True)
class ShardFractions:
    """Among how many processes each thing is divided."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1
    activations: int = 1
    row: int = 1
    experts: int = 1
    """At least."""


def plan_sizes(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    *,
    free_bytes: int,
    longest_row: int,
    rows: float = math.inf,
    moments: int = 2,
    copies: int = 0,
    micro_tokens: int | None = None,
    recompute: str = "auto",
    shares: ShardFractions = ShardFractions(),
    footprint: ActivationFootprint | None = None,
    room: MemoryBudget | None = None,
    moments_on_disk: bool = False,
    hot_experts: int = 0,
) -> Sizing:
    """`model` may be on the meta device. A step has `rows`. `copies` are further fp32 ones of what is trained.

    Micro-batches shrink first, which costs little. Only a single row that does not fit turns recomputation on.
    A ceiling is a promise, so it comes with a measured `footprint` and `room`.
    """
    parameters = sum(p.numel() for p in model.parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    vocabulary, width = model.get_input_embeddings().weight.shape
    whole_row = longest_row
    longest_row = -(-longest_row // shares.row)
    experts = stacked_parameters(model)
    state = sum(_state_bytes(p, dtype, shares, shares.experts if p in experts else 1) for p in model.parameters())
    moment_bytes = 4 * trainable * moments // shares.optimizer
    state += moment_bytes * (not moments_on_disk)
    fixed = state + 4 * trainable * copies + 4 * vocabulary * min(chunk_tokens(vocabulary, device), 4096)
    fixed += hot_experts * sum(p.numel() // len(p) * (dtype.itemsize + 4 * p.requires_grad) for p in experts)

    # Backward needs about one value for each input and output of a block's matrices.
    layers = blocks(model) or [model]
    matrices = [p for layer in layers for name, p in layer.named_parameters() if p.ndim > 1 and "lora_" not in name]
    kept = dtype.itemsize * sum(sum(p.shape[-2:]) * (p.ndim - 1) for p in matrices) // shares.activations
    if shares.weights > 1:
        # Two units are whole at a time, with their gradients. The largest may be the embedding.
        fixed += 16 * max(sum(p.numel() for p in matrices) // len(layers), vocabulary * width) // shares.activations
    if footprint:
        kept = len(layers) * footprint.per_token_in(whole_row) // shares.activations
        # Logits in two types, copies of the largest weights for their products, and those that backward keeps.
        fixed += 4 * vocabulary * chunk_tokens(vocabulary, device) * 2 + len(layers) * footprint.per_pass
        fixed += 8 * max(p.numel() for p in matrices) + 4 * vocabulary * width // shares.activations
    one_block = kept // len(layers)
    per_token = {False: kept + one_block, True: 4 * width * len(layers) + 2 * one_block}

    left = (room.device if room else SAFETY * free_bytes) - fixed
    redo = longest_row * per_token[False] > left if recompute == "auto" else recompute == "all"
    best = pass_tokens(device.type == "cpu", shares != ShardFractions(), per_token[False])
    # Without a measured footprint, half of what seems to fit.
    row_tokens = micro_tokens or int(left // per_token[redo] // 2) * (not footprint)
    micro_tokens = micro_tokens or max(1, min(best, int(left // per_token[redo])))
    activations = int(min(max(micro_tokens, longest_row), rows * longest_row)) * per_token[redo]
    return Sizing(
        parameters,
        trainable,
        micro_tokens,
        redo,
        memory_bytes=(room.runtime if room else RUNTIME_BYTES) + fixed + activations,
        checkpoint_bytes=4 * trainable * (1 + moments + copies),
        state_bytes=state,
        fits=activations <= left,
        ceiling_bytes=room.ceiling_bytes if room else None,
        scratch_bytes=moment_bytes * moments_on_disk,
        row_tokens=max(row_tokens, micro_tokens, longest_row),
    )


def _state_bytes(parameter: Tensor, dtype: torch.dtype, shares: ShardFractions, least: int) -> int:
    """Without the moments. It is divided among at `least` so many."""
    count = parameter.numel()
    weights = max(shares.weights, least)
    gradients = max(shares.gradients, least)
    if not parameter.requires_grad:
        return dtype.itemsize * count // weights
    working = dtype.itemsize * count // weights * (weights < shares.optimizer)
    return 8 * count // shares.optimizer + working + 4 * count // gradients * (gradients < shares.optimizer)
