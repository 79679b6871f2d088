"""Attention within packed sequences, registered with transformers' attention interface.

The "mask" that a model builds and hands to its layers is a `PackedMask`: the sequences' lengths, not a square tensor.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from atoll.kernels.base import Backend
from atoll.kernels.select import select_backend
from atoll.models.packing import Packing, current_packing
from atoll.models.rematerialize import rematerializable

IMPLEMENTATION = "atoll"
current_backend: ContextVar[Backend | None] = ContextVar("current_backend", default=None)
"""The backend of the forward pass that this thread is running. Masks take it to the attention layers."""
_default_backend = cache(select_backend)


@dataclass(frozen=True)
class PackedMask:
    packing: Packing
    window: int | None
    backend: Backend | None = None
    """With None, the default backend of the tensors' device runs the attention."""


@dataclass(frozen=True)
class HeadShare:
    """The heads that one tensor-parallel rank holds. Its attention modules have this as `atoll_heads`."""

    queries: slice
    num_queries: int
    keys: slice
    num_keys: int


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    scale: float | None,
    dropout: float = 0.0,
    softcap: float | None = None,
    share: HeadShare | None = None,
) -> Tensor:
    """Causal attention within each sequence. From (tokens, heads, head size) to (tokens, heads x head size)."""
    if mask.packing.attend:
        return mask.packing.attend(query, key, value, mask.window, scale, softcap)
    if share is not None and dropout > 0:
        # Only a call with all heads draws the dropout masks that a single rank would, and advances the RNG alike.
        output = attend(*_pad_to_all_heads(query, key, value, share), mask, scale, dropout, softcap)
        return output.unflatten(1, (share.num_queries, -1))[:, share.queries].flatten(1).contiguous()
    packing = mask.packing
    backend = mask.backend or _default_backend(value.device, value.dtype)
    if packing.spread is not None:
        query, key, value = (backend.select_rows(tensor, packing.spread) for tensor in (query, key, value))
    outputs = backend.packed_attention(query, key, value, packing.sequences, mask.window, scale, dropout, softcap)
    # The fused kernel keeps its output for backward, so their concatenation need not be kept too.
    join = partial(_join, packing.collect)
    return rematerializable(join(*outputs), join, *outputs)


def _pad_to_all_heads(query: Tensor, key: Tensor, value: Tensor, share: HeadShare) -> tuple[Tensor, Tensor, Tensor]:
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


def _mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> PackedMask:
    if use_vmap or (local_size is not None and local_size != getattr(config, "sliding_window", None)):
        raise NotImplementedError("its mask is neither causal nor a sliding window")
    return PackedMask(current_packing(), local_size, current_backend.get())


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: PackedMask, **options: Any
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
