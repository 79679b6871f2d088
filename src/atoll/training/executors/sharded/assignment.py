"""From rows to the micro-batches of each group of processes that works on rows of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from atoll.data.order import micro_batches, share
from atoll.training.executors.sharded.context_placement import ContextPlacer, Members, shared_passes


class ContextAssignment(NamedTuple):
    """One group's micro-batch under `cp`."""

    shared: list[tuple[Members, list[int]]]
    whole: list[int]


def assign(
    rows: Sequence[int], costs: Sequence[int], num_groups: int, max_tokens: int | None, wanted: int, halves: bool
) -> list[list[list[list[int]]]]:
    """For each group, equally many micro-batches, each of one half or two. One with no half is only a filler.

    There are at least as many as `wanted`, if there are rows for them. With no `max_tokens`, rows go one at a time.
    """
    cost_of = dict(zip(rows, costs, strict=True))
    plans = _in_step(share(rows, costs, num_groups), cost_of, max_tokens, wanted)
    return [[_split(batch, cost_of, 1 + halves) for batch in plan] for plan in plans]


def assign_with_context(
    pool: ContextPlacer,
    rows: Sequence[int],
    lengths: Sequence[int],
    placed: Sequence[Members],
    max_tokens: int,
    wanted: int,
) -> list[list[ContextAssignment]]:
    """As `deal`, with each row's groups `placed`.

    Sharded weights and experts keep all groups in step. So split rows go first, a group with less of them in a pass
    makes up for it with whole rows, and the other passes go by falling cost.
    """
    length_of = dict(zip(rows, lengths, strict=True))
    hands = [list[ContextAssignment]() for _ in pool.machines]
    wholes = [list[int]() for _ in hands]
    for row, members in sorted(zip(rows, placed, strict=True), key=lambda pair: -length_of[pair[0]]):
        wholes[members[0]] += [row] * (len(members) == 1)
    for circles in shared_passes(placed, lengths, max_tokens, wanted):
        costs, tokens = np.zeros((2, len(hands)))
        for members, some in circles.items():
            costs[list(members)] += sum(pool.cost(lengths[index], members) for index in some)
            tokens[list(members)] += sum(lengths[index] for index in some) / len(members)
        for group, own in enumerate(hands):
            shared = [(members, [rows[i] for i in some]) for members, some in circles.items() if group in members]
            time = costs.max() - costs[group]
            room = pool.capacity - tokens[group]
            taken = list[int]()
            left = list[int]()
            for row in wholes[group]:
                if fits := length_of[row] <= room and (cost := pool.prices.of(length_of[row])) < 2 * time:
                    time = time - cost
                    room = room - length_of[row]
                (taken if fits else left).append(row)
            own.append(ContextAssignment(shared, taken))
            wholes[group] = left
    for own, plan in zip(hands, _in_step(wholes, length_of, max_tokens, wanted - len(hands[0])), strict=True):
        plan.sort(key=lambda batch: -sum(pool.prices.of(length_of[row]) for row in batch))
        own += [ContextAssignment([], batch) for batch in plan]
    return hands


def _in_step(
    parts: Sequence[list[int]], cost_of: Mapping[int, int], max_tokens: int | None, wanted: int
) -> list[list[list[int]]]:
    def fewest(rows: Sequence[int]) -> list[list[int]]:
        if max_tokens is None or not rows:
            return [[row] for row in rows]
        return micro_batches(rows, [cost_of[row] for row in rows], max_tokens)

    plans = [fewest(part) for part in parts]
    count = max(*map(len, plans), min(wanted, max(map(len, parts))))
    plans = [
        plan if len(plan) == count else _split(part, cost_of, count) for part, plan in zip(parts, plans, strict=True)
    ]
    return [plan + [[]] * (count - len(plan)) for plan in plans]


def _split(rows: Sequence[int], cost_of: Mapping[int, int], count: int) -> list[list[int]]:
    return [part for part in share(rows, [cost_of[row] for row in rows], count) if part]
