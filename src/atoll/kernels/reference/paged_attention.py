"""Attention over the paged KV cache in plain torch."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.device import upload
from atoll.kernels.base import GetLayerCache, LayerCache
from atoll.kernels.paged_batch import PagedBatch
from atoll.kernels.reference.kv_pages import KVQuantizer, TorchKVWriter

# The most keys that are copied out of the cache at once, and the most pairs of a query and a key.
_MAX_GATHERED_KEYS = 1 << 14
_MAX_PAIRS = 1 << 18


def working_bytes(num_heads: int, kv_width: int) -> int:
    """Three fp32 copies each, of the gathered keys and of the scores."""
    return 4 * 3 * (_MAX_GATHERED_KEYS * kv_width + _MAX_PAIRS * num_heads)


class _Queries(NamedTuple):
    """Tokens that read one page table."""

    page_table: list[int]
    tokens: list[int]
    """Their indices in the batch."""
    visible: list[tuple[int, int]]
    """For each, the start and the stop of the positions that it attends to."""


@dataclass(frozen=True)
class _Gather:
    """Several `_Queries` with equally many tokens, as tensors. Their pages are copied out of the cache together."""

    tokens: Tensor
    """(tables, tokens)"""
    page_tables: Tensor
    entries: Tensor
    """(tables, 1 or heads, pages): the entries of each table that are read."""
    starts: Tensor
    stops: Tensor
    """(tables, tokens): the positions that each token attends to."""
    is_sparse: bool


class TorchPagedAttention:
    """A `PagedAttention`. Shared prefixes go first, and each token's own pages are merged in by their log-sum-exp."""

    def __init__(
        self, batch: PagedBatch, get_layer: GetLayerCache, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self._batch = batch
        self._get_layer = get_layer
        self._device = device
        self._dtype = dtype
        self._quantizer = KVQuantizer(device)
        self._layer_index = 0
        self._writer = TorchKVWriter(batch.slots, batch.page_size, device)
        self._gathers_by_window: dict[int | None, tuple[list[_Gather], list[_Gather]]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        layer = self._get_layer(self._layer_index, key, value)
        self._layer_index += 1
        self._writer.write(layer, key, value)
        if window not in self._gathers_by_window:
            self._gathers_by_window[window] = self._plan_shared(window), self._plan_own(window)
        shared, own = self._gathers_by_window[window]

        dtype = torch.float32 if layer.is_quantized else torch.promote_types(self._dtype, layer.keys.dtype)
        value_size = value.shape[-1]
        query = query.to(dtype)
        scale = scale or query.shape[-1] ** -0.5
        out = query.new_zeros(*query.shape[:2], value_size)
        earlier_lse = torch.full(query.shape[:2], -torch.inf, device=query.device)
        for gather in shared + own:
            if gather.is_sparse:
                gather = _with_best_pages(gather, layer, query, self._batch)
            attended, lse = _attend(
                gather, layer, self._quantizer, query, value_size, scale, softcap, needs_lse=bool(shared)
            )
            if lse is not None:
                earlier_share = torch.sigmoid(earlier_lse[gather.tokens] - lse)[..., None].to(dtype)
                attended = torch.lerp(attended, out[gather.tokens], earlier_share)
                earlier_lse[gather.tokens] = lse
            out[gather.tokens] = attended
        return out.flatten(1).to(self._dtype)

    def _plan_shared(self, window: int | None) -> list[_Gather]:
        if window:
            return []
        batch = self._batch
        gathers = []
        for prefix in batch.shared_prefixes:
            tokens = [batch.offsets[index] for index in prefix.span_indices]
            page_table = batch.spans[prefix.span_indices[0]].pages
            visible = [(0, prefix.num_pages * batch.page_size)] * len(tokens)
            gathers.append(self._gather([_Queries(page_table, tokens, visible)]))
        return gathers

    def _plan_own(self, window: int | None) -> list[_Gather]:
        batch = self._batch
        gathers = []
        # Single tokens go together, unless one would be padded to more than twice its length.
        singles = defaultdict(list)
        for index, (span, offset) in enumerate(zip(batch.spans, batch.offsets, strict=False)):
            prefix_length = batch.shared_tokens.get(index, 0)
            chunk_size = min(max(_MAX_PAIRS // (span.start + span.count), 16), 128)
            for done in range(0, span.count, chunk_size):
                chunk = range(done, min(done + chunk_size, span.count))
                stops = [span.start + token + 1 for token in chunk]
                visible = [(max(stop - window, 0) if window else prefix_length, stop) for stop in stops]
                queries = _Queries(span.pages, [offset + token for token in chunk], visible)
                if span.count > 1:
                    gathers.append(self._gather([queries]))
                    continue
                num_pages = -(-(visible[0][1] - visible[0][0]) // batch.page_size)
                is_sparse = span.is_decode and not window and 0 < batch.top_pages < num_pages - 1 - batch.recent_pages
                singles[num_pages.bit_length(), is_sparse].append(queries)
        for (bits, is_sparse), alike in singles.items():
            step = max(_MAX_GATHERED_KEYS // (batch.page_size << bits), 1)
            gathers += [self._gather(alike[first : first + step], is_sparse) for first in range(0, len(alike), step)]
        return gathers

    def _gather(self, group: list[_Queries], is_sparse: bool = False) -> _Gather:
        size = self._batch.page_size
        read = [range(queries.visible[0][0] // size, -(-queries.visible[-1][1] // size)) for queries in group]
        num_entries = max(map(len, read))
        table_length = max(entries.start for entries in read) + num_entries
        # A short table is padded with its first page, which the mask hides.
        page_tables = [(queries.page_table + queries.page_table[:1] * table_length)[:table_length] for queries in group]
        first_entries = self._tensor([[entries.start] for entries in read])
        entries = first_entries + torch.arange(num_entries, device=self._device)
        starts, stops = self._tensor([queries.visible for queries in group]).unbind(-1)
        tokens = self._tensor([queries.tokens for queries in group])
        return _Gather(tokens, self._tensor(page_tables), entries[:, None], starts, stops, is_sparse)

    def _tensor(self, values: list) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.int64), self._device)


def _with_best_pages(gather: _Gather, layer: LayerCache, query: Tensor, batch: PagedBatch) -> _Gather:
    """A page's score is its mean key times the mean query of the heads that share that key (Kinetics)."""
    num_key_heads = layer.keys.shape[1]
    entries = gather.entries
    queries = query[gather.tokens[:, 0]].unflatten(1, (num_key_heads, -1)).sum(2)
    scores = torch.einsum("bhd,bphd->bhp", queries, layer.key_means[gather.page_tables].to(query.dtype)).float()
    last_entry = (gather.stops[..., None] - 1) // batch.page_size
    scores = scores.masked_fill((entries == 0) | (entries > last_entry - batch.recent_pages), torch.inf)
    scores = scores.masked_fill(entries > last_entry, -torch.inf)
    return replace(gather, entries=scores.topk(batch.top_pages + 1 + batch.recent_pages).indices)


def _attend(
    gather: _Gather,
    layer: LayerCache,
    quantizer: KVQuantizer,
    query: Tensor,
    value_size: int,
    scale: float,
    softcap: float | None,
    needs_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output as (tables, tokens, heads, value size), and the log-sum-exp of the scores if it is needed."""
    num_tables, num_tokens = gather.tokens.shape
    _, num_key_heads, _, page_size = layer.keys.shape
    device = query.device
    pages = gather.page_tables.gather(1, gather.entries.flatten(1)).view(gather.entries.shape)
    where = pages, torch.arange(num_key_heads, device=device)[:, None]
    positions = (gather.entries[..., None] * page_size + torch.arange(page_size, device=device)).flatten(2)[:, :, None]
    visible = (positions >= gather.starts[:, None, :, None]) & (positions < gather.stops[:, None, :, None])
    # Unused slots hold another request's values, and a weight of 0 would not cancel a NaN there.
    unused = ~visible.any(2)[..., None]
    # (tables, key heads, tokens x query heads of one key head, head size)
    queries = query[gather.tokens].unflatten(2, (num_key_heads, -1)).transpose(1, 2).flatten(2, 3)
    if layer.is_quantized:
        queries = queries @ quantizer.rotation(layer, layer.key_size)
        keys = quantizer.rotated_keys(layer, where)
        values = quantizer.rotated_values(layer, where)
    else:
        keys = layer.keys[where].mT.to(query.dtype)
        values = layer.values[where][..., :value_size].to(query.dtype)
    keys = keys.flatten(2, 3).masked_fill_(unused, 0)
    values = values.flatten(2, 3).masked_fill_(unused, 0)
    visible = visible.repeat_interleave(queries.shape[2] // num_tokens, dim=2)
    lse = None
    if needs_lse or softcap:
        scores = (queries @ keys.mT).float() * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        scores.masked_fill_(~visible, -torch.inf)
        attended = scores.softmax(-1).to(values.dtype) @ values
        if needs_lse:
            lse = scores.logsumexp(-1).view(num_tables, num_key_heads, num_tokens, -1).transpose(1, 2).flatten(2)
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    if layer.is_quantized:
        attended = attended @ quantizer.rotation(layer, value_size).T
    return attended.unflatten(2, (num_tokens, -1)).transpose(1, 2).flatten(2, 3), lse
