"""Divides a batch's attention into work items of like size, on the host.

A work item is a tile of tokens and a range of the keys of one page table. A long range is split, so that one request
fills the GPU (Flash-Decoding), and a shared prefix is one more range, whose tile has tokens of several requests. A
token that is in several items gets a partial result from each, and these are merged by their log-sum-exp.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from atoll.kernels.paged_batch import PagedBatch

ITEM_FIELDS = 6
"""Of a work item: its start in `AttentionPlan.tokens`, its number of tokens, the start of its page table, the start and
the stop of its keys, and which of its tokens' partial results it gives, or `WHOLE`."""
WHOLE = -1
MERGE_FIELDS = 3
"""Of a merge: the token, its first partial result, and their number."""

_MAX_DECODE_SPAN = 17
"""A token and the most draft tokens that may follow it."""
_DECODE_ROWS = 16
_PREFILL_ROWS = 64
_MIN_SPLIT_KEYS = 128
_KEY_MULTIPLE = 64
_PROGRAMS_PER_MULTIPROCESSOR = 4


@dataclass(frozen=True)
class AttentionShape:
    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    has_softcap: bool
    dtype: torch.dtype
    cache_dtype: torch.dtype | None = None
    """Of the KV cache, if that is not `dtype`."""

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.cache_dtype or self.dtype

    @property
    def is_quantized(self) -> bool:
        return not self.stored_dtype.is_floating_point

    @property
    def group(self) -> int:
        """The number of query heads that share a key head."""
        return self.num_heads // self.num_key_heads

    def tile_rows(self, is_decode: bool) -> int:
        """A row is one query head of one token. fp32 and quantized caches have registers only for the small tile."""
        is_small = is_decode or self.dtype == torch.float32 or self.is_quantized
        rows = _DECODE_ROWS if is_small else _PREFILL_ROWS
        return max(rows, 1 << (self.group - 1).bit_length())


@dataclass(frozen=True)
class AttentionPlan:
    tile_rows: int
    items: list[int]
    tokens: list[int]
    """Indices into the batch: all its tokens, and then those of each shared prefix."""
    first_partials: list[int]
    """For each token, where its partial results start."""
    merges: list[int]
    num_partials: int

    @property
    def num_items(self) -> int:
        return len(self.items) // ITEM_FIELDS

    @property
    def num_merges(self) -> int:
        return len(self.merges) // MERGE_FIELDS


class _Tile(NamedTuple):
    first: int
    """Where its tokens start in `AttentionPlan.tokens`."""
    num_tokens: int
    table: int
    start: int
    stop: int


def is_decode_batch(batch: PagedBatch) -> bool:
    return all(span.count <= _MAX_DECODE_SPAN for span in batch.spans)


class AttentionPlanner:
    def __init__(self, shape: AttentionShape, num_multiprocessors: int) -> None:
        self.shape = shape
        # An item runs as one program for each key head.
        self._num_wanted_items = -(-_PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors // shape.num_key_heads)

    def plan(self, batch: PagedBatch, window: int | None, is_decode: bool) -> AttentionPlan:
        """The items refer to the spans' page tables, laid end to end."""
        tile_rows = self.shape.tile_rows(is_decode)
        tokens, tiles = _make_tiles(batch, window, tile_rows // self.shape.group)
        num_keys = sum(tile.stop - tile.start for tile in tiles)
        max_keys = max(-(-num_keys // self._num_wanted_items), _MIN_SPLIT_KEYS)

        items = list[int]()
        num_parts = dict[int, int]()  # By token, for those that have partial results.
        for tile in tiles:
            ranges = list(_split(tile.start, tile.stop, max_keys))
            first_part = num_parts.get(tokens[tile.first], 0)
            is_shared = tile.first >= batch.num_tokens
            if len(ranges) == 1 and not (first_part or is_shared):
                items += *tile, WHOLE
                continue
            for part, (start, stop) in enumerate(ranges, first_part):
                items += tile.first, tile.num_tokens, tile.table, start, stop, part
            num_parts |= dict.fromkeys(tokens[tile.first : tile.first + tile.num_tokens], first_part + len(ranges))

        first_partials = [0] * batch.num_tokens
        merges = list[int]()
        num_partials = 0
        for token, count in num_parts.items():
            first_partials[token] = num_partials
            merges += token, num_partials, count
            num_partials += count
        return AttentionPlan(tile_rows, items, tokens, first_partials, merges, num_partials)

    def max_items(self, num_tokens: int) -> int:
        """A token is in at most two tiles, and splitting adds no more than the wanted number."""
        return 2 * num_tokens + self._num_wanted_items

    def pad(self, plan: AttentionPlan, num_tokens: int, num_items: int) -> AttentionPlan:
        """With sizes that depend only on the two numbers, for a CUDA graph. The padding has no tokens."""
        tile_tokens = plan.tile_rows // self.shape.group
        return AttentionPlan(
            plan.tile_rows,
            padded(plan.items, num_items * ITEM_FIELDS),
            padded(plan.tokens, 2 * num_tokens),
            padded(plan.first_partials, num_tokens),
            padded(plan.merges, num_tokens * MERGE_FIELDS),
            num_partials=2 * num_tokens + self._num_wanted_items * tile_tokens,
        )


def padded(values: list[int], length: int, padding: int = 0) -> list[int]:
    assert len(values) <= length
    return values + [padding] * (length - len(values))


def _make_tiles(batch: PagedBatch, window: int | None, tile_tokens: int) -> tuple[list[int], list[_Tile]]:
    """`AttentionPlan.tokens`, and the tiles, those of shared prefixes first. Their keys start at a page's edge."""
    tables = [0, *accumulate(len(span.pages) for span in batch.spans)]
    tokens = list(range(batch.num_tokens))
    tiles = []
    own_starts = dict[int, int]()
    for members, num_pages in batch.shared_prefixes:
        is_cut_by_window = window and any(batch.spans[index].start >= window for index in members)
        if is_cut_by_window or tile_tokens == 1:
            continue
        length = num_pages * batch.page_size
        for done in range(0, len(members), tile_tokens):
            count = min(tile_tokens, len(members) - done)
            tiles.append(_Tile(len(tokens) + done, count, tables[members[0]], 0, length))
        tokens += [batch.offsets[index] for index in members]
        own_starts |= dict.fromkeys(members, length)

    for index, span in enumerate(batch.spans):
        for done in range(0, span.count, tile_tokens):
            count = min(tile_tokens, span.count - done)
            position = span.start + done
            start = max(own_starts.get(index, 0), position + 1 - window if window else 0)
            start -= start % batch.page_size
            tiles.append(_Tile(batch.offsets[index] + done, count, tables[index], start, position + count))
    return tokens, tiles


def _split(start: int, stop: int, max_keys: int) -> Iterator[tuple[int, int]]:
    num_parts = -(-(stop - start) // max_keys)
    step = -(-(stop - start) // (num_parts * _KEY_MULTIPLE)) * _KEY_MULTIPLE
    return ((first, min(first + step, stop)) for first in range(start, stop, step))
