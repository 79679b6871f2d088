"""From rows to the micro-batches of each group of processes that works on rows of its own."""

from collections.abc import Sequence

from atoll.data.order import micro_batches, share
from atoll.parallel.degrees import Degrees

_BATCHES_PER_RANK = 4
"""A pipeline of 1F1B then idles for at most a fifth of a step."""


def wanted_batches(degrees: Degrees, asked: int | None) -> int:
    return asked or (_BATCHES_PER_RANK * degrees.pp if degrees.pp > 1 else 1)


def deal(
    rows: Sequence[int], costs: Sequence[int], num_groups: int, max_tokens: int | None, wanted: int, halves: bool
) -> list[list[list[list[int]]]]:
    """For each group, equally many micro-batches, each of one half or two. One with no half is only a filler.

    There are at least as many as `wanted`, if there are rows for them. With no `max_tokens`, rows go one at a time.
    """
    cost_of = dict(zip(rows, costs, strict=True))

    def split(rows: Sequence[int], count: int) -> list[list[int]]:
        return [part for part in share(rows, [cost_of[row] for row in rows], count) if part]

    def fewest(rows: Sequence[int]) -> list[list[int]]:
        if max_tokens is None or not rows:
            return [[row] for row in rows]
        return micro_batches(rows, [cost_of[row] for row in rows], max_tokens)

    parts = share(rows, costs, num_groups)
    plans = [fewest(part) for part in parts]
    count = max(*map(len, plans), min(wanted, max(map(len, parts))))
    plans = [plan if len(plan) == count else split(part, count) for part, plan in zip(parts, plans, strict=True)]
    return [[split(batch, 1 + halves) for batch in plan + [[]] * (count - len(plan))] for plan in plans]
