"""Assigns a step's samples to the data ranks, and divides each rank's into micro-batches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from atoll.data.order import pack_micro_batches, split_by_cost
from atoll.training.executors.sharded.context_placement import ContextPlacer, DataRanks, split_micro_batches


class ContextAssignment(NamedTuple):
    """One data rank's micro-batch under context parallelism."""

    split: list[tuple[DataRanks, list[int]]]
    """Samples that are split, each list with the data ranks that share it."""
    whole: list[int]


def assign(
    samples: Sequence[int],
    lengths: Sequence[int],
    num_ranks: int,
    max_tokens: int | None,
    min_micro_batches: int,
    in_halves: bool,
) -> list[list[list[list[int]]]]:
    """The samples by data rank, micro-batch and half. All ranks get equally many micro-batches; fillers have no half.

    There are at least `min_micro_batches`, if there are enough samples. With no `max_tokens`, each has one sample.
    """
    length_of = dict(zip(samples, lengths, strict=True))
    by_rank = _equally_many_micro_batches(
        split_by_cost(samples, lengths, num_ranks), length_of, max_tokens, min_micro_batches
    )
    num_halves = 2 if in_halves else 1
    return [[_divide(micro_batch, length_of, num_halves) for micro_batch in own] for own in by_rank]


def assign_with_context(
    placer: ContextPlacer,
    samples: Sequence[int],
    lengths: Sequence[int],
    placements: Sequence[DataRanks],
    max_tokens: int,
    min_micro_batches: int,
) -> list[list[ContextAssignment]]:
    """As `assign`, where `placements` gives the data ranks of each sample.

    FSDP and expert parallelism keep all ranks in step. So split samples go first, and a rank that has less of them in
    a micro-batch fills it with whole samples. The other micro-batches follow in order of falling cost.
    """
    num_ranks = len(placer.machines)
    length_of = dict(zip(samples, lengths, strict=True))
    unassigned: list[list[int]] = [[] for _ in range(num_ranks)]
    for sample, ranks in sorted(zip(samples, placements, strict=True), key=lambda pair: -length_of[pair[0]]):
        if len(ranks) == 1:
            unassigned[ranks[0]].append(sample)

    assignments: list[list[ContextAssignment]] = [[] for _ in range(num_ranks)]
    for micro_batch in split_micro_batches(placements, lengths, max_tokens, min_micro_batches):
        costs = np.zeros(num_ranks)
        tokens = np.zeros(num_ranks)
        for ranks, indices in micro_batch.items():
            costs[list(ranks)] += sum(placer.cost(lengths[index], ranks) for index in indices)
            tokens[list(ranks)] += sum(lengths[index] for index in indices) / len(ranks)
        for rank in range(num_ranks):
            split = [(ranks, [samples[i] for i in indices]) for ranks, indices in micro_batch.items() if rank in ranks]
            idle_time = costs.max() - costs[rank]
            whole = _take_fitting(placer, unassigned[rank], length_of, idle_time, placer.capacity - tokens[rank])
            assignments[rank].append(ContextAssignment(split, whole))

    rest = _equally_many_micro_batches(unassigned, length_of, max_tokens, min_micro_batches - len(assignments[0]))
    for own, batches in zip(assignments, rest, strict=True):
        batches.sort(key=lambda batch: -sum(placer.costs.of(length_of[sample]) for sample in batch))
        own.extend(ContextAssignment([], batch) for batch in batches)
    return assignments


def _take_fitting(
    placer: ContextPlacer, samples: list[int], length_of: Mapping[int, int], idle_time: float, free_tokens: float
) -> list[int]:
    """Remove and return the `samples` that fit in memory, and that overrun the idle time by less than they fill it."""
    taken = []
    left = []
    for sample in samples:
        cost = placer.costs.of(length_of[sample])
        if length_of[sample] <= free_tokens and cost < 2 * idle_time:
            idle_time -= cost
            free_tokens -= length_of[sample]
            taken.append(sample)
        else:
            left.append(sample)
    samples[:] = left
    return taken


def _equally_many_micro_batches(
    by_rank: Sequence[list[int]], length_of: Mapping[int, int], max_tokens: int | None, min_count: int
) -> list[list[list[int]]]:
    """Divide each rank's samples into the same number of micro-batches, some of which may be empty."""

    def fewest(samples: Sequence[int]) -> list[list[int]]:
        if max_tokens is None or not samples:
            return [[sample] for sample in samples]
        return pack_micro_batches(samples, [length_of[sample] for sample in samples], max_tokens)

    fewest_by_rank = [fewest(samples) for samples in by_rank]
    count = max(max(map(len, fewest_by_rank)), min(min_count, max(map(len, by_rank))))
    result = []
    for samples, batches in zip(by_rank, fewest_by_rank, strict=True):
        if len(batches) != count:
            batches = _divide(samples, length_of, count)
        result.append(batches + [[] for _ in range(count - len(batches))])
    return result


def _divide(samples: Sequence[int], length_of: Mapping[int, int], count: int) -> list[list[int]]:
    """Into up to `count` parts of nearly equal length, none of them empty."""
    return [part for part in split_by_cost(samples, [length_of[sample] for sample in samples], count) if part]
