"""Hands a batch and the cache to the native kernels."""

from array import array
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from atoll.kernels.cpu import library
from atoll.serving.kv_cache.block_pool import PAGE
from atoll.serving.kv_cache.cache import KVCache, LayerCache
from atoll.serving.runner.batch import RECENT_PAGES, ForwardBatch


def plan_of(batch: ForwardBatch) -> Any:
    tables = [0, *accumulate(len(span.pages) for span in batch.spans)]
    members = list[int]()
    shared = list[int]()
    own = list[int]()
    for group in batch.groups:
        shared += len(members), len(group.members), tables[group.members[0]], 0, group.shared * PAGE, 0
        members += [batch.firsts[member] for member in group.members]
    for index, span in enumerate(batch.spans):
        own += batch.firsts[index], span.count, tables[index], batch.shared_pages.get(index, 0) * PAGE, 0, span.decodes
    lists = batch.positions, batch.slots, [page for span in batch.spans for page in span.pages], members, own, shared
    arrays = [array("q", values) for values in lists]
    counts = batch.firsts[-1], len(batch.spans), len(batch.groups), batch.top_pages, RECENT_PAGES
    plan = library.Plan(*(each.buffer_info()[0] for each in arrays), *counts)
    plan.arrays = arrays
    return plan


def attention_of(
    layer: LayerCache, heads: int, width: int, window: int | None, scale: float, softcap: float | None
) -> Any:
    """`heads` counts the queries, and `width` is a value's."""
    pointers = (tensor.data_ptr() for tensor in vars(layer).values())
    return library.Attention(*pointers, heads, *layer.keys.shape[1:3], width, window or 0, scale, softcap or 0.0)


class NativeAttention:
    """For one pass. Each call is the next layer."""

    def __init__(self, batch: ForwardBatch, cache: KVCache, code: library.NativeLibrary) -> None:
        self._plan = plan_of(batch)
        self._cache = cache
        self._code = code
        self._index = 0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        layer, (rows, heads, size) = self._cache.layer(self._index, key, value), query.shape
        self._index += 1
        attention = attention_of(layer, heads, value.shape[-1], window, scale or size**-0.5, softcap)
        qkv = torch.cat([tensor.flatten(1) for tensor in (query, key, value)], dim=1).float()
        out = torch.empty(rows, heads * value.shape[-1])
        self._code.call("attention", attention, self._plan, qkv, out)
        return out
