"""Estimates a job's memory and disk, and chooses the micro-batch size and activation checkpointing that fit."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from atoll.core import memory_model
from atoll.core.memory_model import FP32_BYTES, StateShards
from atoll.kernels.quantized.tensor import QuantizedTensor, quantized_parameters
from atoll.models.adapters.dora import dora_of
from atoll.models.experts import stacked_parameters
from atoll.models.footprint import ActivationFootprint
from atoll.models.transforms import blocks
from atoll.parallel.offload.placement import OffloadPlacement
from atoll.training.micro_batches import micro_batch_tokens

RUNTIME_BYTES = 450 * 2**20
"""What Python, torch and transformers take, once loaded."""
USABLE_MEMORY_SHARE = 0.85
"""The share of the free memory that a job plans to use."""
_MAX_LOGITS_TOKENS = 4096
_QLORA_BYTES = 2**30
_QLORA_ACTIVATION_SHARE = 0.125
"""QLoRA is chosen to save memory. So on a CPU the blocks keep activations only while these and the packed weights stay
within `_QLORA_BYTES`, or while they are at most this share of the packed weights."""
_SAVING_ACTIVATION_BYTES = 256 * 2**20
_SAVING_ACTIVATION_SHARE = 0.125
"""Likewise under an optimizer that is chosen to save memory: up to so many bytes, or this share of the model state."""


@dataclass(frozen=True)
class Sizing:
    """A job's sizes on one rank. Its fields are those of the `loaded` event."""

    parameters: int
    trainable: int
    micro_tokens: int
    recompute: bool
    memory_bytes: int
    """An estimate of the rank's peak memory."""
    checkpoint_bytes: int
    state_bytes: int
    """The rank's weights, gradients and optimizer state."""
    fits: bool
    ceiling_bytes: int | None = None
    """The limit that is enforced on the process, if the job comes near it."""
    tiers: OffloadPlacement | None = None
    """Set under layer-wise offloading."""
    scratch_bytes: int = 0
    """Disk space for what does not fit in memory."""
    row_tokens: int = 0
    """The most tokens of one sequence that a rank should hold."""
    kept_tokens: int = 0
    """With `recompute`, the number of tokens whose activations are kept all the same."""


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a process takes before it has a model, and those it may add. On a CPU, host and device are one."""

    runtime: int
    host: float
    device: float

    @property
    def ceiling_bytes(self) -> int:
        return int(self.runtime + self.host)


@dataclass(frozen=True)
class ShardCounts(StateShards):
    """Over how many ranks a layout divides the model state and the activations."""

    activations: int = 1
    sequence: int = 1
    experts: int = 1
    """The ranks that hold different experts. ZeRO may shard them further."""
    has_fsdp: bool = False
    """Whether several ranks share the master weights of a layer's part, and all-gather them."""


