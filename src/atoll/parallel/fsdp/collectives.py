"""All-gather and reduce-scatter of a flat tensor that is sharded level by level, over the fastest links first.

A rank's shard at each depth lies within its shard at the depth before, and depth 0 is the whole tensor. So a
reduce-scatter crosses machines only after it has shrunk within them, and an all-gather before it has grown.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from atoll.codecs.dense import Dense
from atoll.parallel.group import AsyncWork, RankGroup

T = TypeVar("T")
Transfers = Generator[AsyncWork, None, T]
"""A coroutine that yields each transfer that it starts, and is resumed once that has finished."""


class AsyncCollective:
    """Drives `Transfers`. Only the caller advances it, so every rank issues its transfers in the same order."""

    def __init__(self, transfers: Iterator[AsyncWork]) -> None:
        self._transfers = transfers
        self._work = next(transfers, None)

    def advance(self) -> bool:
        """Wait for one transfer and start the next. Returns whether there was a next."""
        if self._work:
            self._work.wait()
            self._work = next(self._transfers, None)
        return self._work is not None

    def finish(self) -> None:
        while self.advance():
            pass


class HierarchicalCollectives:
    """A codec compresses the levels that cross machines, or all levels if none does (ZeRO++)."""

    def __init__(
        self, gather_groups: Sequence[RankGroup], reduce_groups: Sequence[RankGroup], num_local_levels: int
    ) -> None:
        """Each level has two groups of the same ranks, so reduce-scatters need keep no order with all-gathers."""
        self._gather_groups = gather_groups
        self._reduce_groups = reduce_groups
        self.num_levels = len(gather_groups)
        self.num_local_levels = num_local_levels
        self.num_ranks = math.prod(group.size for group in gather_groups)
        self._first_compressed_level = num_local_levels if num_local_levels < self.num_levels else 0

    def beyond(self, depth: int) -> "HierarchicalCollectives":
        """For a tensor that the first `depth` levels have already divided in another way."""
        num_local_levels = max(self.num_local_levels - depth, 0)
        return HierarchicalCollectives(self._gather_groups[depth:], self._reduce_groups[depth:], num_local_levels)

    def span(self, size: int, depth: int, outer_depth: int = 0) -> slice:
        """Where this rank's shard at `depth` lies in its shard at `outer_depth`, which has `size` values."""
        start = 0
        for group in self._gather_groups[outer_depth:depth]:
            size //= group.size
            start += group.rank * size
        return slice(start, start + size)

    def all_gather(
        self, out: Tensor, out_depth: int, shard: Tensor, depth: int, codec_type: type[Dense] | None
    ) -> Transfers[None]:
        """Fill `out`, this rank's shard at `out_depth`, from each rank's `shard` at `depth`."""
        out[self.span(len(out), depth, out_depth)] = shard
        for level in reversed(range(out_depth, depth)):
            group = self._gather_groups[level]
            chunks = out[self.span(len(out), level, out_depth)].chunk(group.size)
            if not codec_type or level < self._first_compressed_level:
                yield group.all_gather(chunks)
                continue
            codec = codec_type(len(chunks[0]))
            sent = codec.encode(chunks[group.rank])
            payloads = [sent if rank == group.rank else torch.empty_like(sent) for rank in range(group.size)]
            yield group.all_gather(payloads)
            # A rank decodes its own chunk too, so that all compute with the same weights.
            for chunk, payload in zip(chunks, payloads, strict=True):
                codec.decode([payload]).add_to(chunk.zero_(), [1.0])

    def reduce_scatter(
        self, values: Tensor, depth: int, out_depth: int, codec_type: type[Dense] | None
    ) -> Transfers[Tensor]:
        """Sum the ranks' `values` at `depth` in place. Returns the shard at `out_depth`, which is a view of them."""
        for level in range(depth, out_depth):
            group = self._reduce_groups[level]
            chunks = values.chunk(group.size)
            codec = codec_type(len(chunks[0])) if codec_type and level >= self._first_compressed_level else None
            sends = {peer: codec.encode(chunks[peer]) if codec else chunks[peer] for peer in group.peers}
            receives = {peer: torch.empty_like(sent) for peer, sent in sends.items()}
            yield group.send_and_receive(sends, receives)
            values = chunks[group.rank]
            if codec:
                codec.decode(list(receives.values())).add_to(values, [1.0] * len(receives))
            else:
                for received in receives.values():
                    values.add_(received)
        return values
