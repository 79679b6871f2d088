"""Divides rows into groups that each share one prefix, so that the most is shared (BatchLLM's flattened tree)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(frozen=True)
class PrefixGroup:
    members: list[int]
    shared: int

    @property
    def saving(self) -> int:
        return (len(self.members) - 1) * self.shared


@dataclass
class _Branch:
    first: int
    depth: int
    groups: list[PrefixGroup] = field(default_factory=list)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def prefix_groups(rows: Sequence[Sequence[int]]) -> list[PrefixGroup]:
    """Every row's index is in one group. A branch of the tree stays whole unless its parts save more apart."""
    order = sorted(range(len(rows)), key=rows.__getitem__)  # type: ignore[arg-type]
    depths = [shared_length(rows[a], rows[b]) for a, b in pairwise(order)]
    stack = [_Branch(0, 0)]
    for place, depth in enumerate([*depths, 0][: len(rows)]):
        first = place
        groups = [PrefixGroup([order[place]], 0)]
        while stack[-1].depth > depth:
            branch = stack.pop()
            first = branch.first
            groups = branch.groups + groups
            if (place - first) * branch.depth >= sum(group.saving for group in groups):
                groups = [PrefixGroup(order[first : place + 1], branch.depth)]
        if stack[-1].depth < depth:
            stack.append(_Branch(first, depth))
        stack[-1].groups += groups
    return stack[0].groups
