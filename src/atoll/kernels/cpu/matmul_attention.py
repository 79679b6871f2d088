"""Causal attention for training, by batched bf16 matmuls.

Without AMX, torch's fused CPU kernel reaches only a fraction of oneDNN's bf16 speed. The scores stay in fp32, since
in some models they are too large for bf16 to tell apart. Backward computes them again, a tile of queries at a time.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_TILE_TOKENS = 256
_PADDING_TOKENS = 32
"""oneDNN compiles a kernel for each new shape. Padding comes after a sequence, where no real query looks."""
_MIN_HEAD_SIZE = 32
_MAX_SCORES = 1 << 22
"""The most that exist at once, however long a sequence is. In backward each takes up to 12 bytes, which memory plans
do not count, so they must stay within the room that the logits have left free."""


def is_suited(query: Tensor, key: Tensor, lengths: list[int]) -> bool:
    """Whether it is faster than torch's kernel, and stays within its memory."""
    is_faster = query.is_cpu and query.shape[-1] >= _MIN_HEAD_SIZE and _has_bfloat16_without_amx()
    return is_faster and _key_heads_at_once(query, key, max(lengths)) > 0


@cache
def _has_bfloat16_without_amx() -> bool:
    has_bfloat16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return has_bfloat16 and not torch.cpu._is_amx_tile_supported()


class MatmulAttention(torch.autograd.Function):
    """Within sequences that lie end to end, as (tokens, heads, head size)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.lengths = lengths
        ctx.scale = scale
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for q, k, v, out in _parts((query, key, value, output), lengths):
            keys = _heads_first(k)
            values = _heads_first(v)
            for tile, _, weights in _tiles(q, keys, scale):
                _store(out[tile], torch.bmm(weights, values[:, : weights.shape[2]]))
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [each.new_empty(each.shape) for each in inputs]
        for q, k, v, d_out, dq, dk, dv in _parts((*inputs, d_output, *gradients), ctx.lengths):
            keys = _heads_first(k)
            values = _heads_first(v)
            d_keys = d_values = None
            for tile, queries, weights in _tiles(q, keys, ctx.scale):
                num_keys = weights.shape[2]
                d_tile = _heads_first(d_out[tile]).view(len(keys), -1, d_out.shape[2])
                d_weights = torch.bmm(d_tile, values[:, :num_keys].mT)
                d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
                _store(dq[tile], torch.bmm(d_scores, keys[:, :num_keys]))
                d_keys = _add_to_first_tokens(d_keys, torch.bmm(d_scores.mT, queries))
                d_values = _add_to_first_tokens(d_values, torch.bmm(weights.mT, d_tile))
            assert d_keys is not None and d_values is not None
            _store(dk, d_keys)
            _store(dv, d_values)
        d_query, d_key, d_value = gradients
        return d_query.mul_(ctx.scale), d_key.mul_(ctx.scale), d_value, None, None


def _key_heads_at_once(query: Tensor, key: Tensor, length: int) -> int:
    scores_per_head = min(length, _TILE_TOKENS) * length
    return _MAX_SCORES // (scores_per_head * query.shape[1] // key.shape[1])


def _parts(tensors: Sequence[Tensor], lengths: list[int]) -> Iterator[Sequence[Tensor]]:
    """Views of one sequence and some of its heads. The first two tensors are the queries and the keys."""
    query, key = tensors[:2]
    for sequence in zip(*(each.split(lengths) for each in tensors), strict=True):
        at_once = _key_heads_at_once(query, key, len(sequence[0]))
        yield from zip(*(each.split(at_once * each.shape[1] // key.shape[1], 1) for each in sequence), strict=True)


def _tiles(query: Tensor, keys: Tensor, scale: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """From the last tile to the first: its tokens, and for each key head its queries and their attention weights."""
    wide_keys = keys.float().mul(scale).mT
    for start in reversed(range(0, len(query), _TILE_TOKENS)):
        tile = slice(start, start + _TILE_TOKENS)
        by_head = _heads_first(query[tile])
        size = by_head.shape[1]
        queries = by_head.view(len(keys), -1, query.shape[2])
        with torch.autocast("cpu", enabled=False):
            scores = torch.bmm(queries.float(), wide_keys[..., : start + size])
        scores.view(-1, size, start + size)[..., start:].add_(_causal_mask()[:size, :size])
        yield tile, queries, torch.softmax(scores, -1, out=scores).to(keys.dtype)


@cache
def _causal_mask() -> Tensor:
    with torch.inference_mode(False):
        return torch.full((_TILE_TOKENS, _TILE_TOKENS), -torch.inf, device="cpu").triu_(1)


def _heads_first(x: Tensor) -> Tensor:
    """A padded copy, as (heads, tokens, head size)."""
    padded = x.new_zeros(x.shape[1], len(x) + -len(x) % _PADDING_TOKENS, x.shape[2])
    padded[:, : len(x)] = x.transpose(0, 1)
    return padded


def _store(target: Tensor, heads_first: Tensor) -> None:
    target.copy_(heads_first.view(target.shape[1], -1, target.shape[2])[:, : len(target)].transpose(0, 1))


def _add_to_first_tokens(total: Tensor | None, term: Tensor) -> Tensor:
    if total is None:
        return term
    total = total.float()
    total[:, : term.shape[1]] += term
    return total
