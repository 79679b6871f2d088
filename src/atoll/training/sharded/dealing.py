"""From rows to the micro-batches of each group of processes that works on rows of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from atoll.data.order import micro_batches, share
from atoll.parallel.degrees import Degrees
from atoll.training.sharded.spreading import Members, shared_passes

_BATCHES_PER_RANK = 4
"""A pipeline of 1F1B then idles for at most a fifth of a step."""


class Hand(NamedTuple):
    """One group's micro-batch under `cp`."""

    shared: list[tuple[Members, list[int]]]
    whole: list[int]


def wanted_batches(degrees: Degrees, asked: int | None) -> int:
    return asked or (_BATCHES_PER_RANK * degrees.pp if degrees.pp > 1 else 1)


def deal(
    rows: Sequence[int], costs: Sequence[int], num_groups: int, max_tokens: int | None, wanted: int, halves: bool
) -> list[list[list[list[int]]]]:
    """For each group, equally many micro-batches, each of one half or two. One with no half is only a filler.

    There are at least as many as `wanted`, if there are rows for them. With no `max_tokens`, rows go one at a time.
    """
    cost_of = dict(zip(rows, costs, strict=True))
    plans = _in_step(share(rows, costs, num_groups), cost_of, [0] * num_groups, max_tokens, wanted, 0)
    return [[_split(batch, cost_of, 1 + halves) for batch in plan] for plan in plans]


def deal_spread(
    rows: Sequence[int],
    lengths: Sequence[int],
    placed: Sequence[Members],
    num_groups: int,
    max_tokens: int,
    wanted: int,
) -> list[list[Hand]]:
    """As `deal`, with each row's groups `placed`. A group takes whole rows in the passes in which it shares none."""
    wholes, passes = [list[int]() for _ in range(num_groups)], shared_passes(placed, lengths, max_tokens, wanted)
    for row, members in zip(rows, placed, strict=True):
        wholes[members[0]] += [row] * (len(members) == 1)
    shared = [
        [[(members, [rows[i] for i in some]) for members, some in each.items() if group in members] for each in passes]
        for group in range(num_groups)
    ]
    taken, cost_of = [sum(map(bool, own)) for own in shared], dict(zip(rows, lengths, strict=True))
    hands = []
    for own, plan in zip(shared, _in_step(wholes, cost_of, taken, max_tokens, wanted, len(passes)), strict=True):
        hands.append([Hand(circles, [] if circles else plan.pop(0)) for circles in own])
        hands[-1] += [Hand([], batch) for batch in plan]
    return hands


def _in_step(
    parts: Sequence[list[int]],
    cost_of: Mapping[int, int],
    taken: Sequence[int],
    max_tokens: int | None,
    wanted: int,
    least: int,
) -> list[list[list[int]]]:
    """Each part's micro-batches, so that all have equally many with those that are `taken`, and at `least` so many."""

    def fewest(rows: Sequence[int]) -> list[list[int]]:
        if max_tokens is None or not rows:
            return [[row] for row in rows]
        return micro_batches(rows, [cost_of[row] for row in rows], max_tokens)

    plans = [fewest(part) for part in parts]
    each = list(zip(parts, plans, taken, strict=True))
    count = max(least, *(max(busy + len(plan), min(wanted, busy + len(part))) for part, plan, busy in each))
    for part, plan, busy in each:
        if len(plan) < count - busy:
            plan[:] = _split(part, cost_of, count - busy)
        plan += [[]] * (count - busy - len(plan))
    return plans


def _split(rows: Sequence[int], cost_of: Mapping[int, int], count: int) -> list[list[int]]:
    return [part for part in share(rows, [cost_of[row] for row in rows], count) if part]
