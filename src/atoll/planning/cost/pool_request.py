"""The time of one request that has a pool, or one device, to itself."""

import math
from dataclasses import dataclass

from atoll.config.plan import PlanConfig
from atoll.config.serve import DEFAULT_BATCH_TOKENS
from atoll.core.memory_model import SERVING_MEMORY_SHARE
from atoll.parallel.pool.placement import ModelCosts, PoolMachine
from atoll.planning.cost.offload import offloaded_forward_s
from atoll.planning.cost.pool import PoolHardware, PoolRing, pipeline_s
from atoll.planning.cost.serving import ReplicaCost
from atoll.planning.hardware.machines import Machine
from atoll.planning.shape import ModelShape
from atoll.planning.traces import TracedRequest

_WINDOW_BLOCKS = 2
"""Offloaded blocks pass through a window of this many."""


@dataclass(frozen=True)
class PoolRequest:
    ring: PoolRing
    codec: str
    """That of the prompt. A single token is so small that its format hardly matters."""
    ttft_s: float
    tpot_s: float


def pool_request(
    config: PlanConfig, shape: ModelShape, hardware: PoolHardware, request: TracedRequest, num_kv_blocks: int
) -> PoolRequest | None:
    """None if the devices cannot hold the model with a KV cache of `num_kv_blocks`, even if they offload."""
    # With as many stages as blocks, a replica's stage is one block.
    blocks = {
        machine: ReplicaCost(shape, machine, 1, shape.num_blocks, config.cache_dtype) for machine in hardware.devices
    }
    ring = _place(hardware, blocks, num_kv_blocks)
    if ring is None:
        return None

    def stage_times(tokens: int, keys: float, pairs: float) -> list[float]:
        times = []
        for position, stage in enumerate(ring.stages):
            holder = max(stage.holders, key=lambda index: ring.machines[index].speed)
            machine = hardware.devices[holder]
            seconds = len(stage.blocks) * blocks[machine].stage_s(tokens, keys, pairs)
            if position == 0:
                seconds += blocks[machine].head_s(1)
            if holder in ring.offloaders(position):
                resident_bytes = ring.machines[holder].memory_bytes - ring.model.offload_min_bytes
                seconds = offloaded_forward_s(machine, ring.num_bytes(position) - resident_bytes, seconds)
            times.append(seconds)
        return times

    prompt = request.prompt_tokens
    keys = shape.keys_at(prompt)
    num_chunks = -(-prompt // DEFAULT_BATCH_TOKENS)
    chunk_tokens = prompt // num_chunks
    chunk_s = stage_times(chunk_tokens, keys / 2, prompt * keys / 2 / num_chunks)
    codec = ring.codec(config.pool_codec, chunk_tokens * shape.hidden_size / max(chunk_s))
    send_s = ring.send_s(codec, chunk_tokens, shape.hidden_size)
    round_trip_s = sum(chunk_s) + sum(send_s) + ring.latency_s
    ttft_s = pipeline_s(num_chunks, max(chunk_s + send_s), round_trip_s, len(ring.stages))
    tpot_s = sum(stage_times(1, keys, keys)) + sum(ring.send_s(codec, 1, shape.hidden_size)) + ring.latency_s
    return PoolRequest(ring, codec, ttft_s, tpot_s)


def _place(hardware: PoolHardware, blocks: dict[Machine, ReplicaCost], num_kv_blocks: int) -> PoolRing | None:
    # A placement takes one size for each block, so the device on which it is largest sets it.
    widest = max(blocks.values(), key=lambda block: block.machine.itemsize)
    num_blocks = widest.shape.num_blocks
    weight_bytes = widest.weight_bytes - widest.embedding_and_head_bytes
    kv_bytes = num_kv_blocks * widest.kv_block_bytes
    model = ModelCosts(
        block_bytes=[math.ceil(weight_bytes + kv_bytes)] * num_blocks,
        block_costs=[1.0] * num_blocks,
        ends_bytes=math.ceil(widest.embedding_and_head_bytes),
        ends_cost=widest.head_s(1) / widest.stage_s(1, 0, 0),
        offload_min_bytes=math.ceil(_WINDOW_BLOCKS * weight_bytes + kv_bytes * num_blocks / len(hardware.devices)),
    )
    machines = []
    for device in hardware.devices:
        memory_bytes = SERVING_MEMORY_SHARE * device.memory_bytes - device.runtime_bytes
        machines.append(PoolMachine(memory_bytes, 1 / blocks[device].stage_s(1, 0, 0), offloads=True))
    return hardware.place(machines, model)
