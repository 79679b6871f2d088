# mypy: allow-untyped-defs
"""One Triton kernel for all that lies between a block's QKV matmul and its attention, with its check.

In torch that is some twenty launches. torch.compile would take seconds at every start, and compile again as the number
of tokens changes, which cannot happen while a CUDA graph is captured.
"""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.base import LayerCache
from atoll.kernels.cuda.checks import KernelChecks, empty_output
from atoll.kernels.cuda.serving.attention_plan import AttentionShape
from atoll.kernels.cuda.serving.metadata import NO_SLOT
from atoll.kernels.cuda.serving.quantized_cache import quantize_and_store
from atoll.kernels.reference import pointwise
from atoll.kernels.reference.kv_pages import TorchKVWriter, page_shapes

_NO_SLOT = tl.constexpr(NO_SLOT)
_PROGRAM_VALUES = 1024
_TRIAL_TOKENS = 3
_TRIAL_EPSILON = 0.25


def rotate_and_store(
    qkv: Tensor,
    rotations: Tensor,
    slots: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    epsilon: float,
    layer: LayerCache,
) -> Tensor:
    """Applies the `norms` and RoPE to the queries and keys of `qkv`, which is (tokens, all heads, head size).

    It stores the keys and values at their `slots` in the KV cache, and returns the queries.
    """
    if not layer.is_quantized:
        return _launch(qkv, rotations, slots, norms, epsilon, layer.keys, layer.values)
    # Quantizing a key needs its page's first key, which another program may compute. So that is a second launch.
    queries, key, value = _rotate(qkv, rotations, norms, epsilon, num_key_heads=layer.keys.shape[1])
    quantize_and_store(key, value, slots, layer)
    return queries


