"""Orders the all-reduce ring to avoid slow links, and detours around those that remain (C4P). It does no I/O."""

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
    order = (is_ring and _find_ring(names, slow)) or list(names)
    detours = []
    load = Counter[str]()
    for one, other in sorted({(min(pair), max(pair)) for pair in _pairs_in_use(order, is_ring) if pair in slow}):
        candidates = [via for via in order if via not in (one, other) and _is_fast_detour(one, other, via, slow)]
        if candidates:
            via = min(candidates, key=load.__getitem__)
            load[via] += 1
            detours.append((one, other, via))
    return RingRoute(order, detours)


def num_slow_used(route: RingRoute, slow: Collection[Pair], is_ring: bool) -> int:
    vias = {frozenset(ends): via for *ends, via in route.detours}
    count = 0
    for sender, receiver in _pairs_in_use(route.order, is_ring):
        via = vias.get(frozenset((sender, receiver)))
        legs = [(sender, via), (via, receiver)] if via else [(sender, receiver)]
        if any(leg in slow for leg in legs):
            count += 1
    return count


def detour_labels(proposal: Proposal, own: Member) -> dict[int, str]:
    """By rank, a label for each member whose tensors reach this one through a third."""
    ranks = {member.id: rank for rank, member in enumerate(proposal.members)}
    labels = {}
    for one, other, via in proposal.detours:
        if own.id in (one, other):
            peer = other if one == own.id else one
            labels[ranks[peer]] = f"through {proposal.members[ranks[via]].name}"
    return labels


def _is_fast_detour(one: str, other: str, via: str, slow: Collection[Pair]) -> bool:
    legs = [(one, via), (via, one), (other, via), (via, other)]
    return not any(leg in slow for leg in legs)


def _pairs_in_use(order: Sequence[str], is_ring: bool) -> list[Pair]:
    if is_ring:
        return [(name, order[rank - 1]) for rank, name in enumerate(order)]
    return [(sender, receiver) for sender in order for receiver in order if sender != receiver]


def _find_ring(names: Sequence[str], slow: Collection[Pair]) -> list[str] | None:
    """The ring without slow links that is nearest to the given order. The problem is hard, so the search is capped."""
    stack = [[names[0]]]
    for _ in range(_MAX_TRIES):
        if not stack:
            break
        order = stack.pop()
        if len(order) == len(names) and (order[0], order[-1]) not in slow:
            return order
        stack += [[*order, name] for name in reversed(names) if name not in order and (name, order[-1]) not in slow]
    return None
