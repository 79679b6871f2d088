"""The batch of one forward pass, as the ranks of a replica know it. It holds no token ids."""

from msgspec.structs import replace

from atoll.kernels.paged_batch import PagedBatch, PagedSpan, SharedPrefix
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE
from atoll.serving.scheduler.prefixes import prefix_groups

RECENT_PAGES = 4
"""Sparse attention always reads this many of a sequence's last pages."""
_MIN_SHARED_PAGES = 2


class SequenceSpan(PagedSpan, frozen=True):
    adapter: int = 0
    """The id of the request's LoRA adapter, or 0 for none."""


class ForwardBatch(PagedBatch):
    spans: list[SequenceSpan]

    def __init__(self, spans: list[SequenceSpan], share_prefixes: bool = False, top_pages: int = 0) -> None:
        shared_prefixes = _find_shared_prefixes(spans) if share_prefixes and not top_pages else []
        super().__init__(spans, BLOCK_SIZE, shared_prefixes, top_pages, RECENT_PAGES)
        self._share_prefixes = share_prefixes

    def halves(self) -> list["ForwardBatch"]:
        """A prompt may be cut in two, so the first half must go through each layer before the second."""
        middle = self.num_tokens // 2
        parts = self.between(0, middle), self.between(middle, self.num_tokens)
        return [ForwardBatch(spans, self._share_prefixes, self.top_pages) for spans in parts]

    def between(self, start: int, stop: int) -> list[SequenceSpan]:
        """The spans of the batch's tokens from `start` to `stop`."""
        spans = []
        for span, offset in zip(self.spans, self.offsets, strict=False):
            kept = range(max(start - offset, 0), min(stop - offset, span.count))
            if kept:
                spans.append(replace(span, start=span.start + kept.start, count=len(kept)))
        return spans


def _find_shared_prefixes(spans: list[SequenceSpan]) -> list[SharedPrefix]:
    """Among the spans of one token (RelayAttention). A longer span fills the kernel's tiles by itself."""
    singles = [index for index, span in enumerate(spans) if span.count == 1]
    if len(singles) < 2:
        return []
    full_pages = [spans[index].pages[: spans[index].start // BLOCK_SIZE] for index in singles]
    return [
        SharedPrefix([singles[member] for member in group.members], group.shared)
        for group in prefix_groups(full_pages)
        if group.shared >= _MIN_SHARED_PAGES
    ]
