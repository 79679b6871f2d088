"""Where the tokens of one pass lie, in their requests and in the cache. It holds no token ids."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from atoll.serving.kv_cache.block_pool import PAGE
from atoll.serving.scheduler.prefixes import PrefixGroup, prefix_groups

RECENT_PAGES = 4
"""Sparse attention always reads so many of the last pages."""
_MIN_SHARED_PAGES = 2


class SequenceSpan(Struct, frozen=True, array_like=True):
    start: int
    count: int
    pages: list[int]
    adapter: int = 0
    decodes: bool = False
    """Whether it is an answer's newest token, the only kind that attends sparsely."""


@dataclass(frozen=True)
class ForwardBatch:
    spans: list[SequenceSpan]
    shares: bool = False
    top_pages: int = 0

    @cached_property
    def firsts(self) -> list[int]:
        """Each span's first row, and then the number of rows."""
        return [0, *accumulate(span.count for span in self.spans)]

    @cached_property
    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.start + span.count)]

    @cached_property
    def slots(self) -> list[int]:
        return [s.pages[p // PAGE] * PAGE + p % PAGE for s in self.spans for p in range(s.start, s.start + s.count)]

    @cached_property
    def groups(self) -> list[PrefixGroup]:
        """The spans of one token that open with the same pages (RelayAttention). Longer spans fill a tile alone."""
        single = [index for index, span in enumerate(self.spans) if span.count == 1]
        if not self.shares or self.top_pages or len(single) < 2:
            return []
        groups = prefix_groups([self.spans[index].pages[: self.spans[index].start // PAGE] for index in single])
        return [PrefixGroup([single[m] for m in g.members], g.shared) for g in groups if g.shared >= _MIN_SHARED_PAGES]

    @cached_property
    def shared_pages(self) -> dict[int, int]:
        """By the index of a span."""
        return {member: group.shared for group in self.groups for member in group.members}

    def halves(self) -> list["ForwardBatch"]:
        """A prompt may be cut in two, if the first half passes each layer before the second."""
        middle = self.firsts[-1] // 2
        end = self.firsts[-1]
        return [ForwardBatch(self.between(*rows), self.shares, self.top_pages) for rows in ((0, middle), (middle, end))]

    def between(self, start: int, stop: int) -> list[SequenceSpan]:
        """Of these rows alone."""
        spans = []
        for span, first in zip(self.spans, self.firsts, strict=False):
            if own := range(max(start - first, 0), min(stop - first, span.count)):
                spans.append(replace(span, start=span.start + own.start, count=len(own)))
        return spans
