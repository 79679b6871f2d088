"""Divides a rank's memory among the weights, the KV cache and the activations."""

from collections.abc import Mapping
from dataclasses import dataclass

from atoll.config.serve import EngineConfig
from atoll.core.device import free_memory
from atoll.core.errors import UserError
from atoll.core.memory_limit import memory_too_low_error, runtime_bytes
from atoll.core.memory_model import SERVING_MEMORY_SHARE
from atoll.kernels.base import Backend

_MIN_CACHE_BYTES = 32 << 20
_CACHE_SHARE_IF_STREAMING = 0.4
"""The KV cache's share of the memory, where the weights do not all fit anyway."""


@dataclass(frozen=True)
class ServingBudget:
    streamed_units: list[int]
    cache_bytes: int


def plan_memory(
    config: EngineConfig,
    backend: Backend,
    num_local_ranks: int,
    unit_bytes: Mapping[int, int],
    other_bytes: int,
    window_units: int,
    rollout_cache_bytes: int | None = None,
) -> ServingBudget:
    """Raises `UserError` if the model cannot fit.

    `unit_bytes` has the weights that may be streamed from disk, `window_units` at a time. `other_bytes` must stay in
    memory. The `num_local_ranks` processes of this machine share the host's memory.

    An engine for rollouts cannot stream, since a trainer replaces its weights. It needs `rollout_cache_bytes` too.
    """
    fixed_bytes = other_bytes
    free = free_memory(backend.device) * SERVING_MEMORY_SHARE
    if backend.uses_host_memory:
        free /= num_local_ranks
        if config.memory:
            fixed_bytes += runtime_bytes()
    available = int(free) - other_bytes
    is_capped = False
    if config.memory_bytes is not None and config.memory_bytes - fixed_bytes < available:
        is_capped = True
        available = config.memory_bytes - fixed_bytes

    weight_bytes = sum(unit_bytes.values())
    spare = available - weight_bytes
    may_take_all = is_capped or config.cache_tokens or not backend.uses_host_memory
    cache_bytes = spare if may_take_all else spare // 2
    if rollout_cache_bytes is not None:
        min_cache_bytes = _MIN_CACHE_BYTES + rollout_cache_bytes
        if spare < min_cache_bytes:
            needed = fixed_bytes + weight_bytes + min_cache_bytes
            error = memory_too_low_error(config.memory if is_capped else None, needed, "for the rollout engine")
            raise UserError(f"{error} A worker can also --join from elsewhere, and divide the model by its --layout.")
        return ServingBudget([], max(cache_bytes, min_cache_bytes))
    if spare >= max(_MIN_CACHE_BYTES, available // 10):
        return ServingBudget([], cache_bytes)

    window_bytes = min(window_units * max(unit_bytes.values(), default=0), weight_bytes)
    if available < window_bytes + _MIN_CACHE_BYTES:
        needed = fixed_bytes + window_bytes + _MIN_CACHE_BYTES
        raise memory_too_low_error(config.memory if is_capped else None, needed, "for this model")
    cache_bytes = max(int((available - window_bytes) * _CACHE_SHARE_IF_STREAMING), _MIN_CACHE_BYTES)
    left = available - window_bytes - cache_bytes
    streamed_units = []
    for unit, size in unit_bytes.items():
        if size <= left:
            left -= size
        else:
            streamed_units.append(unit)
    return ServingBudget(streamed_units, cache_bytes)
