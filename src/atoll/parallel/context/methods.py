"""The ways to attend within a circle, the values that each moves, and the choice among them."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from atoll.parallel.context.group import ContextGroup, num_tokens, route
from atoll.parallel.tensor.sublayer import Heads

Asked = Literal["auto", "ring", "token-ring", "ulysses", "ulysses-ring"]
Traffic = Counter[tuple[int, int]]
"""Values, by the places of the sender and the receiver."""


@dataclass(frozen=True)
class AttentionMethod:
    group: int
    """So many neighbours trade heads (Ulysses), and a ring joins their groups."""
    moves_queries: bool = False
    """In that ring (TokenRing)."""


@lru_cache(maxsize=256)
def choose(
    asked: Asked, circle: ContextGroup, heads: Heads, window: int | None, machines: tuple[int, ...]
) -> AttentionMethod:
    """The one that moves least between machines, and then least over its busiest way. `machines` are by place."""
    groups = [size for size in range(1, min(circle.size, heads.num_queries) + 1) if circle.size % size == 0]
    match asked:
        case "ring" | "token-ring":
            return AttentionMethod(1, asked == "token-ring")
        case "ulysses":
            return AttentionMethod(groups[-1])
        case "ulysses-ring":
            methods = [AttentionMethod(size) for size in groups if 1 < size < circle.size] or [AttentionMethod(1)]
        case _:
            # Heads that do not share out evenly would make some wait for others.
            even = [size for size in groups if heads.num_keys % size == 0]
            methods = [AttentionMethod(size, moves) for size in even for moves in (False, True)]

    def cost(method: AttentionMethod) -> tuple[int, int]:
        phases = traffic(method, circle, heads, window)
        crossing = sum(n for phase in phases for (a, b), n in phase.items() if machines[a] != machines[b])
        # TokenRing's terms go back while its queries go on, in the other direction. A pair has only the one.
        apart = method.moves_queries and circle.size > 2 * method.group
        queries, terms, *rest = (_busiest(phase) for phase in phases)
        return crossing, (max(queries, terms) if apart else queries + terms) + sum(rest)

    return min(methods, key=cost)


def traffic(method: AttentionMethod, circle: ContextGroup, heads: Heads, window: int | None) -> list[Traffic]:
    """Of one layer: what goes round in forward, what comes back, the ring's backward, and Ulysses' four trades."""
    phases: list[Traffic] = [Counter() for _ in range(4)]
    (onward, back, backward, trades), group = phases, method.group
    outer = ContextGroup(circle.lengths, circle.size // group)
    shares = [heads.share(own, group) for own in range(group)]
    sizes = [[(part.stop - part.start) * heads.width for part in (share.queries, share.keys)] for share in shares]
    for place in range(circle.size):
        (owner, own), count = divmod(place, group), num_tokens(circle.runs(place))
        for peer in set(range(group)) - {own}:
            moved = 2 * count * sum(sizes[peer])
            trades.update({(place, place - own + peer): moved, (place - own + peer, place): moved})
        (queries, keys), keys_way = sizes[own], route(outer, owner, window)
        way = route(outer, owner, window, method.moves_queries)
        for hops in range(1, outer.size):
            before, here, after = ((place + (hops + step) * group) % circle.size for step in (-1, 0, 1))
            onward[before, here] += num_tokens(way.carried[hops]) * (queries if method.moves_queries else 2 * keys)
            back[here, place] += num_tokens(way.used[hops]) * (queries + queries // heads.width) * method.moves_queries
            backward[before, here] += num_tokens(keys_way.carried[hops]) * 2 * keys
            backward[here, after] += num_tokens(keys_way.touched[hops]) * 2 * keys
    return phases


def _busiest(phase: Traffic) -> int:
    sent = Counter[int]()
    for (sender, _), count in phase.items():
        sent[sender] += count
    return max(sent.values(), default=0)
