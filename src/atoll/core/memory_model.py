"""The memory arithmetic that training, offloading, serving and `atoll plan` share. It imports no torch.

Counts of weights are integers for a real model, and may be fractions for the planner's mean block.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

Count = TypeVar("Count", int, float)

FP32_BYTES = 4
SERVING_MEMORY_SHARE = 0.9
"""The share of the free memory that a serving rank fills with weights, activations and the KV cache."""
CODEC_BYTES = 192 << 20
"""The most that a codec's temporaries take on an accelerator. It works on as many values at once as that allows."""
CODEC_BYTES_PER_VALUE = 24
"""The most that any codec's temporaries take for each of those values."""

_CHUNK_LOGITS = 2**23
_MIN_CHUNK_TOKENS = 256
"""Each chunk reads the head's weights and their gradient, which fewer tokens do not pay for."""
_ACCELERATOR_CHUNK_FACTOR = 8
_SUMMARY_COPIES = 8
"""Of the `summarized_logits`, in forward and backward."""
_CPU_MATRIX_BATCH_VALUES = 2**20
_ACCELERATOR_MATRIX_BATCH_VALUES = 2**24
_MATRIX_UPDATE_TENSORS = 6
"""The directions, two iterates, two Gram matrices, and the last batch's updates."""


@dataclass(frozen=True)
class StateShards:
    """Over how many ranks each part of the model state is sharded."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1

    def for_experts(self, num_holders: int) -> "StateShards":
        """Expert parallelism divides the experts among `num_holders` ranks, whatever the ZeRO stage."""
        return replace(self, weights=max(self.weights, num_holders), gradients=max(self.gradients, num_holders))


UNSHARDED = StateShards()


def num_state_tensors(num_optimizer_states: float, num_runs: int, has_reference: bool, is_sharded: bool) -> float:
    """How many fp32 tensors of the trained weights' size an executor keeps, besides the weights and the gradient.

    Each run of a sweep has its own weights and optimizer state. A reference model has only weights.
    """
    weight_copies = num_runs if has_reference else num_runs - 1
    if weight_copies and is_sharded:
        weight_copies += 1  # A rank swaps them through the memory of those in use.
    return num_runs * num_optimizer_states + weight_copies


def fp32_tensor_bytes(num_weights: Count, num_tensors: float, num_shards: int = 1) -> int:
    """A rank's bytes of tensors with one fp32 value per weight, such as optimizer state or copies of the weights."""
    return int(FP32_BYTES * num_weights * num_tensors // num_shards)


def matrix_batch_values(is_cpu: bool) -> int:
    """Muon takes matrices of one shape together, up to so many values. A larger matrix is a batch of its own."""
    return _CPU_MATRIX_BATCH_VALUES if is_cpu else _ACCELERATOR_MATRIX_BATCH_VALUES


def matrix_update_bytes(batch_values: Count, num_ranks: int) -> int:
    """Muon's temporaries for its largest batch. Under a layout, a rank may also hold a batch for each other rank."""
    return fp32_tensor_bytes(batch_values, _MATRIX_UPDATE_TENSORS + (num_ranks if num_ranks > 1 else 0))


def frozen_weight_bytes(num_weights: Count, itemsize: Count, shards: StateShards = UNSHARDED) -> Count:
    return itemsize * num_weights // shards.weights


def trained_weight_bytes(
    num_weights: Count, itemsize: int = FP32_BYTES, shards: StateShards = UNSHARDED, has_gradient: bool = True
) -> Count:
    """A rank's bytes of trained weights and their gradient, without the optimizer state.

    The fp32 master weights and their gradient are sharded like the optimizer state. Weights or gradients that are
    sharded over fewer ranks take a second, larger tensor: the weights in the compute dtype, the gradient in fp32.
    """
    num_bytes: Count = fp32_tensor_bytes(num_weights, 2 if has_gradient else 1, shards.optimizer)
    if shards.weights < shards.optimizer:
        num_bytes += itemsize * num_weights // shards.weights
    if has_gradient and shards.gradients < shards.optimizer:
        num_bytes += fp32_tensor_bytes(num_weights, 1, shards.gradients)
    return num_bytes


def has_working_copy(itemsize: int, is_cpu: bool) -> bool:
    """Whether trained weights that no all-gather casts are kept in the compute dtype too. A CPU casts at each use."""
    return itemsize < FP32_BYTES and not is_cpu


def working_copy_bytes(num_weights: Count, itemsize: int, is_cpu: bool) -> Count:
    return num_weights * (itemsize if has_working_copy(itemsize, is_cpu) else 0)


def checkpoint_bytes(num_trainable: Count, num_other_tensors: float) -> int:
    """A checkpoint holds the trained weights and so many other tensors of their size."""
    return fp32_tensor_bytes(num_trainable, 1 + num_other_tensors)


def gathered_bytes_per_weight(itemsize: int, gathers_weights: bool, scatters_gradients: bool) -> int:
    """Per weight of the largest FSDP unit. Two units are whole at a time: one computes while the other is in flight."""
    weight_bytes = itemsize if gathers_weights else 0
    gradient_bytes = FP32_BYTES if scatters_gradients else 0
    return 2 * (weight_bytes + gradient_bytes)


def logits_chunk_tokens(vocab_size: int, is_cpu: bool) -> int:
    """For how many tokens the head computes logits at once."""
    num_tokens = max(_MIN_CHUNK_TOKENS, _CHUNK_LOGITS // vocab_size)
    return num_tokens if is_cpu else _ACCELERATOR_CHUNK_FACTOR * num_tokens


def logits_chunk_bytes(vocab_size: int, is_cpu: bool, bytes_per_logit: int, max_tokens: int | None = None) -> int:
    num_tokens = logits_chunk_tokens(vocab_size, is_cpu)
    if max_tokens is not None:
        num_tokens = min(num_tokens, max_tokens)
    return bytes_per_logit * vocab_size * num_tokens


def summarized_logits(is_cpu: bool) -> int:
    """How many logits an objective that reads them all works on at once."""
    return 2**19 if is_cpu else 2**24


@dataclass(frozen=True)
class TeacherMemory:
    """What distillation adds to a rank's memory. The teacher's blocks are gone by the time that training starts."""

    token_bytes: int
    """Of its stored outputs, for each loss token."""
    head_row_bytes: int
    """Of its output layer, for each token of the vocabulary. It is 0 with top-k targets, which need none."""

    @classmethod
    def of(cls, hidden_size: int, itemsize: int, top_k: int | None) -> "TeacherMemory":
        """A row of the output layer includes its bias."""
        return cls(8 * top_k + 4, 0) if top_k else cls(hidden_size * itemsize, (hidden_size + 1) * itemsize)

    def head_bytes(self, vocab_size: int, num_tokens: int, is_cpu: bool) -> int:
        """For a slice of the vocabulary, of which `num_tokens` have logits at once."""
        num_logits = vocab_size * num_tokens
        teacher_logits = num_logits if self.head_row_bytes else 0
        temporaries = _SUMMARY_COPIES * min(num_logits, summarized_logits(is_cpu))
        return vocab_size * self.head_row_bytes + FP32_BYTES * (teacher_logits + temporaries)


def block_input_bytes(hidden_size: Count) -> Count:
    """Per token and block: the fp32 residual stream, which is all that activation checkpointing keeps."""
    return FP32_BYTES * hidden_size


def activation_bytes_per_token(saved_bytes: Count, num_blocks: int, hidden_size: int, recompute: bool) -> Count:
    """The peak in backward. `saved_bytes` is what all blocks together save for a token, without recomputation."""
    one_block = saved_bytes // num_blocks
    if recompute:
        return num_blocks * block_input_bytes(hidden_size) + 2 * one_block
    return saved_bytes + one_block


def kv_cache_bytes(num_tokens: int, num_layers: int, kv_width: int, itemsize: int) -> int:
    """`kv_width` is the number of a rank's key heads times their dimension."""
    return 2 * num_tokens * num_layers * kv_width * itemsize
