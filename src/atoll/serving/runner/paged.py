"""Attention over the paged cache in torch, for any device."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.serving.kv_cache.block_pool import PAGE, pages_for
from atoll.serving.kv_cache.cache import CacheSlots, KVCache, LayerCache
from atoll.serving.runner.batch import RECENT_PAGES, ForwardBatch

GATHERED_TOKENS, PAIRS = 1 << 14, 1 << 18
"""On a CPU, the most keys that are copied at once, and the most pairs of one with a row. A GPU takes 16 times that."""


@dataclass(frozen=True)
class _Reach:
    """Some tables, of each of which some rows read some pages."""

    rows: Tensor
    """(tables, rows)"""
    tables: Tensor
    places: Tensor
    """(tables, 1 or heads, pages): the places in the table."""
    low: Tensor
    high: Tensor
    """(tables, rows): the positions that each row sees."""
    is_sparse: bool = False


class TorchAttention:
    """For one pass. Each call is the next layer."""

    def __init__(self, batch: ForwardBatch, cache: KVCache) -> None:
        self._batch = batch
        self._cache = cache
        self._index = 0
        self._slots = CacheSlots(batch.slots, cache)
        self._plans: dict[int | None, tuple[list[_Reach], list[_Reach]]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        layer = self._cache.layer(self._index, key, value)
        dtype = self._cache.dtype
        width = value.shape[-1]
        self._index += 1
        self._slots.write(layer, key, value)
        if window not in self._plans:
            self._plans[window] = self._plan(window)
        shared, own = self._plans[window]
        query, scale = query.to(dtype), scale or query.shape[-1] ** -0.5
        out = query.new_zeros(*query.shape[:2], width)
        masses = torch.full(query.shape[:2], -torch.inf, device=query.device)
        for reach in shared + own:
            reach = _best_pages(reach, layer, query, self._batch.top_pages) if reach.is_sparse else reach
            mixed, mass = _attend(reach, layer, query, width, scale, softcap, needs_mass=bool(shared))
            if mass is not None:
                before = masses[reach.rows]
                mixed = torch.lerp(mixed, out[reach.rows], torch.sigmoid(before - mass)[..., None].to(dtype))
                masses[reach.rows] = mass
            out[reach.rows] = mixed
        return out.flatten(1)

    def _plan(self, window: int | None) -> tuple[list[_Reach], list[_Reach]]:
        batch = self._batch
        shared = []
        own = []
        room = 1 if self._cache.device.type == "cpu" else 16
        for group in () if window else batch.groups:
            rows = [batch.firsts[member] for member in group.members]
            pages = batch.spans[group.members[0]].pages
            shared.append(self._reach([(pages, rows, [(0, group.shared * PAGE)] * len(rows))]))
        # Single tokens go together, unless one would be padded to more than twice its length.
        alike = defaultdict(list)
        for index, (span, first) in enumerate(zip(batch.spans, batch.firsts, strict=False)):
            step = min(max(room * PAIRS // (span.start + span.count), 16), 128 * room)
            for done in range(0, span.count, step):
                offsets = range(done, min(done + step, span.count))
                start = batch.shared_pages.get(index, 0) * PAGE
                seen = [(max(p - window, 0) if window else start, p) for p in (span.start + o + 1 for o in offsets)]
                entry = (span.pages, [first + o for o in offsets], seen)
                count = pages_for(seen[0][1] - seen[0][0])
                if span.count > 1:
                    own.append(self._reach([entry]))
                else:
                    is_sparse = span.decodes and not window and 0 < batch.top_pages < count - 1 - RECENT_PAGES
                    alike[count.bit_length(), is_sparse].append(entry)
        for (bits, is_sparse), entries in alike.items():
            step = max(room * GATHERED_TOKENS // (PAGE << bits), 1)
            own += [
                replace(self._reach(entries[i : i + step]), is_sparse=is_sparse) for i in range(0, len(entries), step)
            ]
        return shared, own

    def _reach(self, entries: list[tuple[list[int], list[int], list[tuple[int, int]]]]) -> _Reach:
        """Each entry is a table, its rows, and what each of those sees."""
        ranges = [range(seen[0][0] // PAGE, pages_for(seen[-1][1])) for _, _, seen in entries]
        count = max(map(len, ranges))
        length = max(each.start for each in ranges) + max(map(len, ranges))
        tables = self._tensor([(pages + pages[:1] * length)[:length] for pages, _, _ in entries])
        places = self._tensor([[each.start] for each in ranges]) + torch.arange(count, device=tables.device)
        low, high = self._tensor([seen for _, _, seen in entries]).unbind(-1)
        return _Reach(self._tensor([rows for _, rows, _ in entries]), tables, places[:, None], low, high)

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._cache.device)


def _best_pages(reach: _Reach, layer: LayerCache, query: Tensor, count: int) -> _Reach:
    """Kinetics: a page scores its mean key times the mean query of the heads that share that key."""
    heads = layer.keys.shape[1]
    places = reach.places
    queries = query[reach.rows[:, 0]].unflatten(1, (heads, -1)).sum(2)
    scores = torch.einsum("bhd,bphd->bhp", queries, layer.means[reach.tables]).float()
    last = (reach.high[..., None] - 1) // PAGE
    scores = scores.masked_fill((places == 0) | (places > last - RECENT_PAGES), torch.inf)
    return replace(reach, places=scores.masked_fill(places > last, -torch.inf).topk(count + 1 + RECENT_PAGES).indices)


def _attend(
    reach: _Reach, layer: LayerCache, query: Tensor, width: int, scale: float, softcap: float | None, needs_mass: bool
) -> tuple[Tensor, Tensor | None]:
    """(tables, rows, heads, width), and the log-sum-exp of the scores if it is needed."""
    (count, num_rows), heads, device = reach.rows.shape, layer.keys.shape[1], query.device
    pages = reach.tables.gather(1, reach.places.flatten(1)).view(reach.places.shape)
    where = pages, torch.arange(heads, device=device)[:, None]
    positions = (reach.places[..., None] * PAGE + torch.arange(PAGE, device=device)).flatten(2)[:, :, None]
    visible = (positions >= reach.low[:, None, :, None]) & (positions < reach.high[:, None, :, None])
    # Unused slots hold another request's values, and a weight of 0 would not cancel a NaN there.
    unused = ~visible.any(2)[..., None]
    keys = layer.keys[where].mT.flatten(2, 3).masked_fill_(unused, 0)
    values = layer.values[where].flatten(2, 3)[..., :width].masked_fill_(unused, 0)
    # (tables, key heads, rows x queries of one key head, width)
    queries = query[reach.rows].unflatten(2, (heads, -1)).transpose(1, 2).flatten(2, 3)
    visible = visible.repeat_interleave(queries.shape[2] // num_rows, dim=2)
    mass = None
    if needs_mass or softcap:
        scores = (queries @ keys.mT).float() * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill_(~visible, -torch.inf)
        mixed = scores.softmax(-1).to(values.dtype) @ values
        mass = scores.logsumexp(-1).view(count, heads, num_rows, -1).transpose(1, 2).flatten(2) if needs_mass else None
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    return mixed.unflatten(2, (num_rows, -1)).transpose(1, 2).flatten(2, 3), mass
