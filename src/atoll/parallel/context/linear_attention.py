"""Context-parallel linear attention. Only recurrent states are sent, whose size does not depend on a sample's length.

A sample's early chunks lie on the ranks in ascending order, and its late chunks in descending order. Each chunk is run
from a zero state, and then corrected by the state that precedes it.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from atoll.models.linear_attention import decay, linear_attention_from_zero
from atoll.parallel.context.group import chunk_lengths
from atoll.parallel.context.ring import Ring

StatePassing = Literal["scan", "gather"]
_SCAN_BLOCKS = 4
_EARLY = 0
_LATE = 1


def linear_attention(ring: Ring, passing: StatePassing, rates: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    lengths = chunk_lengths(ring.chunks)
    outputs, states = zip(*linear_attention_from_zero([q, k, v], rates, lengths), strict=True)
    # Through `q`, a rank whose chunks are all empty takes part in backward too.
    increments = torch.stack(states).unflatten(0, (-1, 2)).transpose(0, 1) + q[:0].sum()
    preceding = _PrecedingStates.apply(ring, passing, rates, increments).transpose(0, 1).flatten(0, 1)
    corrections = []
    for queries, state in zip(q.split(lengths), preceding, strict=True):
        steps = torch.arange(1, len(queries) + 1, device=q.device)[:, None]
        corrections.append(((queries.transpose(0, 1) * decay(rates, steps)) @ state).transpose(0, 1))
    return (torch.cat(outputs) + torch.cat(corrections)).flatten(1)


class _PrecedingStates(torch.autograd.Function):
    """From what the early and the late chunk each add to the state, to the state before each.

    Both are (2, samples, heads, size, size). Backward is the same computation with the chunks in reverse order, which
    swaps each rank's two.
    """

    @staticmethod
    def forward(ctx: Any, ring: Ring, passing: StatePassing, rates: Tensor, increments: Tensor) -> Tensor:
        lengths = [chunk_lengths(ring.layout.chunks_of(position)) for position in range(ring.size)]
        steps = torch.tensor(lengths, device=rates.device).unflatten(1, (-1, 2)).mT
        ctx.prefix_states = _by_scan if passing == "scan" else _by_all_gather
        ctx.ring = ring
        ctx.decays = decay(rates, steps[..., None, None, None])
        return ctx.prefix_states(ring, ctx.decays, increments.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        reversed_result = ctx.prefix_states(ctx.ring, ctx.decays.flip(1), gradient.flip(0).contiguous())
        return None, None, None, reversed_result.flip(0)


def _by_all_gather(ring: Ring, decays: Tensor, increments: Tensor) -> Tensor:
    """Every rank gets all increments in one all-gather (LASP-2)."""
    received = {rank: torch.empty_like(increments) for rank in ring.ranks if rank != ring.group.rank}
    ring.group.send_and_receive(dict.fromkeys(received, increments), received).wait()
    preceding = torch.empty_like(increments)
    state = torch.zeros_like(increments[0])
    ascending = range(ring.size)
    for chunk, positions in ((_EARLY, ascending), (_LATE, ascending[::-1])):
        for position in positions:
            if position == ring.position:
                preceding[chunk] = state
            state = state * decays[position, chunk] + received.get(ring.ranks[position], increments)[chunk]
    return preceding


def _by_scan(ring: Ring, decays: Tensor, increments: Tensor) -> Tensor:
    """One state goes from rank to rank in blocks, each of which is passed on as it arrives (ZeCO's All-Scan)."""
    preceding = torch.zeros_like(increments)
    sends = []
    last = ring.size - 1
    for chunk, direction in ((_EARLY, 1), (_LATE, -1)):
        if chunk == _LATE and ring.position == last:
            preceding[_LATE] = preceding[_EARLY] * decays[last, _EARLY] + increments[_EARLY]
        has_previous = 0 <= ring.position - direction <= last
        has_next = 0 <= ring.position + direction <= last
        blocks = preceding[chunk].chunk(_SCAN_BLOCKS, -2)
        for block, increment in zip(blocks, increments[chunk].chunk(_SCAN_BLOCKS, -2), strict=True):
            if has_previous:
                received = block.new_empty(block.shape)
                ring.group.send_and_receive({}, {ring.rank_at(-direction): received}).wait()
                block.copy_(received)
            if has_next:
                state = block * decays[ring.position, chunk] + increment
                sends.append(ring.group.send_and_receive({ring.rank_at(direction): state}, {}))
    for work in sends:
        work.wait()
    return preceding
