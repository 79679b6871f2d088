"""Where the tokens of one forward pass lie, in their sequences and in the paged KV cache. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct


class PagedSpan(Struct, frozen=True, array_like=True):
    """`count` consecutive tokens of one sequence, from position `start`."""

    start: int
    count: int
    pages: list[int]
    """The sequence's page table."""
    is_decode: bool = False
    """Whether it is a completion's newest token, the only kind that attends sparsely."""


class SharedPrefix(NamedTuple):
    """Spans of one token whose page tables begin alike. Attention may read those pages once for all of them."""

    span_indices: list[int]
    num_pages: int


@dataclass
class PagedBatch:
    spans: Sequence[PagedSpan]
    page_size: int
    shared_prefixes: Sequence[SharedPrefix]
    top_pages: int
    """Sparse attention reads the first page, this many with the best scores, and the recent ones. 0 means dense."""
    recent_pages: int

    @cached_property
    def offsets(self) -> list[int]:
        """The index in the batch of each span's first token, and then the number of tokens."""
        return [0, *accumulate(span.count for span in self.spans)]

    @property
    def num_tokens(self) -> int:
        return self.offsets[-1]

    @cached_property
    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.start + span.count)]

    @cached_property
    def slots(self) -> list[int]:
        """Each token's place in the KV cache: its page times the page size, plus its offset in the page."""
        size = self.page_size
        return [
            span.pages[position // size] * size + position % size
            for span in self.spans
            for position in range(span.start, span.start + span.count)
        ]

    @cached_property
    def shared_tokens(self) -> dict[int, int]:
        """The length of a span's shared prefix, by the span's index."""
        return {
            index: prefix.num_pages * self.page_size for prefix in self.shared_prefixes for index in prefix.span_indices
        }
