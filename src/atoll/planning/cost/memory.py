"""A training rank's peak memory. The arithmetic that it shares with the trainer is in `core/memory_model.py`."""

import math
from functools import lru_cache
from typing import NamedTuple

from atoll.core import memory_model
from atoll.core.memory_model import FP32_BYTES, StateShards
from atoll.parallel.pipeline import formulas
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Machine

_FRAGMENTATION = 1.1
"""An allocator cannot use every byte between activations."""
_SPLIT_BACKWARD_SCHEDULES = ("zero-bubble", "v-half", "v-min")


class MemoryBreakdown(NamedTuple):
    """In bytes."""

    state: float
    activations: float
    buffers: float
    runtime: float


class RankMemory(NamedTuple):
    """A pipeline rank's memory, as a function of how many blocks it holds."""

    fixed: MemoryBreakdown
    per_block: MemoryBreakdown

    def with_blocks(self, num_blocks: int) -> MemoryBreakdown:
        fixed, per_block = self
        return MemoryBreakdown(
            fixed.state + num_blocks * per_block.state,
            fixed.activations + num_blocks * per_block.activations,
            fixed.buffers + num_blocks * per_block.buffers,
            fixed.runtime,
        )

    def max_blocks(self, limit_bytes: float) -> float:
        return (limit_bytes - sum(self.fixed)) // sum(self.per_block)


class PipelineMemory:
    """The memory of each pipeline rank under one setup, on one kind of machine."""

    def __init__(self, work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine) -> None:
        self._work = work
        self._setup = setup
        self._machine = machine
        shape = work.shape
        degrees = setup.degrees
        tokens = setup.max_tokens(work, island)

        dense = shape.dense_weights(degrees.tp)
        experts = shape.expert_weights(degrees.tp)
        trains_blocks = not work.lora_rank
        self._block_weights = dense + experts / degrees.ep
        self._block_state = self._state_bytes(dense, trains_blocks, setup.shards)
        self._block_state += self._state_bytes(experts, trains_blocks, setup.shards.for_experts(degrees.ep), degrees.ep)
        self._block_state += self._adapter_state_bytes()

        self._embedding_weights = shape.embedding_weights / degrees.tp / setup.vocabulary_stages
        self._embedding_state = self._state_bytes(self._embedding_weights, work.trains_embeddings, setup.shards)
        self._other_state = self._state_bytes(shape.other_weights / degrees.pp, trains_blocks, setup.shards)
        if degrees.size == 1:
            self._other_state += memory_model.fp32_tensor_bytes(work.num_trainable, work.num_sync_copies)

        self._gathered_per_weight = memory_model.gathered_bytes_per_weight(
            machine.itemsize, setup.weight_shards > 1, setup.gradient_shards > 1 and trains_blocks
        )
        vocab_shard = math.ceil(shape.vocab_size / degrees.tp / setup.vocabulary_stages)
        self._logits = memory_model.logits_chunk_bytes(
            vocab_shard, machine.is_cpu, FP32_BYTES + machine.itemsize, math.ceil(tokens)
        )
        self._teacher_outputs = 0.0
        if work.teacher:
            chunk_tokens = min(memory_model.logits_chunk_tokens(vocab_shard, machine.is_cpu), math.ceil(tokens))
            self._logits += work.teacher.head_bytes(vocab_shard, chunk_tokens, machine.is_cpu)
            # The ranks of a layout are given a whole step's at once.
            num_micro_batches = setup.num_micro_batches if degrees.size > 1 else 1
            self._teacher_outputs = work.teacher.token_bytes * tokens * num_micro_batches
        self._activations = _micro_batch_activations(work, setup, machine.itemsize, tokens)
        self._update = 0
        if work.largest_updated_matrix:
            batch_values = min(memory_model.matrix_batch_values(machine.is_cpu), work.num_trainable)
            self._update = memory_model.matrix_update_bytes(
                max(batch_values, work.largest_updated_matrix), degrees.size
            )

    def of_rank(self, rank: int) -> RankMemory:
        setup = self._setup
        has_embedding = setup.spread_vocabulary or setup.owners[0] == rank
        has_head = setup.spread_vocabulary or setup.owners[-1] == rank
        num_embeddings = sum((has_embedding, has_head))
        if self._work.shape.is_tied:
            num_embeddings = min(num_embeddings, 1)
        largest_unit = max(self._block_weights, self._embedding_weights if num_embeddings else 0)
        fixed = MemoryBreakdown(
            state=self._other_state + num_embeddings * self._embedding_state,
            activations=self._activations.working + self._teacher_outputs,
            buffers=self._gathered_per_weight * largest_unit + (self._logits if has_head else 0) + self._update,
            runtime=self._machine.runtime_bytes,
        )

        in_flight = _in_flight(setup.pipeline, setup.degrees.pp, setup.num_micro_batches, setup.stages_per_rank)[rank]
        num_deferred = min(rank + 1, setup.num_micro_batches) if setup.pipeline == "zero-bubble" else 1
        gathered = 0.0
        if setup.pipeline == "breadth-first" and setup.degrees.pp > 1:  # One whole stage stays gathered.
            gathered = self._gathered_per_weight / 2 * self._block_weights / setup.stages_per_rank
        per_block = MemoryBreakdown(
            state=self._block_state,
            activations=in_flight * self._activations.saved + num_deferred * self._activations.deferred,
            buffers=gathered,
            runtime=0.0,
        )
        return RankMemory(fixed, per_block)

    def _state_bytes(self, num_weights: float, is_trained: bool, shards: StateShards, num_holders: int = 1) -> float:
        """Expert parallelism divides the weights among `num_holders` ranks."""
        if not is_trained:
            itemsize = self._work.shape.quantized_itemsize or self._machine.itemsize
            return memory_model.frozen_weight_bytes(num_weights, itemsize, shards)
        return self._trained_state_bytes(num_weights, self._machine.itemsize, shards, num_holders)

    def _adapter_state_bytes(self) -> float:
        """Adapters compute in fp32, and only their optimizer state is sharded."""
        degrees = self._setup.degrees
        shards = StateShards(optimizer=degrees.sharers)
        return self._trained_state_bytes(self._work.adapter_weights(degrees.tp), FP32_BYTES, shards)

    def _trained_state_bytes(
        self, num_weights: float, itemsize: int, shards: StateShards, num_holders: int = 1
    ) -> float:
        is_sharded = self._setup.degrees.size > 1
        has_gradient = is_sharded or not self._work.is_zeroth_order
        weight_bytes = memory_model.trained_weight_bytes(num_weights, itemsize, shards, has_gradient)
        if has_gradient and shards.optimizer == num_holders:  # No all-gather casts them.
            held = num_weights / num_holders
            weight_bytes += memory_model.working_copy_bytes(held, self._machine.itemsize, self._machine.is_cpu)
        num_tensors = self._work.num_state_tensors(is_sharded)
        return weight_bytes + memory_model.fp32_tensor_bytes(num_weights, num_tensors, shards.optimizer)


