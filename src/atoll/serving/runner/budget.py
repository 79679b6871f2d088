"""Divides a GPU's memory among its processes, and a rank's among the weights, the KV cache and the activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from atoll.config.serve import EngineConfig
from atoll.core.device import free_memory
from atoll.core.errors import UserError
from atoll.core.memory_limit import memory_too_low_error, runtime_bytes
from atoll.core.memory_model import FP32_BYTES, SERVING_MEMORY_SHARE
from atoll.kernels.base import Backend

MIN_CACHE_BYTES = 32 << 20
MIN_SPARE_SHARE = 0.1
"""Weights stay in memory only if they leave this share of it for the KV cache."""
_CACHE_SHARE_IF_STREAMING = 0.4
"""The KV cache's share of the memory, where the weights do not all fit anyway."""
_CONTEXT_BYTES = 512 << 20
"""What the driver takes of a GPU for each process."""
_FLOATS_PER_LOGIT = 3
_FLOATS_PER_SORTED_LOGIT = 12
"""On a GPU, top-p sorts the whole vocabulary. That takes 64-bit indices, and a second buffer for each array."""


@dataclass(frozen=True)
class ServingBudget:
    streamed_units: list[int]
    cache_bytes: int


def equal_share(gpu: torch.device, num_processes: int) -> int | None:
    """What each process may take of a GPU, or None if there is only one. Call it before any of them has started."""
    if num_processes < 2:
        return None
    free = free_memory(gpu)
    contexts = min((num_processes - 1) * _CONTEXT_BYTES, free // 8)
    return (free - contexts) // num_processes


def sampling_bytes(num_logits: int, device: torch.device, is_for_rollouts: bool) -> int:
    """For the logits and the sampler's temporaries. Rollouts are sampled without top-p."""
    may_sort = device.type != "cpu" and not is_for_rollouts
    return FP32_BYTES * num_logits * (_FLOATS_PER_SORTED_LOGIT if may_sort else _FLOATS_PER_LOGIT)


def available_bytes(config: EngineConfig, backend: Backend) -> int:
    """What `plan_memory` would now have for the weights, the activations and the KV cache of a machine's only rank."""
    free = int(free_memory(backend.device) * SERVING_MEMORY_SHARE)
    if config.memory_bytes is None:
        return free
    return min(free, config.memory_bytes - (runtime_bytes() if backend.uses_host_memory else 0))


def plan_memory(
    config: EngineConfig,
    backend: Backend,
    num_local_ranks: int,
    gpu_bytes: int | None,
    unit_bytes: Mapping[int, int],
    other_bytes: int,
    window_units: int,
    rollout_cache_bytes: int | None = None,
) -> ServingBudget:
    """Raises `UserError` if the model cannot fit.

    `unit_bytes` has the weights that may be streamed from disk, `window_units` at a time. `other_bytes` must stay in
    memory. The `num_local_ranks` processes of this machine share the host's memory. `gpu_bytes` is this rank's share
    of a GPU that others use too.

    An engine for rollouts cannot stream, since a trainer replaces its weights. It needs `rollout_cache_bytes` too.
    """
    fixed_bytes = other_bytes
    free = free_memory(backend.device) * SERVING_MEMORY_SHARE
    if gpu_bytes is not None:
        free = min(free, gpu_bytes * SERVING_MEMORY_SHARE)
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
        min_cache_bytes = MIN_CACHE_BYTES + rollout_cache_bytes
        if spare < min_cache_bytes:
            needed = fixed_bytes + weight_bytes + min_cache_bytes
            error = memory_too_low_error(config.memory if is_capped else None, needed, "for the rollout engine")
            raise UserError(f"{error} A worker can also --join from elsewhere, and divide the model by its --layout.")
        return ServingBudget([], max(cache_bytes, min_cache_bytes))
    if spare >= max(MIN_CACHE_BYTES, int(available * MIN_SPARE_SHARE)):
        return ServingBudget([], cache_bytes)

    window_bytes = min(window_units * max(unit_bytes.values(), default=0), weight_bytes)
    if available < window_bytes + MIN_CACHE_BYTES:
        needed = fixed_bytes + window_bytes + MIN_CACHE_BYTES
        raise memory_too_low_error(config.memory if is_capped else None, needed, "for this model")
    cache_bytes = max(int((available - window_bytes) * _CACHE_SHARE_IF_STREAMING), MIN_CACHE_BYTES)
    left = available - window_bytes - cache_bytes
    streamed_units = []
    for unit, size in unit_bytes.items():
        if size <= left:
            left -= size
        else:
            streamed_units.append(unit)
    return ServingBudget(streamed_units, cache_bytes)
