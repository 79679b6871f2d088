"""The collectives that sharded weights and gradients need, for a block and for the embedding or the head."""

from functools import lru_cache
from typing import NamedTuple

from atoll.config.layout import Degrees
from atoll.core.memory_model import FP32_BYTES
from atoll.planning.cost.links import NO_TRANSFER, GroupLinks, Transfer
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Machine

_QUANTIZED_WEIGHT_BYTES = 1
_QUANTIZED_GRADIENT_BYTES = 0.5


class ShardingTraffic(NamedTuple):
    gather: Transfer = NO_TRANSFER
    """The weights, for each forward pass."""
    regather: Transfer = NO_TRANSFER
    """The weights, for each backward pass."""
    reduce: Transfer = NO_TRANSFER
    """The gradients, after each backward pass."""
    final_reduce: Transfer = NO_TRANSFER
    """The gradients, to the optimizer's shards, once in a step."""
    refresh: Transfer = NO_TRANSFER
    """The updated weights, from the optimizer's shards, once in a step."""


class ModelTraffic(NamedTuple):
    block: ShardingTraffic
    embedding: ShardingTraffic
    """The head has the same."""


class _ShardingKey(NamedTuple):
    """All of a `Setup` that the traffic depends on."""

    degrees: Degrees
    weight_shards: int
    gradient_shards: int
    zeropp: frozenset[str]


def sharding_traffic(work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine) -> ModelTraffic:
    key = _ShardingKey(setup.degrees, setup.weight_shards, setup.gradient_shards, setup.zeropp)
    return _model_traffic(work, island, key, machine)


@lru_cache(maxsize=1 << 12)
def _model_traffic(work: StepWorkload, island: IslandHardware, key: _ShardingKey, machine: Machine) -> ModelTraffic:
    shape = work.shape
    tp = key.degrees.tp
    ep = key.degrees.ep
    has_gradients = not work.is_zeroth_order
    trains_blocks = has_gradients and not work.lora_rank
    replicated = _ShardingKey(key.degrees, 1, 1, frozenset())
    dense = _unit_traffic(island, key, machine, shape.dense_weights(tp), trains_blocks)
    experts = _unit_traffic(island, key, machine, shape.expert_weights(tp) / ep, trains_blocks, ep)
    adapters = _unit_traffic(island, replicated, machine, work.adapter_weights(tp), has_gradients)
    block = ShardingTraffic(*(sum(parts, NO_TRANSFER) for parts in zip(dense, experts, adapters, strict=True)))
    trains_embeddings = has_gradients and work.trains_embeddings
    return ModelTraffic(block, _unit_traffic(island, key, machine, shape.embedding_weights / tp, trains_embeddings))


def _unit_traffic(
    island: IslandHardware, key: _ShardingKey, machine: Machine, num_weights: float, is_trained: bool, ep: int = 1
) -> ShardingTraffic:
    """For experts, the nearest `ep` ranks hold different weights."""
    if not num_weights:
        return ShardingTraffic()
    degrees = key.degrees
    weight_shards = max(key.weight_shards // ep, 1)
    gradient_shards = max(key.gradient_shards // ep, 1)
    optimizer_shards = max(degrees.sharers // ep, 1)
    weight_bytes = _QUANTIZED_WEIGHT_BYTES if "weights" in key.zeropp else None
    gradient_bytes = _QUANTIZED_GRADIENT_BYTES if "gradients" in key.zeropp else None

    def group(size: int, within: int = 1) -> GroupLinks:
        return island.links(machine, size // within, degrees.tp * ep * within)

    def collective(links: GroupLinks, count: float, itemsize: float, quantized_itemsize: float | None) -> Transfer:
        """ZeRO++ quantizes between machines if the group spans several, and otherwise within the one."""
        if quantized_itemsize is None or links.local_size == links.size:
            return links.all_gather(count * (quantized_itemsize or itemsize))
        local = island.links(machine, links.local_size, links.stride)
        return local.all_gather(count * (itemsize - quantized_itemsize)) + links.all_gather(count * quantized_itemsize)

    gather = collective(group(weight_shards), num_weights, machine.itemsize, weight_bytes)
    regather = gather
    local_size = group(weight_shards).local_size
    if "secondary" in key.zeropp and local_size < weight_shards:
        regather = group(local_size).all_gather(num_weights * machine.itemsize)
    if not is_trained:
        return ShardingTraffic(gather, regather)

    reduce = collective(group(gradient_shards), num_weights, FP32_BYTES, gradient_bytes)
    gradient_replicas = group(optimizer_shards, within=gradient_shards)
    final_reduce = collective(gradient_replicas, num_weights / gradient_shards, FP32_BYTES, gradient_bytes)
    data_parallel = island.links(machine, degrees.dp, degrees.tp * degrees.sharers)
    final_reduce += data_parallel.all_reduce(FP32_BYTES * num_weights / optimizer_shards)
    weight_replicas = group(optimizer_shards, within=weight_shards)
    refresh = collective(weight_replicas, num_weights / weight_shards, machine.itemsize, weight_bytes)
    return ShardingTraffic(gather, regather, reduce, final_reduce, refresh)
