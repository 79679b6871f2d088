"""The time of one block, and of the head, for one micro-batch on one rank."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from atoll.planning.cost.links import Transfer
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Machine

_ATTENTION_BACKWARD = 2.5
"""Attention's backward time over its forward time. It recomputes the scores."""
_PYTHON_BACKWARD = 1.5
_CAUSAL_RING = 0.75
"""Late keys need not go all the way round the ring."""
_ATTENTION_TILE = 256
"""A causal kernel skips whole tiles only."""


class PassTimes(NamedTuple):
    """The seconds of the forward and backward passes."""

    forward: float
    backward: float
    weights: float
    """The weight gradients, which a pipeline schedule may defer. `backward` is without them."""


class BlockCost(NamedTuple):
    passes: PassTimes
    """They include recomputation, and the waits for the block's own collectives."""
    compute_s: float
    recompute_s: float
    waits: dict[str, float]
    """The exposed time of collectives, by dimension of the layout."""
    num_bytes: float


class _BlockKey(NamedTuple):
    """All of a `Setup` that a block's time depends on."""

    tp: int
    cp: int
    ep: int
    recompute: float
    overlap: str
    sequence_parallel: bool
    cp_method: str
    casts_weights: bool


class _ComputeTimes(NamedTuple):
    passes: PassTimes
    attention_s: float
    experts_s: float
    """Like `attention_s`, a part of the forward pass."""


class _Collective(NamedTuple):
    dimension: str
    forward: Transfer
    backward: Transfer
    overlapping_s: float
    """The forward compute that can run beside it."""
    max_hidden_share: float


def block_cost(work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine, tokens: float) -> BlockCost:
    key = _BlockKey(
        tp=setup.degrees.tp,
        cp=setup.sequence_parts,
        ep=setup.degrees.ep,
        recompute=setup.recompute,
        overlap=setup.overlap,
        sequence_parallel=setup.sequence_parallel,
        cp_method=setup.cp_method,
        casts_weights=setup.degrees.size == 1 and machine.itemsize < 4 and not work.lora_rank,
    )
    return _block_cost(work, island, key, machine, tokens)


def head_times(work: StepWorkload, machine: Machine, tokens: float, num_shards: int) -> PassTimes:
    """They include the loss, which is computed from fp32 logits."""
    hidden_size = work.shape.hidden_size
    vocab_shard = work.shape.vocab_size / num_shards
    matmul_s = _matmul_s(machine, tokens, hidden_size, vocab_shard, 1)
    loss_s = (1 + machine.eager_passes) * 4 * tokens * vocab_shard / machine.memory_bytes_per_s
    if work.is_zeroth_order:
        return PassTimes(2 * matmul_s + loss_s, 0.0, 0.0)
    backward_s = matmul_s
    if work.trains_embeddings:
        accumulate_s = 8 * hidden_size * vocab_shard / machine.memory_bytes_per_s
        backward_s += matmul_s + accumulate_s
    return PassTimes(matmul_s + loss_s, backward_s, 0.0)


def _matmul_s(machine: Machine, tokens: float, outer: float, inner: float, weight_reads: float) -> float:
    num_bytes = machine.itemsize * (weight_reads * outer * inner + tokens * (outer + inner))
    return 2 * tokens * outer * inner / machine.matmul_flops + num_bytes / machine.memory_bytes_per_s


@lru_cache(maxsize=1 << 14)
def _block_cost(
    work: StepWorkload, island: IslandHardware, key: _BlockKey, machine: Machine, tokens: float
) -> BlockCost:
    compute = _compute_times(work, key, machine, tokens)
    forward_s, backward_s, weights_s = compute.passes
    recompute_s = key.recompute * forward_s
    collectives = _collectives(work, island, key, machine, tokens, compute)
    waits = {}
    num_bytes = 0.0

    if work.is_zeroth_order:  # Two forward passes, and no backward pass.
        both_s = 2 * forward_s
        for collective in collectives:
            waits[collective.dimension] = 2 * _exposed_s(collective, machine)[0]
            both_s += waits[collective.dimension]
            num_bytes += 2 * collective.forward.num_bytes
        return BlockCost(PassTimes(both_s, 0.0, 0.0), 2 * forward_s, recompute_s, waits, num_bytes)

    compute_s = forward_s + (backward_s + weights_s)
    backward_s += recompute_s
    for collective in collectives:
        forward_wait_s, backward_wait_s = _exposed_s(collective, machine)
        forward_s += forward_wait_s
        backward_s = backward_s + key.recompute * forward_wait_s + backward_wait_s
        waits[collective.dimension] = (1 + key.recompute) * forward_wait_s + backward_wait_s
        num_bytes += (1 + key.recompute) * collective.forward.num_bytes + collective.backward.num_bytes
    return BlockCost(PassTimes(forward_s, backward_s, weights_s), compute_s, recompute_s, waits, num_bytes)


def _exposed_s(collective: _Collective, machine: Machine) -> tuple[float, float]:
    """In the forward pass, and in the backward pass."""

    def exposed(transfer: Transfer, overlapping_s: float) -> float:
        return transfer.exposed_s(min(overlapping_s, collective.max_hidden_share * transfer.seconds), machine)

    forward_s = exposed(collective.forward, collective.overlapping_s)
    return forward_s, exposed(collective.backward, 1.5 * collective.overlapping_s)


