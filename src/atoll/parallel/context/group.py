"""Which tokens of the split samples each rank holds, and which of them must be sent around the ring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from atoll.kernels.reference.tiled_attention import AttentionBlock

Chunks = tuple[range, ...]
"""Token positions: an early and a late chunk of each sample in turn. A tensor holds their tokens end to end."""


@dataclass(frozen=True)
class ContextGroup:
    """Samples that `size` ranks share. Each rank has an early and a late chunk, which balances causal attention.

    Any `u` adjacent ranks, from a multiple of `u` on, together hold what one would in a group of `size / u`.
    """

    lengths: tuple[int, ...]
    size: int

    def chunks_of(self, position: int) -> Chunks:
        """The chunks of the rank at this position in the group."""
        num_chunks = 2 * self.size
        return tuple(
            range(length * chunk // num_chunks, length * (chunk + 1) // num_chunks)
            for length in self.lengths
            for chunk in (position, num_chunks - 1 - position)
        )


def num_tokens(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def chunk_lengths(chunks: Chunks) -> list[int]:
    return [len(chunk) for chunk in chunks]


def locate(held: Chunks, wanted: Chunks) -> list[slice]:
    """Where each of `wanted` lies in a tensor of `held`, which covers it."""
    return [
        _locate(offset, chunk, part) if part else slice(0, 0)
        for offset, chunk, part in zip(_offsets(held), held, wanted, strict=False)
    ]


def attention_blocks(queries: Chunks, keys: Chunks, window: int | None) -> Iterator[AttentionBlock]:
    """The blocks of the attention matrix in which any of these queries sees any of these keys."""
    query_offsets = _offsets(queries)
    key_offsets = _offsets(keys)
    for i, j, query_range, key_range in _visible_pairs(queries, keys, window):
        query_rows = _locate(query_offsets[i], queries[i], query_range)
        key_rows = _locate(key_offsets[j], keys[j], key_range)
        yield AttentionBlock(query_range, key_range, query_rows, key_rows)


@dataclass(frozen=True)
class TokenRoute:
    """Which of one rank's tokens are needed around the ring. Each list is indexed by the number of hops."""

    used: list[Chunks]
    """What the rank at that hop attends with."""
    carried: list[Chunks]
    """What is used at that hop or a later one."""
    touched: list[Chunks]
    """What has been used from the first hop up to that one."""


@lru_cache(maxsize=1024)
def route(group: ContextGroup, owner: int, window: int | None, moves_queries: bool = False) -> TokenRoute:
    own = group.chunks_of(owner)
    empty = (range(0),) * len(own)
    used = [own]
    for hops in range(1, group.size):
        other = group.chunks_of((owner + hops) % group.size)
        needed = list(empty)
        if moves_queries:
            for i, _, query_range, _ in _visible_pairs(own, other, window):
                needed[i] = _cover(needed[i], query_range)
        else:
            for _, j, _, key_range in _visible_pairs(other, own, window):
                needed[j] = _cover(needed[j], key_range)
        used.append(tuple(needed))
    carried = list(accumulate(used[::-1], _cover_each))[::-1]
    touched = list(accumulate([empty, *used[1:]], _cover_each))
    return TokenRoute(used, carried, touched)


def _visible_pairs(queries: Chunks, keys: Chunks, window: int | None) -> Iterator[tuple[int, int, range, range]]:
    """Query chunk i and key chunk j of one sample, each cut to the positions that the causal mask lets meet."""
    for i, query_chunk in enumerate(queries):
        reach = window or query_chunk.stop
        first_of_sample = i - i % 2
        for j in (first_of_sample, first_of_sample + 1):
            key_chunk = keys[j]
            seeing = range(max(query_chunk.start, key_chunk.start), min(query_chunk.stop, key_chunk.stop - 1 + reach))
            if seeing and key_chunk:
                seen = range(max(key_chunk.start, seeing.start + 1 - reach), min(key_chunk.stop, seeing.stop))
                yield i, j, seeing, seen


def _offsets(chunks: Sequence[range]) -> list[int]:
    return [0, *accumulate(map(len, chunks))]


def _locate(offset: int, chunk: range, part: range) -> slice:
    """The rows of a `part` of a `chunk` that starts at row `offset`."""
    start = offset + part.start - chunk.start
    return slice(start, start + len(part))


def _cover(first: range, second: range) -> range:
    """The smallest range that contains both."""
    if not (first and second):
        return first or second
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _cover_each(first: Chunks, second: Chunks) -> Chunks:
    return tuple(map(_cover, first, second))