def plan_sizes(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    *,
    free_bytes: int,
    longest_sample: int,
    batch_size: float = math.inf,
    num_state_tensors: float = 2,
    update_bytes: int = 0,
    copies: int = 0,
    codec_bytes: int = 0,
    saves_memory: bool = False,
    micro_tokens: int | None = None,
    recompute: str = "auto",
    shards: ShardCounts = ShardCounts(),
    footprint: ActivationFootprint | None = None,
    budget: MemoryBudget | None = None,
    moments_on_disk: bool = False,
    hot_experts: int = 0,
    teacher: memory_model.TeacherMemory | None = None,
) -> Sizing:
    """`model` may be on the meta device. `copies` are unsharded fp32 copies of the trained weights.

    Micro-batches shrink first, which costs little. Recomputation is turned on only if a single sample does not fit.
    A memory ceiling is a promise, so it comes with a measured `footprint` and a `budget`.
    """
    is_cpu = device.type == "cpu"
    num_trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    optimizer_bytes = memory_model.fp32_tensor_bytes(num_trainable, num_state_tensors, shards.optimizer)
    state_bytes = _weight_bytes(model, dtype, shards, is_cpu)
    if not moments_on_disk:
        state_bytes += optimizer_bytes
    fixed_bytes = state_bytes + memory_model.fp32_tensor_bytes(num_trainable, copies) + codec_bytes
    fixed_bytes += update_bytes
    fixed_bytes += hot_experts * _expert_replica_bytes(model, dtype)
    fixed_bytes += _buffer_bytes(model, is_cpu, shards, footprint)
    if teacher:
        fixed_bytes += _teacher_bytes(teacher, model, is_cpu, shards, longest_sample, batch_size)
    available = (budget.device if budget else USABLE_MEMORY_SHARE * free_bytes) - fixed_bytes

    saved_bytes = _saved_bytes_per_token(model, dtype, footprint, longest_sample) // shards.activations
    num_blocks = len(_blocks_of(model))
    hidden_size = model.get_input_embeddings().weight.shape[1]
    without_recompute = memory_model.activation_bytes_per_token(saved_bytes, num_blocks, hidden_size, False)
    longest_part = -(-longest_sample // shards.sequence)
    recomputes = longest_part * without_recompute > available if recompute == "auto" else recompute == "all"
    per_token = memory_model.activation_bytes_per_token(saved_bytes, num_blocks, hidden_size, recomputes)

    row_tokens = 0
    if not micro_tokens:
        tokens_that_fit = int(available // per_token)
        fastest = micro_batch_tokens(is_cpu, shards != ShardCounts(), without_recompute, saves_memory)
        micro_tokens = max(1, min(fastest, tokens_that_fit))
        if not footprint:
            row_tokens = tokens_that_fit // 2  # An estimate is trusted only halfway.
    most_tokens = int(min(max(micro_tokens, longest_part), batch_size * longest_part))
    activation_bytes = most_tokens * per_token
    kept_tokens = 0
    if is_cpu and recompute == "auto" and not (recomputes or budget) and shards == ShardCounts():
        kept_bytes = _kept_activation_bytes(model, state_bytes, saves_memory)
        if kept_bytes is not None and activation_bytes > kept_bytes:
            recomputes = True
            kept_tokens = kept_bytes // without_recompute
            per_token = memory_model.activation_bytes_per_token(saved_bytes, num_blocks, hidden_size, True)
            activation_bytes = min(activation_bytes, kept_bytes + most_tokens * per_token)
    return Sizing(
        parameters=sum(p.numel() for p in model.parameters()),
        trainable=num_trainable,
        micro_tokens=micro_tokens,
        recompute=recomputes,
        memory_bytes=(budget.runtime if budget else RUNTIME_BYTES) + fixed_bytes + activation_bytes,
        checkpoint_bytes=memory_model.checkpoint_bytes(num_trainable, num_state_tensors + copies),
        state_bytes=state_bytes,
        fits=activation_bytes <= available,
        ceiling_bytes=budget.ceiling_bytes if budget else None,
        scratch_bytes=optimizer_bytes if moments_on_disk else 0,
        row_tokens=max(row_tokens, micro_tokens, longest_part),
        kept_tokens=kept_tokens,
    )


def _kept_activation_bytes(model: Any, state_bytes: int, saves_memory: bool) -> int | None:
    """The most that a job keeps even where more would fit, if its options were chosen to save memory."""
    packed_bytes = sum(weight.nbytes for weight in quantized_parameters(model))
    if packed_bytes:
        return max(_QLORA_BYTES - packed_bytes, int(_QLORA_ACTIVATION_SHARE * packed_bytes))
    if saves_memory:
        return max(_SAVING_ACTIVATION_BYTES, int(_SAVING_ACTIVATION_SHARE * state_bytes))
    return None


def _weight_bytes(model: Any, dtype: torch.dtype, shards: ShardCounts, is_cpu: bool) -> int:
    """A rank's weights and gradients."""
    experts = stacked_parameters(model)
    expert_shards = shards.for_experts(shards.experts)
    total = 0
    for parameter in model.parameters():
        own_shards = expert_shards if parameter in experts else shards
        if parameter.requires_grad:
            total += memory_model.trained_weight_bytes(parameter.numel(), dtype.itemsize, own_shards)
            if not shards.has_fsdp or (parameter in experts and shards.experts == shards.optimizer):
                total += memory_model.working_copy_bytes(parameter.numel(), dtype.itemsize, is_cpu) // shards.optimizer
        elif isinstance(parameter, QuantizedTensor):
            total += parameter.nbytes // own_shards.weights
        else:
            total += memory_model.frozen_weight_bytes(parameter.numel(), dtype.itemsize, own_shards)
    return total


def _expert_replica_bytes(model: Any, dtype: torch.dtype) -> int:
    """One more expert in every layer, with its gradient."""
    total = 0
    for stack in stacked_parameters(model):
        bytes_per_weight = dtype.itemsize + (FP32_BYTES if stack.requires_grad else 0)
        total += stack.numel() // len(stack) * bytes_per_weight
    return total


def _buffer_bytes(model: Any, is_cpu: bool, shards: ShardCounts, footprint: ActivationFootprint | None) -> int:
    """The working memory that does not grow with the micro-batch."""
    embedding = model.get_input_embeddings().weight
    vocab_size = len(embedding)
    num_blocks = len(_blocks_of(model))
    total = memory_model.logits_chunk_bytes(vocab_size, is_cpu, FP32_BYTES, _MAX_LOGITS_TOKENS)
    if shards.weights > 1:
        per_block = sum(map(_gathered_bytes, _matrices_of(model))) // num_blocks
        total += max(per_block, _gathered_bytes(embedding)) // shards.activations
    if footprint:
        # Logits in two dtypes, copies of the largest weights for their matmuls, and the weights that backward saves.
        total += memory_model.logits_chunk_bytes(vocab_size, is_cpu, 2 * FP32_BYTES)
        total += 2 * max(map(_matmul_copy_bytes, _matrices_of(model)))
        total += _matmul_copy_bytes(embedding) // shards.activations
        total += num_blocks * footprint.per_micro_batch
    return int(total)


def _teacher_bytes(
    teacher: memory_model.TeacherMemory,
    model: Any,
    is_cpu: bool,
    shards: ShardCounts,
    longest_sample: int,
    batch_size: float,
) -> int:
    """One process reads the teacher's outputs for a micro-batch at a time, and a layout for the whole step."""
    vocab_size = len(model.get_input_embeddings().weight) // shards.activations
    num_tokens = longest_sample * batch_size
    if shards == ShardCounts():
        num_tokens = min(num_tokens, max(longest_sample, micro_batch_tokens(is_cpu, False, 1)))
    head_bytes = teacher.head_bytes(vocab_size, memory_model.logits_chunk_tokens(vocab_size, is_cpu), is_cpu)
    # The outputs are copied twice on their way from the disk.
    return head_bytes + int(3 * num_tokens * teacher.token_bytes)


def _gathered_bytes(matrix: torch.Tensor) -> int:
    if isinstance(matrix, QuantizedTensor):
        return matrix.nbytes * memory_model.gathered_bytes_per_weight(1, gathers_weights=True, scatters_gradients=False)
    per_weight = memory_model.gathered_bytes_per_weight(FP32_BYTES, gathers_weights=True, scatters_gradients=True)
    return matrix.numel() * per_weight


def _matmul_copy_bytes(matrix: torch.Tensor) -> int:
    """A quantized matrix is unpacked a few rows at a time, or to int8."""
    return matrix.numel() * (1 if isinstance(matrix, QuantizedTensor) else FP32_BYTES)


def _saved_bytes_per_token(model: Any, dtype: torch.dtype, footprint: ActivationFootprint | None, seq_len: int) -> int:
    """What all blocks save for backward. Unmeasured, that is one value for each input and output of their matrices."""
    if footprint:
        return len(_blocks_of(model)) * footprint.per_token_in(seq_len)
    num_values = sum(sum(matrix.shape[-2:]) * (matrix.ndim - 1) for matrix in _matrices_of(model))
    # DoRA also saves each layer's output, for the gradient of its magnitudes.
    num_values += sum(dora.magnitude.numel() for dora in map(dora_of, model.modules()) if dora)
    return dtype.itemsize * num_values


def _blocks_of(model: Any) -> list[Any]:
    return list(blocks(model)) or [model]


def _matrices_of(model: Any) -> list[torch.Tensor]:
    return [
        parameter
        for block in _blocks_of(model)
        for name, parameter in block.named_parameters()
        if parameter.ndim > 1 and "lora_" not in name
    ]