def _compute_times(work: StepWorkload, key: _BlockKey, machine: Machine, tokens: float) -> _ComputeTimes:
    shape = work.shape
    bandwidth = machine.memory_bytes_per_s
    num_parts = 2 if key.overlap in ("halves", "tiles") else 1
    matmuls_s = 0.0
    experts_s = 0.0
    num_weights = 0.0
    activation_width = 0.0  # A token's inputs and outputs of all matrices.
    for matrix in shape.matrices:
        inner = matrix.inner_shard(key.tp)
        count = matrix.count / (key.ep if matrix.is_expert else 1)
        seconds = _matmul_s(machine, tokens * matrix.uses, matrix.outer, inner, num_parts * count)
        matmuls_s += seconds
        if matrix.is_expert:
            experts_s += seconds
        num_weights += count * matrix.outer * inner
        outer_shards = key.tp if key.sequence_parallel and not matrix.is_expert else 1
        activation_width += matrix.uses * (inner + matrix.outer / outer_shards)
    if key.casts_weights:
        matmuls_s += 6 * num_weights / bandwidth

    memory_passes = machine.compiled_passes if work.is_compiled else machine.eager_passes
    pointwise_s = memory_passes * machine.itemsize * tokens * activation_width / bandwidth
    adapters_s = 0.0
    if work.lora_rank:
        adapters_s = 2 * tokens * work.lora_rank * activation_width / machine.matmul_flops
        adapters_s += 2 * machine.itemsize * tokens * activation_width / bandwidth

    mean_keys = shape.mean_keys(work.token_weighted_length)
    computed_keys = min(mean_keys + _ATTENTION_TILE / 2, 2 * mean_keys)
    attention_s = 4 * tokens * computed_keys * shape.query_width(key.tp) / machine.attention_flops
    if key.cp > 1:
        attention_s *= machine.ring_slowdown

    forward_s = matmuls_s + adapters_s + pointwise_s + attention_s
    backward_s = matmuls_s + adapters_s + 2 * pointwise_s + _ATTENTION_BACKWARD * attention_s
    weights_s = adapters_s if work.lora_rank else matmuls_s + num_parts * 8 * num_weights / bandwidth

    relative_calls = 1 + shape.moe_share * shape.num_experts / key.ep / 8 + (1 if work.lora_rank else 0)
    python_s = machine.block_overhead_s * num_parts * relative_calls
    if machine.is_cpu:
        forward_s += python_s
        backward_s += _PYTHON_BACKWARD * python_s
    else:  # An accelerator computes while Python queues the next kernels.
        forward_s = max(forward_s, python_s)
        backward_s = max(backward_s, _PYTHON_BACKWARD * python_s - weights_s)
    return _ComputeTimes(PassTimes(forward_s, backward_s, weights_s), attention_s, experts_s)


def _collectives(
    work: StepWorkload, island: IslandHardware, key: _BlockKey, machine: Machine, tokens: float, compute: _ComputeTimes
) -> Iterator[_Collective]:
    shape = work.shape
    hidden_bytes = tokens * shape.hidden_size * machine.itemsize
    hidden_share = 1.0 if key.overlap == "ladder" else machine.hidden_share
    if key.tp > 1:
        all_reduces = island.links(machine, key.tp, 1).all_reduce(hidden_bytes).times(2)
        overlapping_s = 0.0 if key.overlap == "none" else compute.passes.forward
        yield _Collective("tp", all_reduces, all_reduces, overlapping_s, hidden_share)
    if key.ep > 1:
        # A token is sent to a rank if it chooses any of that rank's experts.
        on_other_ranks = shape.num_experts - shape.num_experts / key.ep
        choices = range(min(shape.experts_per_token, shape.num_experts))
        sent_share = 1 - math.prod(max(on_other_ranks - n, 0) / (shape.num_experts - n) for n in choices)
        dispatch = island.links(machine, key.ep, key.tp).all_to_all(hidden_bytes * sent_share)
        both_ways = dispatch.times(2 * shape.moe_share)
        yield _Collective("ep", both_ways, both_ways, compute.experts_s, hidden_share)
    if key.cp > 1:
        links = island.links(machine, key.cp, key.tp * key.ep)
        query_width = shape.query_width(key.tp)
        kv_width = shape.kv_width(key.tp)
        column_bytes = tokens * machine.itemsize * shape.softmax_share
        length = work.token_weighted_length
        sent_share = _CAUSAL_RING * min(4 * shape.mean_keys(length) / length, 1.0)
        ring = links.ring(2 * (query_width if key.cp_method == "token-ring" else kv_width) * column_bytes * sent_share)
        ulysses = links.all_to_all(2 * (query_width / key.cp + max(kv_width / key.cp, shape.head_dim)) * column_bytes)
        may_use_ulysses = key.cp_method == "auto" and kv_width % (key.cp * shape.head_dim) == 0
        if "ulysses" in key.cp_method or (may_use_ulysses and 2 * ulysses.num_bytes < 3 * ring.num_bytes):
            yield _Collective("cp", ulysses, ulysses, 0.0, hidden_share)
        else:
            yield _Collective("cp", ring, ring.times(2), compute.attention_s, 1.0)
