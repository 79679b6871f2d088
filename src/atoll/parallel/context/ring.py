"""Ring attention: keys and values go around the ring while queries stay, or the other way about (TokenRing).

A hop carries only what a later rank will attend to. So a causal ring sends less than everything, and a sliding window
sends only the edges of chunks.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.kernels.reference.tiled_attention import ScoreSettings, TiledAttention, empty_accumulator, merge_attention
from atoll.parallel.context.group import (
    Chunks,
    ContextGroup,
    TokenRoute,
    attention_blocks,
    chunk_lengths,
    locate,
    num_tokens,
    route,
)
from atoll.parallel.group import AsyncWork, RankGroup


@dataclass(frozen=True)
class Ring:
    """The ranks that share some samples, as one of them sees them."""

    group: RankGroup
    ranks: tuple[int, ...]
    """Their ranks in `group`, by position in the ring."""
    layout: ContextGroup

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def position(self) -> int:
        return self.ranks.index(self.group.rank)

    @property
    def chunks(self) -> Chunks:
        return self.layout.chunks_of(self.position)

    def rank_at(self, hops: int) -> int:
        return self.ranks[(self.position + hops) % self.size]

    def route_from(self, hops: int, window: int | None, moves_queries: bool = False) -> TokenRoute:
        """The route of the tokens that take so many hops to arrive here."""
        return route(self.layout, (self.position - hops) % self.size, window, moves_queries)

    def circulate(
        self, held: Tensor, window: int | None, moves_queries: bool = False
    ) -> Iterator[tuple[Chunks, Tensor]]:
        """Yield each rank's tokens, this one's first. The next are in flight while the caller works."""
        for hops in range(self.size - 1):
            carried = self.route_from(hops, window, moves_queries).carried
            incoming = self.route_from(hops + 1, window, moves_queries).carried[hops + 1]
            received = held.new_empty(num_tokens(incoming), *held.shape[1:])
            work = self.group.send_and_receive(
                {self.rank_at(1): _select(held, carried[hops], carried[hops + 1])}, {self.rank_at(-1): received}
            )
            yield carried[hops], held
            work.wait()
            held = received
        yield self.route_from(self.size - 1, window, moves_queries).carried[-1], held


def ring_attention(ring: Ring, scores: ScoreSettings, moves_queries: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return TiledAttention.apply(_RingAttention(ring, scores, moves_queries), q, k, v)


@dataclass(frozen=True)
class _RingAttention:
    """The two passes that `TiledAttention` needs. An output carries each head's log-sum-exp as its last feature."""

    ring: Ring
    scores: ScoreSettings
    moves_queries: bool

    def attend(self, q: Tensor, k: Tensor, v: Tensor, output: Tensor) -> None:
        if self.moves_queries:
            self._circulate_queries(q, k, v, output)
        else:
            self._circulate_keys(q, k, v, output)

    def _circulate_keys(self, q: Tensor, k: Tensor, v: Tensor, output: Tensor) -> None:
        ring = self.ring
        window = self.scores.window
        for chunks, kv in ring.circulate(torch.cat([k, v], -1), window):
            keys, values = kv.split([k.shape[-1], v.shape[-1]], -1)
            self.scores.attend(q, keys, values, attention_blocks(ring.chunks, chunks, window), output)

    def _circulate_queries(self, q: Tensor, k: Tensor, v: Tensor, output: Tensor) -> None:
        """Each partial output goes straight back to the owner of its queries, while the next is computed."""
        ring = self.ring
        window = self.scores.window
        own_route = ring.route_from(0, window, moves_queries=True)
        in_flight: list[tuple[AsyncWork, Chunks, Tensor]] = []

        def merge_returned() -> None:
            while in_flight:
                work, chunks, returned = in_flight.pop()
                work.wait()
                for rows, part in zip(locate(ring.chunks, chunks), returned.split(chunk_lengths(chunks)), strict=True):
                    merge_attention(output[rows], part[..., :-1], part[..., -1:])

        for hops, (chunks, held) in enumerate(ring.circulate(q, window, moves_queries=True)):
            used = ring.route_from(hops, window, moves_queries=True).used[hops]
            queries = _select(held, chunks, used)
            partial_output = empty_accumulator(queries, v.shape[-1]) if hops else output
            self.scores.attend(queries, k, v, attention_blocks(used, ring.chunks, window), partial_output)
            merge_returned()
            if hops:
                received = output.new_empty(num_tokens(own_route.used[hops]), *output.shape[1:])
                work = ring.group.send_and_receive(
                    {ring.rank_at(-hops): partial_output}, {ring.rank_at(hops): received}
                )
                in_flight.append((work, own_route.used[hops], received))
        merge_returned()

    def gradients(self, *saved: Tensor) -> tuple[Tensor, ...]:
        """Keys and values go around the ring again, and their gradients follow one hop behind."""
        ring = self.ring
        window = self.scores.window
        q, k, v, *rest = saved
        widths = [k.shape[-1], v.shape[-1]]
        dq = torch.zeros_like(q, dtype=torch.float32)

        def kv_zeros(chunks: Chunks) -> Tensor:
            return dq.new_zeros(num_tokens(chunks), k.shape[1], sum(widths))

        # A third of the local blocks overlaps the first hop, and the rest overlaps the last.
        local_blocks = list(attention_blocks(ring.chunks, ring.chunks, window))
        first_blocks = local_blocks[1::3]
        last_blocks = local_blocks[::3] + local_blocks[2::3]

        local_d_kv = kv_zeros(ring.chunks)
        received = dq[:0]
        work = None
        for hops, (chunks, kv) in enumerate(ring.circulate(torch.cat([k, v], -1), window)):
            d_kv = kv_zeros(chunks) if hops else local_d_kv
            blocks = attention_blocks(ring.chunks, chunks, window) if hops else first_blocks
            dk, dv = d_kv.split(widths, -1)
            self.scores.backward([q, *kv.split(widths, -1), *rest], blocks, dq, dk, dv)
            if not hops:
                continue
            kv_route = ring.route_from(hops, window)
            touched = kv_route.touched[hops]
            used = kv_route.used[hops]
            sent = kv_zeros(touched)
            _add(sent, touched, _select(d_kv, chunks, used), used)
            if work:
                work.wait()
                _add(sent, touched, received, kv_route.touched[hops - 1])
            received = kv_zeros(ring.route_from(hops + 1, window).touched[hops])
            work = ring.group.send_and_receive({ring.rank_at(1): sent}, {ring.rank_at(-1): received})

        dk, dv = local_d_kv.split(widths, -1)
        self.scores.backward(saved, last_blocks, dq, dk, dv)
        if work:
            work.wait()
            _add(local_d_kv, ring.chunks, received, ring.route_from(0, window).touched[-1])
        return dq, dk, dv


def _select(tensor: Tensor, held: Chunks, wanted: Chunks) -> Tensor:
    """The `wanted` tokens of a tensor of `held`, contiguous."""
    return tensor.contiguous() if held == wanted else torch.cat([tensor[rows] for rows in locate(held, wanted)])


def _add(total: Tensor, total_chunks: Chunks, term: Tensor, term_chunks: Chunks) -> None:
    for rows, part in zip(locate(total_chunks, term_chunks), term.split(chunk_lengths(term_chunks)), strict=True):
        total[rows] += part
