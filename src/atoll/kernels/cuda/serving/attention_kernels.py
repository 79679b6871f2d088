# mypy: allow-untyped-defs
"""Paged attention in Triton, over the work items of `attention_plan.py`. It reads the KV cache in place.

torch's paged attention needs pages of 256 tokens and has no soft cap, and torch.compile cannot derive an online
softmax over a page table. The layout of a page is the reference's, so each can read what the other has stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.base import LayerCache
from atoll.kernels.cuda.checks import empty_output
from atoll.kernels.cuda.serving.attention_plan import ITEM_FIELDS, MERGE_FIELDS, WHOLE, AttentionShape
from atoll.kernels.cuda.serving.metadata import DeviceMetadata
from atoll.kernels.cuda.serving.quantized_cache import (
    ANCHOR_WEIGHTS,
    KEY_SCALES,
    NUM_SCALES,
    VALUE_SCALES,
    hadamard_rotate,
    load_levels,
)
from atoll.kernels.reference.kv_pages import bits_of, hadamard_block, stored_width

_ITEM_FIELDS = tl.constexpr(ITEM_FIELDS)
_MERGE_FIELDS = tl.constexpr(MERGE_FIELDS)
_WHOLE = tl.constexpr(WHOLE)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)
"""The maximum of no scores. It is finite, so that a row which sees no key of an item gives no NaN."""

_NO_WINDOW = 2**30
_KEY_TILE_BYTES = 16 << 10
_MERGED_HEADS = 4
_MERGED_VALUES = 4096


def paged_attention(
    queries: Tensor,
    layer: LayerCache,
    metadata: DeviceMetadata,
    shape: AttentionShape,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """From contiguous (tokens, heads, key size) to (tokens, heads x value size), in one launch or two."""
    plan = metadata.plans[window]
    device = queries.device
    out = empty_output((len(queries), shape.num_heads * shape.value_size), shape.dtype, device)
    num_partials = max(plan.host.num_partials, 1)
    partials = empty_output((num_partials, shape.num_heads, shape.value_size), torch.float32, device)
    partial_lses = empty_output((num_partials, shape.num_heads), torch.float32, device)
    key_width, value_width = (stored_width(size, layer.keys.dtype) for size in (shape.key_size, shape.value_size))
    key_block = triton.next_power_of_2(key_width)
    value_block = triton.next_power_of_2(value_width)
    widest = max(key_block, value_block)
    # Levels pass through fp32 in registers.
    itemsize = 4 if layer.is_quantized else max(shape.dtype.itemsize, layer.keys.dtype.itemsize)
    anchors, scales = (layer.key_anchors, layer.scales) if layer.is_quantized else (layer.keys, layer.keys)
    _attend[plan.host.num_items, shape.num_key_heads](
        queries,
        layer.keys,
        layer.values,
        anchors,
        scales,
        out,
        partials,
        partial_lses,
        plan.items,
        plan.tokens,
        plan.first_partials,
        metadata.positions,
        metadata.page_tables,
        window or _NO_WINDOW,
        float(scale),
        float(softcap or 0),
        GROUP=shape.group,
        KEY_SIZE=shape.key_size,
        VALUE_SIZE=shape.value_size,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BITS=bits_of(layer.keys.dtype),
        KEY_HADAMARD=hadamard_block(key_width),
        VALUE_HADAMARD=hadamard_block(value_width),
        PAGE_SIZE=layer.keys.shape[-1],
        HAS_SOFTCAP=shape.has_softcap,
        ROWS=plan.host.tile_rows,
        KEYS=min(max(_KEY_TILE_BYTES // (widest * itemsize), 16), 64),
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        num_warps=8 if plan.host.tile_rows * widest > 8192 else 4,
        # Triton would fetch ahead by asynchronous copies of single bytes, which do not compile.
        num_stages=1 if layer.is_quantized else 3,
    )
    if plan.host.num_merges:
        _merge[plan.host.num_merges, triton.cdiv(shape.num_heads, _MERGED_HEADS)](
            partials,
            partial_lses,
            out,
            plan.merges,
            shape.num_heads,
            VALUE_SIZE=shape.value_size,
            PARTS=min(max(_MERGED_VALUES // (_MERGED_HEADS * value_block), 1), 16),
            HEADS=_MERGED_HEADS,
            VALUE_BLOCK=value_block,
        )
    return out


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries,
    keys,
    values,
    anchors,
    scales,
    out,
    partials,
    partial_lses,
    items,
    item_tokens,
    first_partials,
    positions,
    page_tables,
    window,
    scale,
    softcap,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    KEY_HADAMARD: tl.constexpr,
    VALUE_HADAMARD: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """One work item and one key head. Scores and their log-sum-exp are to the base 2."""
    item = items + tl.program_id(0) * _ITEM_FIELDS
    num_tokens = tl.load(item + 1)
    if num_tokens == 0:
        return
    page_table = page_tables + tl.load(item + 2)
    start = tl.load(item + 3)
    stop = tl.load(item + 4)
    part = tl.load(item + 5)
    key_head = tl.program_id(1)
    num_key_heads = tl.num_programs(1)
    num_heads = num_key_heads * GROUP

    rows = tl.arange(0, ROWS)
    is_row = rows < num_tokens * GROUP
    tokens = tl.load(item_tokens + tl.load(item) + rows // GROUP, is_row, 0)
    row_positions = tl.load(positions + tokens, is_row, -1)[:, None]
    row_starts = row_positions + 1 - window
    row_stops = tl.minimum(row_positions + 1, stop)
    heads = key_head * GROUP + rows % GROUP
    query_rows = tokens.to(tl.int64) * num_heads + heads
    key_dims = tl.arange(0, KEY_BLOCK)
    value_dims = tl.arange(0, VALUE_BLOCK)
    is_query = is_row[:, None] & (key_dims < KEY_SIZE)[None, :]
    query = tl.load(queries + query_rows[:, None] * KEY_SIZE + key_dims[None, :], is_query, 0.0)
    if BITS <= 8:
        rotated_query = hadamard_rotate(query, KEY_HADAMARD).to(query.dtype)

    columns = tl.arange(0, KEYS)
    column_entries = columns // PAGE_SIZE
    column_offsets = columns % PAGE_SIZE
    key_offsets = key_dims[:, None] * PAGE_SIZE + column_offsets[None, :]
    value_offsets = column_offsets[:, None] * VALUE_WIDTH + value_dims[None, :]
    last_entry = (stop - 1) // PAGE_SIZE
    maximum = tl.full([ROWS], _NO_SCORE, tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    weighted = tl.full([ROWS, VALUE_BLOCK], 0.0, tl.float32)
    for first in range(start, stop, KEYS):
        pages = tl.load(page_table + tl.minimum(column_entries + first // PAGE_SIZE, last_entry))
        page_heads = pages.to(tl.int64) * num_key_heads + key_head
        # Keys are loaded by whole pages, since a mask within a page would forbid wide loads.
        if BITS <= 8:
            key_starts = (keys + page_heads * (KEY_WIDTH * BITS // 8 * PAGE_SIZE) + column_offsets)[None, :]
            key = load_levels(
                key_starts, key_dims[:, None], (key_dims < KEY_WIDTH)[:, None], PAGE_SIZE, KEY_WIDTH, BITS
            )
            column_scales = scales + page_heads * (NUM_SCALES * PAGE_SIZE) + column_offsets
            key_scales = tl.load(column_scales + KEY_SCALES * PAGE_SIZE).to(tl.float32)
            anchor_weights = tl.load(column_scales + ANCHOR_WEIGHTS * PAGE_SIZE).to(tl.float32)
            # A matmul needs 16 columns, so each page's anchor fills several.
            anchor_entries = tl.arange(0, 16) * (KEYS // PAGE_SIZE) // 16 + first // PAGE_SIZE
            anchor_pages = tl.load(page_table + tl.minimum(anchor_entries, last_entry)).to(tl.int64)
            anchor_starts = anchors + (anchor_pages * num_key_heads + key_head) * KEY_SIZE
            anchor = tl.load(anchor_starts[None, :] + key_dims[:, None], (key_dims < KEY_SIZE)[:, None], 0.0)
            with_anchors = tl.dot(query, anchor.to(query.dtype), input_precision="ieee")
            with_anchors = tl.reshape(tl.broadcast_to(with_anchors[:, :, None], [ROWS, 16, KEYS // 16]), [ROWS, KEYS])
            scores = tl.dot(rotated_query, key.to(query.dtype), input_precision="ieee")
            scores = scores * key_scales[None, :] + with_anchors * anchor_weights[None, :]
        else:
            key_pages = keys + page_heads * (KEY_SIZE * PAGE_SIZE)
            key = tl.load(key_pages[None, :] + key_offsets, (key_dims < KEY_SIZE)[:, None], 0.0)
            scores = tl.dot(query, key.to(query.dtype), input_precision="ieee")
        if HAS_SOFTCAP:
            scores = (1 - 2 / (tl.exp(scores * (2 * scale / softcap)) + 1)) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        is_visible = (columns[None, :] >= row_starts - first) & (columns[None, :] < row_stops - first)
        scores = tl.where(is_visible, scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        decay = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        total = total * decay + tl.sum(weights, 1)
        # Unused slots hold another request's values, and a weight of 0 would not cancel a NaN there.
        is_used = columns < stop - first
        if BITS <= 8:
            value_starts = (values + (page_heads * PAGE_SIZE + column_offsets) * (VALUE_WIDTH * BITS // 8))[:, None]
            is_value = is_used[:, None] & (value_dims < VALUE_WIDTH)[None, :]
            value = load_levels(value_starts, value_dims[None, :], is_value, 1, VALUE_WIDTH, BITS)
            value_scales = tl.load(column_scales + VALUE_SCALES * PAGE_SIZE, is_used, 0.0).to(tl.float32)
            # A small weight times a scale alone would underflow in fp16.
            weights *= value_scales[None, :] * (1 << (BITS - 1))
        else:
            is_value = is_used[:, None] & (value_dims < VALUE_SIZE)[None, :]
            value_pages = values + page_heads * (PAGE_SIZE * VALUE_WIDTH)
            value = tl.load(value_pages[:, None] + value_offsets, is_value, 0.0)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(query.dtype), value.to(query.dtype), weighted, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    attended = weighted / total[:, None]
    if BITS <= 8:
        attended = hadamard_rotate((attended / (1 << (BITS - 1))).to(query.dtype), VALUE_HADAMARD)
    is_output = is_row[:, None] & (value_dims < VALUE_SIZE)[None, :]
    if part == _WHOLE:
        tl.store(out + query_rows[:, None] * VALUE_SIZE + value_dims[None, :], attended, is_output)
    else:
        partial_rows = (tl.load(first_partials + tokens, is_row, 0) + part).to(tl.int64) * num_heads + heads
        tl.store(partials + partial_rows[:, None] * VALUE_SIZE + value_dims[None, :], attended, is_output)
        tl.store(partial_lses + partial_rows, maximum + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["num_heads"])
def _merge(
    partials,
    partial_lses,
    out,
    merges,
    num_heads,
    VALUE_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """A few heads of one token: the mean of its partial results, weighted by their softmax sums."""
    merge = merges + tl.program_id(0) * _MERGE_FIELDS
    num_parts = tl.load(merge + 2)
    if num_parts == 0:
        return
    token = tl.load(merge).to(tl.int64)
    first_partial = tl.load(merge + 1).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, VALUE_BLOCK)
    is_head = heads < num_heads
    is_dim = dims < VALUE_SIZE

    maximum = tl.full([HEADS], _NO_SCORE, tl.float32)
    total = tl.full([HEADS], 0.0, tl.float32)
    weighted = tl.full([HEADS, VALUE_BLOCK], 0.0, tl.float32)
    for first in range(0, num_parts, PARTS):
        parts = tl.arange(0, PARTS) + first
        rows = (first_partial + parts)[:, None] * num_heads + heads[None, :]
        is_row = (parts < num_parts)[:, None] & is_head[None, :]
        lses = tl.load(partial_lses + rows, is_row, _NO_SCORE)
        offsets = rows[:, :, None] * VALUE_SIZE + dims[None, None, :]
        partial = tl.load(partials + offsets, is_row[:, :, None] & is_dim[None, None, :], 0.0)
        new_maximum = tl.maximum(maximum, tl.max(lses, 0))
        weights = tl.exp2(lses - new_maximum[None, :])
        decay = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        total = total * decay + tl.sum(weights, 0)
        weighted = weighted * decay[:, None] + tl.sum(weights[:, :, None] * partial, 0)

    out_offsets = (token * num_heads + heads)[:, None] * VALUE_SIZE + dims[None, :]
    tl.store(out + out_offsets, weighted / total[:, None], is_head[:, None] & is_dim[None, :])
