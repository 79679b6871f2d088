"""Shares a process's memory among the weights, the cache and the work of a pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from atoll.config.serve import EngineConfig
from atoll.core.device import free_memory
from atoll.core.memory_limit import runtime_bytes, too_low

_LEAST_CACHE_BYTES = 32 << 20
_CACHE_SHARE = 0.4
"""Of the room, where the weights do not all fit anyway."""


@dataclass(frozen=True)
class ServingBudget:
    streamed: list[int]
    cache_bytes: int


def share_out(
    config: EngineConfig, device: torch.device, neighbours: int, units: Mapping[int, int], other_bytes: int, slots: int
) -> ServingBudget:
    """`units` are the sizes of what may be streamed, through so many `slots`. `neighbours` share the free memory."""
    taken = other_bytes + (runtime_bytes() if config.memory and device.type == "cpu" else 0)
    free = free_memory(device) * 0.9 / (neighbours if device.type == "cpu" else 1)
    room = int(free) - other_bytes
    is_capped = config.memory_bytes is not None and config.memory_bytes - taken < room
    room = (config.memory_bytes or 0) - taken if is_capped else room
    if (spare := room - sum(units.values())) >= max(_LEAST_CACHE_BYTES, room // 10):
        return ServingBudget([], spare if is_capped or config.cache_tokens or device.type != "cpu" else spare // 2)
    window = min(slots * max(units.values(), default=0), sum(units.values()))
    if room < window + _LEAST_CACHE_BYTES:
        raise too_low(config.memory if is_capped else None, taken + window + _LEAST_CACHE_BYTES, "for this model")
    cache_bytes = max(int((room - window) * _CACHE_SHARE), _LEAST_CACHE_BYTES)
    left = room - window - cache_bytes
    streamed = []
    for unit, size in units.items():
        if size <= left:
            left -= size
        else:
            streamed.append(unit)
    return ServingBudget(streamed, cache_bytes)
