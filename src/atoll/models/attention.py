"""Fused attention per packed row, behind transformers' attention interface.

The "mask" that a model builds and hands to its layers is a `RowMask`: the rows' lengths, not a square tensor.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from atoll.models.attention_tiles import ScoreSettings, TiledAttention, WholeRow
from atoll.models.packing import Packing, current_packing
from atoll.models.rematerialize import can_remake

IMPLEMENTATION = "atoll"
LONGEST_SQUARE = 512
"""With a window or a cap, and no dropout, a longer row goes in tiles, not as one square of scores."""


@dataclass(frozen=True)
class RowMask:
    packing: Packing
    window: int | None


@dataclass(frozen=True)
class HeadShare:
    """The heads that one rank of a tensor split holds. Its attention modules have this as `atoll_heads`."""

    queries: slice
    num_queries: int
    keys: slice
    num_keys: int


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: RowMask,
    scale: float | None,
    dropout: float = 0.0,
    softcap: float | None = None,
    share: HeadShare | None = None,
) -> Tensor:
    """Causal attention within each row. From (tokens, heads, head size) to (tokens, heads x head size)."""
    if mask.packing.attend:
        return mask.packing.attend(query, key, value, mask.window, scale, softcap)
    if share is not None and dropout > 0:
        # Only a call with all heads draws the masks that one process would, and leaves the generator where it would.
        output = attend(*_among_all_heads(query, key, value, share), mask, scale, dropout, softcap)
        return output.unflatten(1, (share.num_queries, -1))[:, share.queries].flatten(1).contiguous()
    packing = mask.packing
    lengths = mask.packing.lengths
    inputs = [query, key, value]
    if packing.spread is not None:
        inputs = [tensor.index_select(0, packing.spread) for tensor in inputs]
    if len(set(lengths)) == 1:
        batches = [[tensor.unflatten(0, (len(lengths), -1)) for tensor in inputs]]
    else:
        batches = [list(row) for row in zip(*(tensor[None].split(lengths, dim=1) for tensor in inputs), strict=True)]
    outputs = []
    for batch in batches:
        q, k, v = (tensor.transpose(1, 2) for tensor in batch)
        outputs.append(_attend_batch(q, k, v, mask.window, scale, dropout, softcap).transpose(1, 2).flatten(0, 1))
    # The fused kernel keeps its output for backward, so their concatenation need not be kept too.
    join = partial(_join, packing.collect)
    return can_remake(join(*outputs), join, *outputs)


def _among_all_heads(query: Tensor, key: Tensor, value: Tensor, share: HeadShare) -> tuple[Tensor, Tensor, Tensor]:
    def pad(tensor: Tensor, own: slice, total: int) -> Tensor:
        return F.pad(tensor, (0, 0, own.start, total - own.stop))

    queries = (share.queries, share.num_queries)
    keys = (share.keys, share.num_keys)
    if key.shape[1] != share.keys.stop - share.keys.start:
        keys = queries  # The model has already repeated them for each query.
    return pad(query, *queries), pad(key, *keys), pad(value, *keys)


def _join(collect: Tensor | None, *outputs: Tensor) -> Tensor:
    output = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1)
    return output if collect is None else output.index_select(0, collect)


def _attend_batch(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None, dropout: float, softcap: float | None
) -> Tensor:
    length = q.shape[2]
    groups = q.shape[1] // k.shape[1]
    window = min(window or length, length)
    if window == length and softcap is None:
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=groups > 1)
    if length > LONGEST_SQUARE and not dropout:
        way = WholeRow(ScoreSettings(window, scale or q.shape[-1] ** -0.5, softcap), length)
        rows = zip(*(x.to(v.dtype).transpose(1, 2) for x in (q, k, v)), strict=True)
        return torch.stack([TiledAttention.apply(way, *row) for row in rows]).transpose(1, 2)
    visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    k = k.repeat_interleave(groups, dim=1)
    v = v.repeat_interleave(groups, dim=1)
    if softcap is None:
        return F.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale)
    # No fused kernel caps the scores.
    scores = torch.tanh(q @ k.mT * ((scale or q.shape[-1] ** -0.5) / softcap)) * softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
    return F.dropout(weights.to(v.dtype), dropout) @ v


def _mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> RowMask:
    if use_vmap or (local_size is not None and local_size != getattr(config, "sliding_window", None)):
        raise NotImplementedError("its mask is neither causal nor a sliding window")
    return RowMask(current_packing(), local_size)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: RowMask, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has sinks or a position bias")
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = options.get("scaling")
    dropout = options.get("dropout", 0.0)
    softcap = options.get("softcap")
    share = getattr(module, "atoll_heads", None)
    return attend(q, k, v, attention_mask, scale, dropout, softcap, share).view(1, len(q), -1, v.shape[-1]), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
