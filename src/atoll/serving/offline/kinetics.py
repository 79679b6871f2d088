"""The cost of a completion in FLOPs and in reads of the KV cache, which dominate when it is long (Kinetics)."""

from dataclasses import dataclass
from typing import Any

from atoll.serving.kv_cache.block_pool import BLOCK_SIZE
from atoll.serving.runner.batch import RECENT_PAGES


@dataclass(frozen=True)
class KineticsShape:
    parameters: int
    cache_values: int
    """For each token: the keys and values of all layers."""
    group: int
    """Query heads for each key head."""
    itemsize: float

    @classmethod
    def of(cls, config: Any, parameters: int, page_bytes: int, itemsize: float) -> "KineticsShape":
        heads = getattr(config, "num_attention_heads", 1)
        group = heads // (getattr(config, "num_key_value_heads", None) or heads)
        return cls(parameters, round(page_bytes / itemsize) // BLOCK_SIZE, group, itemsize)


def completion_cost(
    shape: KineticsShape, prompt: int, output: int, top_pages: int | None = None
) -> tuple[float, float]:
    """FLOPs, and bytes of KV cache read. The weights' bytes are shared by a batch, and left out."""
    seen = (prompt + output / 2) * output
    budget = (1 + (top_pages or 0) + RECENT_PAGES) * BLOCK_SIZE
    if top_pages and prompt + output > budget:
        # A block's mean key is read in place of its keys and values.
        seen = budget * output - max(0, budget - prompt) ** 2 / 2 + seen / (2 * BLOCK_SIZE)
    values = seen * shape.cache_values
    return 2 * (shape.parameters * output + shape.group * values), values * shape.itemsize
