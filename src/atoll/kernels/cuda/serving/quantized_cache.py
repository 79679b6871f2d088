# mypy: allow-untyped-defs
"""The Triton kernel that stores keys and values in a quantized KV cache, with its check, and how kernels read one.

`reference/kv_pages.py` describes the quantization. In torch it takes some sixty launches for each layer.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.base import LayerCache
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.cuda.serving.attention_plan import AttentionShape
from atoll.kernels.cuda.serving.metadata import NO_SLOT
from atoll.kernels.reference import kv_pages

KEY_SCALES = tl.constexpr(kv_pages.KEY_SCALES)
ANCHOR_WEIGHTS = tl.constexpr(kv_pages.ANCHOR_WEIGHTS)
VALUE_SCALES = tl.constexpr(kv_pages.VALUE_SCALES)
NUM_SCALES = tl.constexpr(kv_pages.NUM_SCALES)
_MIN_ANCHOR_SQUARE = tl.constexpr(kv_pages.MIN_ANCHOR_SQUARE)
_NO_SLOT = tl.constexpr(NO_SLOT)
_ROUNDER = tl.constexpr(12582912.0)
"""Adding it in fp32 rounds to a whole number, and a tie to the even one."""
_ROWS = 16
_TRIAL_PAGE_SIZE = 16


def quantize_and_store(key: Tensor, value: Tensor, slots: Tensor, layer: LayerCache) -> None:
    """`key` and `value` are contiguous (tokens, heads, size).

    A page's first token is in the cache already, or else in this batch, with the tokens between following it.
    """
    num_tokens, num_heads, key_size = key.shape
    value_size = value.shape[-1]
    key_width, value_width = (kv_pages.stored_width(size, layer.keys.dtype) for size in (key_size, value_size))
    _quantize_and_store[(triton.cdiv(num_tokens * num_heads, _ROWS),)](
        key,
        value,
        slots,
        layer.keys,
        layer.values,
        layer.key_anchors,
        layer.scales,
        num_tokens,
        num_heads,
        BITS=kv_pages.bits_of(layer.keys.dtype),
        PAGE_SIZE=layer.keys.shape[-1],
        KEY_SIZE=key_size,
        KEY_WIDTH=key_width,
        KEY_BLOCK=triton.next_power_of_2(key_width),
        KEY_HADAMARD=kv_pages.hadamard_block(key_width),
        VALUE_SIZE=value_size,
        VALUE_WIDTH=value_width,
        VALUE_BLOCK=triton.next_power_of_2(value_width),
        VALUE_HADAMARD=kv_pages.hadamard_block(value_width),
        ROWS=_ROWS,
        num_warps=8,
    )


def quantize_and_store_passes(checks: KernelChecks, shape: AttentionShape, device: torch.device) -> bool:
    small = replace(shape, num_heads=2, num_key_heads=2, has_softcap=False)
    # The scales are bfloat16 whatever the kernels compute in, and may be rounded the other way.
    return checks.passes("quantize_and_store", small, torch.bfloat16, partial(_trial, small, device))


@triton.jit
def hadamard_rotate(x, SIZE: tl.constexpr):
    """Rotates each run of `SIZE` features in the rows of `x`, and gives fp32. It is its own inverse."""
    shared_bits = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    shared_bits ^= shared_bits >> 4
    shared_bits ^= shared_bits >> 2
    shared_bits ^= shared_bits >> 1
    signs = (1 - 2 * (shared_bits & 1)).to(tl.float32).to(x.dtype)
    runs = tl.reshape(x, [x.shape[0] * x.shape[1] // SIZE, SIZE])
    return tl.reshape(tl.dot(runs, signs, input_precision="ieee"), x.shape) * SIZE**-0.5


@triton.jit
def load_levels(starts, dims, mask, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """The features `dims` of heads whose bytes lie `STRIDE` apart, in fp32."""
    if BITS == 8:
        levels = tl.load(starts + dims * STRIDE, mask, 0)
    else:
        pairs = tl.load(starts + dims % (WIDTH // 2) * STRIDE, mask, 0).to(tl.int32)
        levels = (pairs << tl.where(dims < WIDTH // 2, 28, 24)) >> 28
    return levels.to(tl.float32)


@triton.jit
def _store_levels(
    x, starts, scales, is_row, STRIDE: tl.constexpr, WIDTH: tl.constexpr, HADAMARD: tl.constexpr, BITS: tl.constexpr
):
    """Rotates and quantizes the rows of `x`, and stores their levels and scales."""
    LIMIT: tl.constexpr = 1 << (BITS - 1)
    x = hadamard_rotate(x, HADAMARD)
    high = tl.max(x, 1)[:, None]
    low = -tl.min(x, 1)[:, None]
    step = (tl.where(high > low, -high, low) * (1 / LIMIT)).to(tl.bfloat16).to(tl.float32)
    levels = tl.math.div_rn(x, tl.where(step == 0, 1.0, step))
    levels = (tl.minimum(tl.maximum(levels, -LIMIT), LIMIT - 1) + _ROUNDER) - _ROUNDER
    fitted = tl.sum(levels * x, 1) / tl.maximum(tl.sum(levels * levels, 1), 1.0)
    tl.store(scales, fitted[:, None].to(tl.bfloat16), is_row)

    dims = tl.arange(0, x.shape[1])[None, :]
    stored = levels.to(tl.int32)
    if BITS == 4:
        partners = tl.broadcast_to((dims + WIDTH // 2) % WIDTH, x.shape)
        stored = (stored & 15) | (tl.gather(stored, partners, 1) & 15) << 4
    tl.store(starts + dims * STRIDE, stored, is_row & (dims < WIDTH * BITS // 8))


@triton.jit(do_not_specialize=["num_tokens", "num_heads"])
def _quantize_and_store(
    new_keys,
    new_values,
    slots,
    keys,
    values,
    anchors,
    scales,
    num_tokens,
    num_heads,
    BITS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    KEY_HADAMARD: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    VALUE_HADAMARD: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A row is one head of one token."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    tokens = rows // num_heads
    slot = tl.load(slots + tokens, tokens < num_tokens, _NO_SLOT)
    is_row = slot != _NO_SLOT
    offsets = slot % PAGE_SIZE
    page_heads = (slot // PAGE_SIZE).to(tl.int64) * num_heads + rows % num_heads
    own_scales = scales + page_heads * (NUM_SCALES * PAGE_SIZE) + offsets

    dims = tl.arange(0, KEY_BLOCK)[None, :]
    is_key = is_row & (dims < KEY_SIZE)
    key = tl.load(new_keys + rows * KEY_SIZE + dims, is_key, 0.0).to(tl.float32)
    # Another program may be about to store an anchor of this batch, so such an anchor is taken from the batch.
    is_new = tl.load(slots + tokens - offsets, is_row & (tokens >= offsets), _NO_SLOT) == slot - offsets
    new_anchor = tl.load(new_keys + (rows - offsets * num_heads) * KEY_SIZE + dims, is_key & is_new, 0.0)
    new_anchor = new_anchor.to(tl.float32).to(tl.bfloat16)
    own_anchor = anchors + page_heads * KEY_SIZE + dims
    anchor = new_anchor.to(tl.float32) + tl.load(own_anchor, is_key & ~is_new, 0.0).to(tl.float32)
    tl.store(own_anchor, new_anchor, is_key & (offsets == 0))
    weight = (tl.sum(key * anchor, 1) / (tl.sum(anchor * anchor, 1) + _MIN_ANCHOR_SQUARE))[:, None].to(tl.bfloat16)
    tl.store(own_scales + ANCHOR_WEIGHTS * PAGE_SIZE, weight, is_row)
    rest = key - weight.to(tl.float32) * anchor
    key_starts = keys + page_heads * (KEY_WIDTH * BITS // 8 * PAGE_SIZE) + offsets
    _store_levels(
        rest, key_starts, own_scales + KEY_SCALES * PAGE_SIZE, is_row, PAGE_SIZE, KEY_WIDTH, KEY_HADAMARD, BITS
    )

    value_dims = tl.arange(0, VALUE_BLOCK)[None, :]
    value = tl.load(new_values + rows * VALUE_SIZE + value_dims, is_row & (value_dims < VALUE_SIZE), 0.0).to(tl.float32)
    value_starts = values + (page_heads * PAGE_SIZE + offsets) * (VALUE_WIDTH * BITS // 8)
    _store_levels(
        value, value_starts, own_scales + VALUE_SCALES * PAGE_SIZE, is_row, 1, VALUE_WIDTH, VALUE_HADAMARD, BITS
    )


def _trial(shape: AttentionShape, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """A token whose anchor is in the cache, two that start a page, and one of padding."""
    generator = torch.Generator().manual_seed(0)
    slots = [5, 2 * _TRIAL_PAGE_SIZE, 2 * _TRIAL_PAGE_SIZE + 1, NO_SLOT]
    sizes = shape.key_size, shape.value_size
    key, value = (torch.randn(len(slots), 2, size, generator=generator).to(shape.dtype) for size in sizes)
    page = kv_pages.page_tensors(_TRIAL_PAGE_SIZE, 2, *sizes, shape.stored_dtype)
    expected = LayerCache(*(torch.ones(3, *each.shape, dtype=each.dtype) for each in page))
    expected.scales.zero_()
    layer = LayerCache(*(tensor.to(device, copy=True) for tensor in expected))
    cpu = torch.device("cpu")
    kv_pages.TorchKVWriter(slots[:-1], _TRIAL_PAGE_SIZE, cpu).write(expected, key[:-1], value[:-1])

    quantize_and_store(key.to(device), value.to(device), torch.tensor(slots, dtype=torch.int32).to(device), layer)
    stored = LayerCache(*(tensor.cpu() for tensor in layer))
    quantizer = kv_pages.KVQuantizer(cpu)
    pages = torch.arange(3)
    yield quantizer.rotated_keys(stored, pages), quantizer.rotated_keys(expected, pages)
    yield quantizer.rotated_values(stored, pages), quantizer.rotated_values(expected, pages)
