"""Chooses which machines hold a stage together, and their order in the ring.

The problem contains bin packing and the traveling salesman's. Up to `_MAX_EXHAUSTIVE` machines every choice is tried,
and beyond that a few likely ones.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from atoll.parallel.pool.stage_costs import Links
from atoll.parallel.pool.stage_cuts import Group, Order, StageCutter

_MAX_EXHAUSTIVE = 5


def hop_times(order: Order, links: Links | None) -> list[float]:
    """The seconds for a byte on each hop of the ring, slowest first, so that a smaller list is a better ring."""
    return sorted((_hop_time(order[position - 1], group, links) for position, group in enumerate(order)), reverse=True)


class OrderSearch:
    def __init__(self, cutter: StageCutter, links: Links | None, replicate: bool, first: int | None) -> None:
        self.cutter = cutter
        self.links = links
        self.replicate = replicate
        self.first = first
        model = cutter.model
        by_memory = sorted(
            range(len(cutter.machines)), key=lambda index: (-cutter.capacities[index], -cutter.machines[index].speed)
        )
        smallest_block = min(model.block_bytes, default=0)
        self.members = [index for index in by_memory if index == first or cutter.capacities[index] >= smallest_block]
        """The machines that can hold a block, from the largest."""
        self._ends_only = [
            index for index in by_memory if index not in self.members and cutter.capacities[index] >= model.ends_bytes
        ]

    def best(self, max_stages: int) -> Order | None:
        """The fastest order with `max_stages` stages, or as few more as memory needs. None if nothing fits."""
        if self.bytes_left_over() > 0:
            return None
        order = self._best_of(self.members, max_stages)
        if order is None and self._ends_only:
            order = self._best_of(self.members + self._ends_only[:1], max_stages)
        return order

    def bytes_left_over(self) -> float:
        """The bytes that find no place when every machine holds a stage of its own, as far as the search can tell."""
        groups: list[Group] = [(index,) for index in self.members + self._ends_only[:1]]
        if not groups:
            return self.cutter.model.ends_bytes + sum(self.cutter.model.block_bytes)
        if len(groups) <= _MAX_EXHAUSTIVE:
            orders = list(permutations(groups))
        else:
            orders = _rotations(groups) + _rotations(groups[::-1])
        return min(self.cutter.bytes_left_over(order) for order in orders if self._starts_right(order[0]))

    def _best_of(self, members: list[int], max_stages: int) -> Order | None:
        # Where blocks differ in size, a small machine may find none that it can hold. Then the pool goes without it.
        while members:
            most_stages = min(len(members), self.cutter.num_blocks + 1)
            for num_stages in range(min(max_stages, most_stages), most_stages + 1):
                arranged = [self._arrange(groups) for groups in self._groupings(members, num_stages)]
                orders = [order for order in arranged if order is not None]
                if orders:
                    return min(orders, key=lambda order: (self.cutter.best_time(order), hop_times(order, self.links)))
            smallest = next((index for index in reversed(members) if index != self.first), self.first)
            members = [index for index in members if index != smallest]
        return None

    def _groupings(self, members: list[int], num_stages: int) -> list[list[Group]]:
        if len(members) == num_stages:
            groupings = [[[index] for index in members]]
        elif not self.replicate:
            groupings = [[[index] for index in chosen] for chosen in self._subsets(members, num_stages)]
        elif len(members) <= _MAX_EXHAUSTIVE:
            groupings = list(_partitions(members, num_stages))
        else:
            # A stage is no larger than its smallest holder, so the largest machines hold most when alone.
            groupings = [self._balanced_by_speed(members, num_stages)]
            for num_alone in sorted({0, num_stages // 4, num_stages // 2, 3 * num_stages // 4, num_stages - 1}):
                alone = [[index] for index in members[:num_alone]]
                groupings.append(alone + _chunks(members[num_alone:], num_stages - num_alone))
        return [sorted(tuple(sorted(group)) for group in groups) for groups in groupings]

    def _subsets(self, members: list[int], size: int) -> list[Sequence[int]]:
        if len(members) <= _MAX_EXHAUSTIVE:
            return list(combinations(sorted(members), size))
        by_speed = sorted(members, key=lambda index: -self.cutter.machines[index].speed)
        return [sorted(ranked, key=lambda index: index != self.first)[:size] for ranked in (members, by_speed)]

    def _balanced_by_speed(self, members: list[int], num_stages: int) -> list[list[int]]:
        groups: list[list[int]] = [[] for _ in range(num_stages)]
        for index in sorted(members, key=lambda index: -self.cutter.machines[index].speed):
            min(groups, key=lambda group: self.cutter.speed(tuple(group))).append(index)
        return groups

    def _arrange(self, groups: list[Group]) -> Order | None:
        """The order with the quickest links among those that fit, and then the quickest slowest stage."""
        if sum(self.cutter.capacity(group) for group in groups) < sum(self.cutter.model.block_bytes):
            return None
        if len(groups) <= _MAX_EXHAUSTIVE:
            orders = [order for order in permutations(groups) if self._starts_right(order[0])]
        else:
            by_memory = sorted(groups, key=self.cutter.capacity)
            orders = self._likely_rotations(_quick_ring(groups, self.links))
            if not any(math.isfinite(self.cutter.best_time(order)) for order in orders):
                orders = self._likely_rotations(by_memory) + self._likely_rotations(by_memory[::-1])
        fitting = [order for order in orders if math.isfinite(self.cutter.best_time(order))]
        return min(
            fitting, key=lambda order: (hop_times(order, self.links), self.cutter.best_time(order)), default=None
        )

    def _likely_rotations(self, ring: list[Group]) -> list[Order]:
        """The ring, starting at its first, largest, smallest, fastest and slowest group that can hold the ends."""
        orders = [
            order
            for order in _rotations(ring)
            if self._starts_right(order[0]) and self.cutter.bytes_left_over(order) == 0
        ]
        if not orders:
            return []
        by_memory = sorted(orders, key=lambda order: self.cutter.capacity(order[0]))
        by_speed = sorted(orders, key=lambda order: self.cutter.speed(order[0]))
        return [orders[0], by_memory[-1], by_speed[-1], by_memory[0], by_speed[0]]

    def _starts_right(self, group: Group) -> bool:
        return self.first is None or self.first in group


def _hop_time(one: Group, other: Group, links: Links | None) -> float:
    """Activations cross a hop one way and their gradients the other, so the slower direction counts."""
    if links is None or one == other:
        return 0.0
    return max(max(links[sender][receiver], links[receiver][sender]) for sender in one for receiver in other)


def _quick_ring(groups: list[Group], links: Links | None) -> list[Group]:
    """Nearest neighbors first, and then 2-opt: a stretch is reversed if that removes a slower hop than it adds."""
    if links is None:
        return groups
    hops = [[_hop_time(one, other, links) for other in groups] for one in groups]
    ring = [0]
    waiting = list(range(1, len(groups)))
    while waiting:
        ring.append(min(waiting, key=hops[ring[-1]].__getitem__))
        waiting.remove(ring[-1])
    improved = True
    while improved:
        improved = False
        for start, last in combinations(range(1, len(ring)), 2):
            before = ring[start - 1]
            after = ring[(last + 1) % len(ring)]
            removed = sorted((hops[before][ring[start]], hops[ring[last]][after]), reverse=True)
            added = sorted((hops[before][ring[last]], hops[ring[start]][after]), reverse=True)
            if added < removed:
                ring[start : last + 1] = ring[start : last + 1][::-1]
                improved = True
    return [groups[position] for position in ring]


def _rotations(ring: list[Group]) -> list[Order]:
    return [(*ring[start:], *ring[:start]) for start in range(len(ring))]


def _chunks(members: list[int], count: int) -> list[list[int]]:
    return [members[len(members) * chunk // count : len(members) * (chunk + 1) // count] for chunk in range(count)]


def _partitions(members: list[int], count: int) -> Iterator[list[list[int]]]:
    """Every way to divide the members into `count` groups."""
    if count == 0 or len(members) < count:
        if not members and count == 0:
            yield []
        return
    member, *others = members
    for groups in _partitions(others, count - 1):
        yield [[member], *groups]
    for groups in _partitions(others, count):
        for position, group in enumerate(groups):
            yield [*groups[:position], [member, *group], *groups[position + 1 :]]
