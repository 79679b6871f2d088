"""Paged attention on the C kernels: a batch and a layer's KV cache, as the structures of `attention.h`."""

from array import array
from itertools import accumulate

import torch
from torch import Tensor

from atoll.kernels.base import GetLayerCache, LayerCache
from atoll.kernels.cpu import library
from atoll.kernels.paged_batch import PagedBatch
from atoll.kernels.reference.kv_pages import bits_of


def c_plan(batch: PagedBatch) -> library.CPlan:
    offsets = batch.offsets
    page_tables = [page for span in batch.spans for page in span.pages]
    table_starts = [0, *accumulate(len(span.pages) for span in batch.spans)]
    # Six numbers make one `KeyRange`: first token, number of tokens, page table, start, stop, and whether it decodes.
    shared_ranges = list[int]()
    sharing_tokens = list[int]()
    for span_indices, num_pages in batch.shared_prefixes:
        table = table_starts[span_indices[0]]
        shared_ranges += len(sharing_tokens), len(span_indices), table, 0, num_pages * batch.page_size, 0
        sharing_tokens += [offsets[index] for index in span_indices]
    own_ranges = list[int]()
    for index, span in enumerate(batch.spans):
        start = batch.shared_tokens.get(index, 0)
        own_ranges += offsets[index], span.count, table_starts[index], start, 0, span.is_decode

    lists = batch.positions, batch.slots, page_tables, sharing_tokens, own_ranges, shared_ranges
    arrays = [array("q", values) for values in lists]
    pointers = [each.buffer_info()[0] for each in arrays]
    counts = offsets[-1], len(batch.spans), len(batch.shared_prefixes), batch.top_pages, batch.recent_pages
    plan = library.CPlan(*pointers, *counts)
    plan.arrays = arrays  # They must live as long as the pointers to them.
    return plan


def c_attention(
    layer: LayerCache, num_heads: int, value_size: int, window: int | None, scale: float, softcap: float | None
) -> library.CAttention:
    return library.CAttention(
        layer.keys.data_ptr(),
        layer.values.data_ptr(),
        layer.key_means.data_ptr(),
        layer.key_anchors.data_ptr(),
        layer.scales.data_ptr(),
        num_heads,
        layer.keys.shape[1],
        layer.key_size,
        value_size,
        window or 0,
        bits_of(layer.keys.dtype),
        scale,
        softcap or 0.0,
    )


class NativePagedAttention:
    """A `PagedAttention`."""

    def __init__(self, batch: PagedBatch, get_layer: GetLayerCache, native: library.NativeLibrary) -> None:
        self._plan = c_plan(batch)
        self._get_layer = get_layer
        self._native = native
        self._layer_index = 0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        layer = self._get_layer(self._layer_index, key, value)
        self._layer_index += 1
        num_tokens, num_heads, head_size = query.shape
        attention = c_attention(layer, num_heads, value.shape[-1], window, scale or head_size**-0.5, softcap)
        qkv = torch.cat([tensor.flatten(1) for tensor in (query, key, value)], dim=1).float()
        out = torch.empty(num_tokens, num_heads * value.shape[-1])
        self._native.call("attention", attention, self._plan, qkv, out)
        return out
