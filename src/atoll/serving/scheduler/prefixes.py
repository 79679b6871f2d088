"""Groups prompts by common prefix, so that prefix caching saves the most tokens (BatchLLM's flattened tree)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(frozen=True)
class PrefixGroup:
    members: list[int]
    """Indices of prompts."""
    shared: int
    """The length of their common prefix."""

    @property
    def saved_tokens(self) -> int:
        return (len(self.members) - 1) * self.shared


@dataclass
class _Branch:
    first: int
    depth: int
    groups: list[PrefixGroup] = field(default_factory=list)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def prefix_groups(prompts: Sequence[Sequence[int]]) -> list[PrefixGroup]:
    """Every prompt's index is in one group. A branch of the tree stays whole unless its parts save more apart."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)  # type: ignore[arg-type]
    depths = [common_prefix_length(prompts[a], prompts[b]) for a, b in pairwise(order)]
    if prompts:
        depths.append(0)  # It closes every branch after the last prompt.
    stack = [_Branch(0, 0)]
    for position, depth in enumerate(depths):
        first = position
        groups = [PrefixGroup([order[position]], 0)]
        while stack[-1].depth > depth:
            branch = stack.pop()
            first = branch.first
            groups = branch.groups + groups
            if (position - first) * branch.depth >= sum(group.saved_tokens for group in groups):
                groups = [PrefixGroup(order[first : position + 1], branch.depth)]
        if stack[-1].depth < depth:
            stack.append(_Branch(first, depth))
        stack[-1].groups += groups
    return stack[0].groups