def _rotate(
    qkv: Tensor, rotations: Tensor, norms: tuple[Tensor, Tensor] | None, epsilon: float, num_key_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous queries, keys and values. The last two are written as pages of one token."""
    key, value = (empty_output((len(qkv), num_key_heads, qkv.shape[-1]), qkv.dtype, qkv.device) for _ in range(2))
    return _launch(qkv, rotations, None, norms, epsilon, key[..., None], value[:, :, None]), key, value


def _launch(
    qkv: Tensor,
    rotations: Tensor,
    slots: Tensor | None,
    norms: tuple[Tensor, Tensor] | None,
    epsilon: float,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Without `slots`, a token's slot is its index."""
    num_tokens, num_all_heads, head_size = qkv.shape
    _, num_key_heads, _, page_size = keys.shape
    num_heads = num_all_heads - 2 * num_key_heads
    queries = empty_output((num_tokens, num_heads, head_size), qkv.dtype, qkv.device)
    query_norm, key_norm = norms or (rotations, rotations)
    block = triton.next_power_of_2(head_size)
    rows = max(_PROGRAM_VALUES // block, 1)
    _rotate_and_store[(triton.cdiv(num_tokens * num_all_heads, rows),)](
        qkv,
        rotations,
        slots,
        query_norm,
        key_norm,
        queries,
        keys,
        values,
        num_tokens,
        float(epsilon),
        NUM_HEADS=num_heads,
        NUM_KEY_HEADS=num_key_heads,
        HEAD_SIZE=head_size,
        VALUE_STRIDE=values.shape[-1],
        PAGE_SIZE=page_size,
        HAS_NORMS=norms is not None,
        ROWS=rows,
        BLOCK=block,
    )
    return queries


def rotate_and_store_passes(
    checks: KernelChecks, shape: AttentionShape, page_size: int, has_norms: bool, device: torch.device
) -> bool:
    variant = shape, page_size, has_norms
    tolerance_dtype = torch.bfloat16 if shape.stored_dtype == torch.bfloat16 else shape.dtype
    return checks.passes("rotate_and_store", variant, tolerance_dtype, partial(_trial, *variant, device))


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_and_store(
    qkv,
    rotations,
    slots,
    query_norm,
    key_norm,
    queries,
    keys,
    values,
    num_tokens,
    epsilon,
    NUM_HEADS: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HAS_NORMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A row is one head of one token: a query, a key or a value. RoPE pairs each feature with one in the other half."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens = (rows // (NUM_HEADS + 2 * NUM_KEY_HEADS)).to(tl.int64)
    heads = rows % (NUM_HEADS + 2 * NUM_KEY_HEADS)
    is_query = heads < NUM_HEADS
    is_value = heads >= NUM_HEADS + NUM_KEY_HEADS
    dims = tl.arange(0, BLOCK)[None, :]
    partner_dims = (dims + HEAD_SIZE // 2) % HEAD_SIZE
    is_inside = (tokens < num_tokens) & (dims < HEAD_SIZE)

    row_starts = qkv + rows.to(tl.int64) * HEAD_SIZE
    loaded = tl.load(row_starts + dims, is_inside, 0.0)
    x = loaded.to(tl.float32)
    partner = tl.load(row_starts + partner_dims, is_inside, 0.0).to(tl.float32)
    if HAS_NORMS:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / HEAD_SIZE + epsilon)[:, None]
        own_dims = dims % HEAD_SIZE
        x *= inverse_rms * tl.where(is_query, tl.load(query_norm + own_dims), tl.load(key_norm + own_dims))
        partner_scales = tl.where(is_query, tl.load(query_norm + partner_dims), tl.load(key_norm + partner_dims))
        partner *= inverse_rms * partner_scales
    cosines = rotations + tokens * HEAD_SIZE + dims % (HEAD_SIZE // 2)
    cos = tl.load(cosines, is_inside, 0.0)
    sin = tl.load(cosines + HEAD_SIZE // 2, is_inside, 0.0)
    rotated = x * cos + tl.where(dims < HEAD_SIZE // 2, -partner, partner) * sin
    tl.store(queries + (tokens * NUM_HEADS + heads) * HEAD_SIZE + dims, rotated, is_inside & is_query)

    slot = tokens if slots is None else tl.load(slots + tokens, tokens < num_tokens, _NO_SLOT)
    is_stored = is_inside & (slot != _NO_SLOT) & (heads >= NUM_HEADS)
    page_heads = (slot // PAGE_SIZE).to(tl.int64) * NUM_KEY_HEADS + (heads - NUM_HEADS) % NUM_KEY_HEADS
    offsets = slot % PAGE_SIZE
    tl.store(keys + (page_heads * HEAD_SIZE + dims) * PAGE_SIZE + offsets, rotated, is_stored & ~is_value)
    tl.store(values + (page_heads * PAGE_SIZE + offsets) * VALUE_STRIDE + dims, loaded, is_stored & is_value)


def _draw(seed: int, dtype: torch.dtype, *size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(dtype)


def _trial(
    shape: AttentionShape, page_size: int, has_norms: bool, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    size = shape.key_size
    head_counts = [shape.num_heads, shape.num_key_heads, shape.num_key_heads]
    qkv = _draw(0, shape.dtype, _TRIAL_TOKENS, sum(head_counts), size)
    rotations = _draw(1, torch.float32, _TRIAL_TOKENS, size)
    norms = _draw(2, torch.float32, size), _draw(3, torch.float32, size)

    query, key, value = qkv.float().split(head_counts, 1)
    if has_norms:
        query = pointwise.rms_norm(query, norms[0], _TRIAL_EPSILON)[0]
        key = pointwise.rms_norm(key, norms[1], _TRIAL_EPSILON)[0]
    cos, sin = rotations[:, None].chunk(2, -1)
    query, key = (pointwise.rope(x, cos.repeat(1, 1, 2), sin) for x in (query, key))
    inputs = qkv.to(device), rotations.to(device)
    settings = (norms[0].to(device), norms[1].to(device)) if has_norms else None, _TRIAL_EPSILON
    if shape.is_quantized:
        yield from zip(_rotate(*inputs, *settings, shape.num_key_heads), (query, key, value), strict=True)
        return

    slots = [2 * page_size + 5, page_size - 1, NO_SLOT]
    shapes = page_shapes(page_size, shape.num_key_heads, size, size, False)
    expected = LayerCache(*(_draw(4, shape.stored_dtype, 3, *each) for each in shapes))
    layer = LayerCache(*(tensor.to(device, copy=True) for tensor in expected))
    TorchKVWriter(slots[:-1], page_size, torch.device("cpu")).write(expected, key[:-1], value[:-1])
    queries = rotate_and_store(*inputs, torch.tensor(slots, dtype=torch.int32).to(device), *settings, layer)
    yield queries, query
    yield layer.keys, expected.keys
    yield layer.values, expected.values
