"""Ulysses attention. An all-to-all turns some tokens with all heads into all tokens with some heads, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atoll.parallel.context.group import Chunks, ContextGroup, chunk_lengths, num_tokens
from atoll.parallel.context.ring import Ring
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor.sublayer import Heads

RingAttention = Callable[[Ring, Tensor, Tensor, Tensor], Tensor]


def ulysses_attention(ring: Ring, size: int, attend: RingAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Groups of `size` adjacent ranks do the all-to-all, and `attend` runs in the ring that joins those groups."""
    own = ring.position % size
    first = ring.position - own
    ranks = ring.ranks[first : first + size]
    chunks = [ring.layout.chunks_of(first + peer) for peer in range(size)]
    heads = Heads(q.shape[1], k.shape[1], q.shape[2])
    shares = [heads.share(peer, size) for peer in range(size)]

    # Scatter the heads and gather the tokens.
    qkv_by_peer = [[q[:, share.queries], k[:, share.keys], v[:, share.keys]] for share in shares]
    head_shapes = [x.shape[1:] for x in qkv_by_peer[own]]
    sent = [torch.cat([x.flatten(1) for x in qkv], 1) for qkv in qkv_by_peer]
    receive_shapes = [(num_tokens(each), sent[own].shape[1]) for each in chunks]
    received = _AllToAll.apply(ring.group, ranks, receive_shapes, *sent)

    order = _token_order(chunks)
    by_chunk = [tensor.split(chunk_lengths(each)) for tensor, each in zip(received, chunks, strict=True)]
    gathered = torch.cat([by_chunk[peer][index] for peer, index in order])
    flat_qkv = gathered.split([shape.numel() for shape in head_shapes], 1)
    query, key, value = (x.unflatten(1, shape) for x, shape in zip(flat_qkv, head_shapes, strict=True))
    outer_ring = Ring(ring.group, ring.ranks[own::size], ContextGroup(ring.layout.lengths, ring.size // size))
    output = attend(outer_ring, query, key, value)

    # Scatter the tokens and gather the heads.
    outputs = dict(zip(order, output.split([len(chunks[peer][index]) for peer, index in order]), strict=True))
    sent = [torch.cat([outputs[peer, index] for index in range(len(chunks[0]))]) for peer in range(size)]
    output_shapes = [(len(q), share.queries.stop - share.queries.start, v.shape[2]) for share in shares]
    return torch.cat(_AllToAll.apply(ring.group, ranks, output_shapes, *sent), 1)


def _token_order(chunks: Sequence[Chunks]) -> list[tuple[int, int]]:
    """Each chunk as (peer, index), in the order of its tokens: early chunks go up the group, and late ones down."""
    ascending = range(len(chunks))
    return [(peer, index) for index in range(len(chunks[0])) for peer in (ascending[::-1] if index % 2 else ascending)]


class _AllToAll(torch.autograd.Function):
    """Its backward is an all-to-all with the sent and the received shapes exchanged."""

    @staticmethod
    def forward(
        ctx: Any, group: RankGroup, ranks: Sequence[int], receive_shapes: Sequence[Any], *sent: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.ranks = ranks
        ctx.sent_shapes = [tensor.shape for tensor in sent]
        return _all_to_all(group, ranks, receive_shapes, sent)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_all_to_all(ctx.group, ctx.ranks, ctx.sent_shapes, gradients)


def _all_to_all(
    group: RankGroup, ranks: Sequence[int], receive_shapes: Sequence[Any], sent: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    sends = {rank: tensor.contiguous() for rank, tensor in zip(ranks, sent, strict=True)}
    own = sends.pop(group.rank)
    receives = {rank: own.new_empty(shape) for rank, shape in zip(ranks, receive_shapes, strict=True) if rank in sends}
    group.send_and_receive(sends, receives).wait()
    return tuple(receives.get(rank, own) for rank in ranks)
