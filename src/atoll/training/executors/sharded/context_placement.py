"""Under `cp`: which rows are split, over which processes, and in which pass.

A row is split only if it does not fit one process, or if the step is faster for it (ByteScale), and over the number of
processes that a cost model picks (FlexSP). They lie on one machine if they can (Zeppelin).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atoll.models.experts import stacked_parameters
from atoll.models.linear_attention import linear_layers
from atoll.models.transforms import blocks

Members = tuple[int, ...]
"""Groups, as `data_index` numbers them."""
_GAIN = 1.05
"""Each wider split must promise this much."""
_MIN_CHUNK = 64
"""With fewer tokens on each process, a split is not worth its messages."""
_NEAR_BYTE_PRODUCTS = 32
"""What a core computes while a byte goes through loopback."""


@dataclass(frozen=True)
class ContextCosts:
    """Times, over that of one token's way through a block's matrices."""

    pair: float
    """Of a query with a key, in a mean block."""
    window: int | None
    near: float
    far: float
    """Of passing one token's keys and values on and their gradients back, within a machine and between two."""

    def of(self, length: int, size: int = 1, crosses: bool = False) -> float:
        """A row's time on each of `size` processes. Only attention hides transfers."""
        reach = min(self.window or length, length)
        attention = self.pair * reach * (length - reach / 2) / size
        transfer = (self.far if crosses else self.near) * min(length * (size - 1) / size, 2 * reach)
        return length / size + max(attention, transfer)


@dataclass(frozen=True)
class ContextPlacer:
    teams: Sequence[Members]
    machines: Sequence[int]
    """By group."""
    capacity: int
    """The most tokens of one row on one process."""
    prices: ContextCosts

    def cost(self, length: int, members: Members) -> float:
        return self.prices.of(length, len(members), len({self.machines[member] for member in members}) > 1)

    def place(self, lengths: Sequence[int], splits_all: bool) -> list[Members]:
        """Longest first, each row goes where it ends soonest, counted from an even share of the work."""
        loads = np.zeros(len(self.machines))
        size = len(self.teams[0])
        even = sum(map(self.prices.of, lengths)) / len(loads)
        placed = [Members()] * len(lengths)
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            length = lengths[index]
            best = (np.inf, 0.0, Members())
            fewest = size if splits_all else min(-(-length // self.capacity), size)
            for count in range(fewest, max(fewest, min(size, length // _MIN_CHUNK)) + 1):
                end, cost, members = min(self._choices(loads, length, count))
                if max(end, even) * _GAIN < best[0]:
                    best = max(end, even), cost, members
                if best[0] <= even * _GAIN:
                    break
            loads[list(best[2])] += best[1]
            placed[index] = best[2]
        return placed

    def _choices(self, loads: np.ndarray, length: int, count: int) -> Iterator[tuple[float, float, Members]]:
        """When the row would end, what it costs each member, and the members."""
        for members in [(int(loads.argmin()),)] if count == 1 else self._idlest(loads, count):
            cost = self.cost(length, members)
            yield loads[list(members)].max() + cost, cost, members

    def _idlest(self, loads: np.ndarray, count: int) -> Iterator[Members]:
        """Of each machine, and of each team on its idlest machines."""
        for team in self.teams:
            machines: dict[int, list[int]] = {}
            for member in sorted(team, key=loads.__getitem__):
                machines.setdefault(self.machines[member], []).append(member)
            for ranked in (*machines.values(), [member for members in machines.values() for member in members]):
                if len(ranked) >= count:
                    yield tuple(sorted(ranked[:count]))


def context_costs(model: Any, value_bytes: int, far_byte_products: float | None) -> ContextCosts:
    """`far_byte_products` is how many products a process computes while one byte crosses to another machine."""
    config = model.config.get_text_config()
    layers = blocks(model)
    stacks = stacked_parameters(model)
    top = getattr(config, "num_experts_per_tok", None) or 1
    # Backward has twice the products of forward, and attention's two and a half times.
    products = 3 * sum(top * p.numel() // len(p) if p in stacks else p.numel() for b in layers for p in b.parameters())
    queries = config.num_attention_heads
    num_softmax = len(layers) - len(linear_layers(model))
    size = getattr(config, "head_dim", None) or config.hidden_size // queries
    sent = 4.5 * (getattr(config, "num_key_value_heads", None) or queries) * size * value_bytes * num_softmax / products
    # Rounded, so that a run seldom depends on its timings.
    far = sent * 2 ** round(math.log2(max(far_byte_products or 0, _NEAR_BYTE_PRODUCTS)))
    is_windowed = "full_attention" not in (getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) if is_windowed else None
    return ContextCosts(7 * queries * size * num_softmax / products, window, sent * _NEAR_BYTE_PRODUCTS, far)


def shared_passes(
    placed: Sequence[Members], lengths: Sequence[int], max_tokens: int, wanted: int
) -> list[dict[Members, list[int]]]:
    """For each pass, the split rows by their members, as indices.

    A process with more than `max_tokens` of a row has it alone. A pipeline gets its `wanted` passes, if there are rows.
    """
    passes: list[tuple[dict[Members, list[int]], dict[int, float]]] = []
    split = [index for index, members in enumerate(placed) if len(members) > 1]
    for index in sorted(split, key=lambda index: -lengths[index] / len(placed[index])):
        members = placed[index]
        tokens = lengths[index] / len(placed[index])
        fitting = (each for each in passes if all(each[1].get(m, -tokens) + tokens <= max_tokens for m in members))
        if len(passes) < wanted or not (found := min(fitting, key=lambda each: sum(each[1].values()), default=None)):
            passes.append(found := ({}, {}))
        found[0].setdefault(members, []).append(index)
        found[1].update({member: found[1].get(member, 0.0) + tokens for member in members})
    return [circles for circles, _ in passes]
