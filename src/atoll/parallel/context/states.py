"""Linear attention within a circle. Only states travel, whose size does not depend on the rows' lengths.

A row's chunks lie up the circle and then down it again. Each is run from a zero state, and then told what came before.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from atoll.models.linear_attention import decay, from_zero
from atoll.parallel.context.ring import Ring

Passing = Literal["scan", "gather"]
_BLOCKS = 4


def linear_attention(ring: Ring, passing: Passing, rates: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    lengths = [*map(len, ring.runs)]
    outputs, states = zip(*from_zero([q, k, v], rates, lengths), strict=True)
    # Through `q`, a process whose chunks are all empty takes part in backward too.
    added = torch.stack(states).unflatten(0, (-1, 2)).transpose(0, 1) + q[:0].sum()
    before = _Earlier.apply(ring, passing, rates, added).transpose(0, 1).flatten(0, 1)
    terms = []
    for queries, state in zip(q.split(lengths), before, strict=True):
        steps = torch.arange(1, len(queries) + 1, device=q.device)[:, None]
        terms.append(((queries.transpose(0, 1) * decay(rates, steps)) @ state).transpose(0, 1))
    return (torch.cat(outputs) + torch.cat(terms)).flatten(1)


class _Earlier(torch.autograd.Function):
    """From what each of two chunks adds to the state, to the state before each. Both are (2, rows, heads, size, size).

    Backward is the same with the chunks in reverse order, which swaps each process's two.
    """

    @staticmethod
    def forward(ctx: Any, ring: Ring, passing: Passing, rates: Tensor, added: Tensor) -> Tensor:
        lengths = [[*map(len, ring.circle.runs(place))] for place in range(ring.circle.size)]
        steps = torch.tensor(lengths, device=rates.device).unflatten(1, (-1, 2)).mT
        ctx.way = _scan if passing == "scan" else _gather
        ctx.ring = ring
        ctx.decays = decay(rates, steps[..., None, None, None])
        return ctx.way(ring, ctx.decays, added.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, ctx.way(ctx.ring, ctx.decays.flip(1), gradient.flip(0).contiguous()).flip(0)


def _gather(ring: Ring, decays: Tensor, added: Tensor) -> Tensor:
    """LASP-2: all get all states in one trip."""
    others = {rank: torch.empty_like(added) for rank in ring.members if rank != ring.team.rank}
    ring.team.swap(dict.fromkeys(others, added), others).wait()
    before = torch.empty_like(added)
    state = torch.zeros_like(added[0])
    up = range(ring.circle.size)
    for half, places in enumerate((up, up[::-1])):
        for place in places:
            if place == ring.place:
                before[half] = state
            state = state * decays[place, half] + others.get(ring.members[place], added)[half]
    return before


def _scan(ring: Ring, decays: Tensor, added: Tensor) -> Tensor:
    """ZeCO's All-Scan: one state goes along the chunks in blocks, each of which is passed on as it arrives."""
    team = ring.team
    before = torch.zeros_like(added)
    flights = []
    last = ring.circle.size - 1
    for half, direction in enumerate((1, -1)):
        if half and ring.place == last:
            before[1] = before[0] * decays[last, 0] + added[0]
        receives, sends = (0 <= ring.place + step <= last for step in (-direction, direction))
        for block, term in zip(before[half].chunk(_BLOCKS, -2), added[half].chunk(_BLOCKS, -2), strict=True):
            if receives:
                team.swap({}, {ring.at(-direction): (arrival := block.new_empty(block.shape))}).wait()
                block.copy_(arrival)
            if sends:
                flights.append(team.swap({ring.at(direction): block * decays[ring.place, half] + term}, {}))
    for flight in flights:
        flight.wait()
    return before