class _MicroBatchActivations(NamedTuple):
    """In bytes."""

    saved: float
    """By each block, from forward to backward."""
    deferred: float
    """By each block, until a deferred weight gradient is computed."""
    working: float
    """Within the one block that computes."""


def _micro_batch_activations(work: StepWorkload, setup: Setup, itemsize: int, tokens: float) -> _MicroBatchActivations:
    saved, block_input, gradients = _bytes_per_token(work, itemsize, setup.degrees.tp, setup.sequence_parallel)
    scale = _FRAGMENTATION * tokens
    if work.is_zeroth_order:
        return _MicroBatchActivations(0.0, 0.0, scale * (gradients + block_input))
    deferred = 0.0
    if setup.pipeline in _SPLIT_BACKWARD_SCHEDULES and setup.degrees.pp > 1:
        # A weight gradient needs each matmul's input and the gradient of its output.
        deferred = scale * saved * (1.5 if setup.recompute else 0.5)
    if setup.recompute:
        return _MicroBatchActivations(scale * block_input, deferred, scale * (gradients + saved))
    return _MicroBatchActivations(scale * saved, deferred, scale * gradients)


@lru_cache(maxsize=256)
def _bytes_per_token(work: StepWorkload, itemsize: int, tp: int, sequence_parallel: bool) -> tuple[float, float, float]:
    """What a block saves for backward, its input alone, and the gradients that are alive within it."""
    shape = work.shape
    residual = shape.hidden_size / (tp if sequence_parallel else 1)
    block_input = memory_model.block_input_bytes(residual)
    inner = sum(matrix.uses * matrix.inner_shard(tp) for matrix in shape.matrices)
    # Under tensor parallelism, each sublayer saves its input for all tokens.
    gathered = 2 * itemsize * shape.hidden_size if tp > 1 else 0
    if shape.is_fused and not shape.num_experts:
        # The outputs of SwiGLU and of each norm are recomputed.
        recomputed = max(matrix.inner_shard(tp) for matrix in shape.matrices)
        saved = 2 * block_input + itemsize * (inner - recomputed) + gathered
    else:
        routed = sum(matrix.uses * matrix.outer for matrix in shape.matrices if matrix.is_expert)
        saved = 2 * block_input + itemsize * (1.5 * inner + 1.5 * routed) + (gathered or 2 * itemsize * residual)
    if work.has_dropout:
        saved += 2 * residual
    return saved, block_input, itemsize * inner + 2 * FP32_BYTES * shape.hidden_size


@lru_cache(maxsize=1 << 10)
def _in_flight(schedule: str, pp: int, num_micro_batches: int, chunks: int) -> tuple[float, ...]:
    """For how many micro-batches each rank holds its blocks' activations."""
    peak = formulas.peak_activations(schedule, pp, num_micro_batches, chunks)
    if schedule == "1f1b" or (schedule == "interleaved" and chunks == 1):
        return tuple(min(peak, pp - rank) for rank in range(pp))
    if schedule == "interleaved":
        on_first_rank = formulas.peak_activations(schedule, pp, max(num_micro_batches, 2 * pp), chunks)
        return tuple(min(peak, on_first_rank - 2 * rank) / chunks for rank in range(pp))
    return (peak / chunks,) * pp
