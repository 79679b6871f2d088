"""C4P: an order for the ring that avoids slow links, and detours round the rest. No I/O and no clock."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from atoll.net.messages import Member, Proposal

Pair = tuple[str, str]
"""A sender and a receiver."""
_MAX_TRIES = 20_000


class RingRoute(NamedTuple):
    order: list[str]
    detours: list[tuple[str, str, str]]


def plan_route(names: Sequence[str], slow: Collection[Pair], is_ring: bool) -> RingRoute:
    """The first stays first. Unless the exchange `is_ring`, every pair carries it, and the order is kept."""
    order = (is_ring and _ring_without(names, slow)) or list(names)
    detours = []
    load = Counter[str]()
    for one, other in sorted({(min(pair), max(pair)) for pair in _used(order, is_ring) if pair in slow}):
        legs = ((via, [(one, via), (via, one), (other, via), (via, other)]) for via in order if via not in (one, other))
        if able := [via for via, pairs in legs if not any(pair in slow for pair in pairs)]:
            via = min(able, key=load.__getitem__)
            load[via] += 1
            detours.append((one, other, via))
    return RingRoute(order, detours)


def num_slow_used(route: RingRoute, slow: Collection[Pair], is_ring: bool) -> int:
    vias = {frozenset(ends): via for *ends, via in route.detours}
    count = 0
    for sender, receiver in _used(route.order, is_ring):
        via = vias.get(frozenset((sender, receiver)))
        count += any(leg in slow for leg in ([(sender, via), (via, receiver)] if via else [(sender, receiver)]))
    return count


def detours_of(plan: Proposal, own: Member) -> dict[int, str]:
    """By rank, a label for each member whose tensors reach this one through a third."""
    ranks = {member.id: rank for rank, member in enumerate(plan.members)}
    return {
        ranks[ends[ends[0] == own.id]]: f"through {plan.members[ranks[via]].name}"
        for *ends, via in plan.detours
        if own.id in ends
    }


def _used(order: Sequence[str], is_ring: bool) -> list[Pair]:
    if is_ring:
        return [(name, order[rank - 1]) for rank, name in enumerate(order)]
    return [(sender, receiver) for sender in order for receiver in order if sender != receiver]


def _ring_without(names: Sequence[str], slow: Collection[Pair]) -> list[str] | None:
    """The nearest to the given order. The search is cut short, since it is hard in general."""
    stack = [[names[0]]]
    for _ in range(_MAX_TRIES):
        if not stack:
            break
        if len(order := stack.pop()) == len(names) and (order[0], order[-1]) not in slow:
            return order
        stack += [[*order, name] for name in reversed(names) if name not in order and (name, order[-1]) not in slow]
    return None
