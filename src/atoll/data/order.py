"""Which samples a step takes, and how they are divided among ranks and micro-batches. All are pure functions."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from atoll.core.seeds import derive

_MASK_64 = (1 << 64) - 1
_FEISTEL_ROUNDS = 8


@dataclass(frozen=True)
class SampleOrder:
    """An endless stream of epochs, each a fresh shuffle of every sample, taken `batch` samples at a time.

    A step that straddles two epochs may hold a sample twice. With `max_samples`, the stream ends after that many
    samples: the last step is short and later ones are empty.
    """

    num_samples: int
    batch: int
    seed: int
    max_samples: int | None = None
    subset: range | np.ndarray | None = field(default=None, compare=False)
    """The corpus indices of the `num_samples` samples to take. By default they are the first."""

    def __post_init__(self) -> None:
        assert self.num_samples > 0 and self.batch > 0

    def rows(self, step: int) -> list[int]:
        """The corpus indices of the samples of `step`, which counts from 1."""
        assert step >= 1
        end = step * self.batch
        if self.max_samples is not None:
            end = min(end, self.max_samples)
        return [self.sample_at(position) for position in range((step - 1) * self.batch, end)]

    def sample_at(self, position: int) -> int:
        """The corpus index at a position of the stream, which counts from 0."""
        # A Feistel network permutes a power of four with no table. Applying it until the result is a sample
        # again narrows that to a permutation of the samples.
        epoch, index = divmod(position, self.num_samples)
        half_bits = max(2, ((self.num_samples - 1).bit_length() + 1) // 2)
        while True:
            left, right = divmod(index, 1 << half_bits)
            for key in _round_keys(self.seed, epoch):
                left, right = right, left ^ (_splitmix64(right + key) >> (64 - half_bits))
            index = left << half_bits | right
            if index < self.num_samples:
                return index if self.subset is None else int(self.subset[index])


@lru_cache(maxsize=16)
def _round_keys(seed: int, epoch: int) -> tuple[int, ...]:
    return tuple(derive("order", seed, epoch, number) for number in range(_FEISTEL_ROUNDS))


def shuffled(count: int, seed: int) -> np.ndarray:
    """A permutation that, unlike numpy's own, is the same in every release."""
    return np.argsort(_splitmix64(np.arange(count, dtype=np.uint64) + np.uint64(seed)))


def _splitmix64(value: Any) -> Any:
    """SplitMix64's scrambler, for an integer or an array of uint64: every input bit affects the high bits."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    return (value ^ value >> 27) * 0x94D049BB133111EB & _MASK_64


def split_by_cost(samples: Sequence[int], costs: Sequence[int], num_parts: int) -> list[list[int]]:
    """Split `samples` into parts of nearly equal cost. `costs[i]` belongs to `samples[i]`. Parts may be empty."""
    assert len(samples) == len(costs) and num_parts > 0
    return _to_samples(samples, _balance(_costliest_first(costs), costs, num_parts))


def split_in_proportion(samples: Sequence[int], costs: Sequence[int], sizes: Sequence[float]) -> list[list[int]]:
    """Split `samples` into parts whose costs are nearly in proportion to `sizes`."""
    parts: list[list[int]] = [[] for _ in sizes]
    scale = sum(costs) / sum(sizes)
    # A heap of how far each part's cost is above its target.
    excess = sorted((-size * scale, number) for number, size in enumerate(sizes))
    for index in _costliest_first(costs):
        over, number = excess[0]
        parts[number].append(index)
        heapq.heapreplace(excess, (over + costs[index], number))
    return _to_samples(samples, parts)


def pack_micro_batches(samples: Sequence[int], costs: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Few, evenly filled groups that each cost at most `max_tokens`. A sample that costs more stands alone."""
    assert len(samples) == len(costs) and max_tokens > 0
    ranked = _costliest_first(costs)
    oversized = [[index] for index in ranked if costs[index] > max_tokens]
    rest = ranked[len(oversized) :]
    # The tight packing says how many groups are enough; an even one with no more groups is better.
    tight = _first_fit(rest, costs, max_tokens)
    total_cost = sum(int(costs[index]) for index in rest)
    fewest = max(1, (total_cost + max_tokens - 1) // max_tokens)
    for num_groups in range(fewest, len(tight) + 1):
        even = _balance(rest, costs, num_groups)
        if all(sum(int(costs[index]) for index in group) <= max_tokens for group in even):
            return _to_samples(samples, oversized + even)
    return _to_samples(samples, oversized + tight)


def _costliest_first(costs: Sequence[int]) -> list[int]:
    return sorted(range(len(costs)), key=lambda index: -int(costs[index]))


def _balance(ranked: list[int], costs: Sequence[int], num_parts: int) -> list[list[int]]:
    """Give each index in turn to the part with the least cost so far."""
    parts: list[list[int]] = [[] for _ in range(num_parts)]
    loads = [(0, number) for number in range(num_parts)]
    for index in ranked:
        load, number = loads[0]
        parts[number].append(index)
        heapq.heapreplace(loads, (load + int(costs[index]), number))
    return parts


def _first_fit(ranked: list[int], costs: Sequence[int], max_tokens: int) -> list[list[int]]:
    groups: list[list[int]] = []
    room: list[int] = []
    for index in ranked:
        cost = int(costs[index])
        number = next((number for number, free in enumerate(room) if free >= cost), len(room))
        if number == len(room):
            groups.append([])
            room.append(max_tokens)
        groups[number].append(index)
        room[number] -= cost
    return groups


def _to_samples(samples: Sequence[int], parts: list[list[int]]) -> list[list[int]]:
    return [[int(samples[index]) for index in sorted(part)] for part in parts]
