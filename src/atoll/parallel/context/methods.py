"""The methods of context-parallel attention, how many values each one sends, and the choice among them."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from atoll.parallel.context.group import ContextGroup, num_tokens, route
from atoll.parallel.tensor.sublayer import Heads

MethodName = Literal["auto", "ring", "token-ring", "ulysses", "ulysses-ring"]
Traffic = Counter[tuple[int, int]]
"""Numbers of values, by the positions of the sender and the receiver."""


@dataclass(frozen=True)
class AttentionMethod:
    ulysses_size: int
    """So many adjacent ranks exchange heads by all-to-all (Ulysses), and a ring joins their groups."""
    moves_queries: bool = False
    """Whether that ring sends queries (TokenRing) in place of keys and values."""


class LayerTraffic(NamedTuple):
    ring_forward: Traffic
    returned_outputs: Traffic
    """TokenRing's partial outputs, on their way back to the owner of the queries."""
    ring_backward: Traffic
    all_to_all: Traffic
    """All four of Ulysses: two in forward and two in backward."""


@lru_cache(maxsize=256)
def choose_method(
    name: MethodName, group: ContextGroup, heads: Heads, window: int | None, machines: tuple[int, ...]
) -> AttentionMethod:
    """The one that sends least between machines, and then least from its busiest rank. `machines` has each rank's."""
    sizes = [size for size in range(1, min(group.size, heads.num_queries) + 1) if group.size % size == 0]
    match name:
        case "ring" | "token-ring":
            return AttentionMethod(1, moves_queries=name == "token-ring")
        case "ulysses":
            return AttentionMethod(sizes[-1])
        case "ulysses-ring":
            methods = [AttentionMethod(size) for size in sizes if 1 < size < group.size] or [AttentionMethod(1)]
        case _:
            # Heads that do not divide evenly would make some ranks wait for others.
            even_sizes = [size for size in sizes if heads.num_keys % size == 0]
            methods = [AttentionMethod(size, moves_queries) for size in even_sizes for moves_queries in (False, True)]

    def cost(method: AttentionMethod) -> tuple[int, int]:
        phases = traffic(method, group, heads, window)
        between_machines = sum(
            count
            for phase in phases
            for (sender, receiver), count in phase.items()
            if machines[sender] != machines[receiver]
        )
        onward = _most_sent(phases.ring_forward)
        returned = _most_sent(phases.returned_outputs)
        # TokenRing's outputs go back while its queries go on, in the other direction. A ring of two has only one.
        is_duplex = method.moves_queries and group.size > 2 * method.ulysses_size
        forward = max(onward, returned) if is_duplex else onward + returned
        return between_machines, forward + _most_sent(phases.ring_backward) + _most_sent(phases.all_to_all)

    return min(methods, key=cost)


def traffic(method: AttentionMethod, group: ContextGroup, heads: Heads, window: int | None) -> LayerTraffic:
    """What one layer sends in forward and backward."""
    phases = LayerTraffic(Counter(), Counter(), Counter(), Counter())
    size = method.ulysses_size
    ring = ContextGroup(group.lengths, group.size // size)
    shares = [heads.share(ulysses_rank, size) for ulysses_rank in range(size)]
    query_widths = [(share.queries.stop - share.queries.start) * heads.width for share in shares]
    key_widths = [(share.keys.stop - share.keys.start) * heads.width for share in shares]
    for position in range(group.size):
        ring_rank, ulysses_rank = divmod(position, size)
        num_held = num_tokens(group.chunks_of(position))
        for peer in set(range(size)) - {ulysses_rank}:
            peer_position = position - ulysses_rank + peer
            count = 2 * num_held * (query_widths[peer] + key_widths[peer])
            phases.all_to_all[position, peer_position] += count
            phases.all_to_all[peer_position, position] += count

        query_width = query_widths[ulysses_rank]
        output_width = query_width + query_width // heads.width  # With a log-sum-exp for each head.
        kv_width = 2 * key_widths[ulysses_rank]
        kv_route = route(ring, ring_rank, window)
        for hops in range(1, ring.size):
            before, here, after = ((position + (hops + step) * size) % group.size for step in (-1, 0, 1))
            if method.moves_queries:
                query_route = route(ring, ring_rank, window, True)
                phases.ring_forward[before, here] += num_tokens(query_route.carried[hops]) * query_width
                phases.returned_outputs[here, position] += num_tokens(query_route.used[hops]) * output_width
            else:
                phases.ring_forward[before, here] += num_tokens(kv_route.carried[hops]) * kv_width
            phases.ring_backward[before, here] += num_tokens(kv_route.carried[hops]) * kv_width
            phases.ring_backward[here, after] += num_tokens(kv_route.touched[hops]) * kv_width
    return phases


def _most_sent(phase: Traffic) -> int:
    """By any one rank."""
    sent = Counter[int]()
    for (sender, _), count in phase.items():
        sent[sender] += count
    return max(sent.values(), default=0)
