"""Causal attention within packed sequences, by torch's `scaled_dot_product_attention` wherever that can do it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.reference.tiled_attention import ScoreSettings, TiledAttention, WholeSequence

MAX_UNTILED_LENGTH = 512
"""With a window or a soft cap, and no dropout, a longer sequence goes in tiles, not as one square of scores."""


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    window: int | None,
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> list[Tensor]:
    inputs = query, key, value
    if len(set(lengths)) == 1:
        batches = [tuple(tensor.unflatten(0, (len(lengths), -1)) for tensor in inputs)]
    else:
        batches = list(zip(*(tensor[None].split(lengths, dim=1) for tensor in inputs), strict=True))
    outputs = []
    for batch in batches:
        q, k, v = (tensor.transpose(1, 2) for tensor in batch)
        outputs.append(_attend_batch(q, k, v, window, scale, dropout, softcap).transpose(1, 2).flatten(0, 1))
    return outputs


def _attend_batch(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None, dropout: float, softcap: float | None
) -> Tensor:
    """Tensors are (sequences, heads, tokens, head size)."""
    length = q.shape[2]
    groups = q.shape[1] // k.shape[1]
    window = min(window or length, length)
    if window == length and softcap is None:
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=groups > 1)
    if length > MAX_UNTILED_LENGTH and not dropout:
        kernel = WholeSequence(ScoreSettings(window, scale or q.shape[-1] ** -0.5, softcap), length)
        sequences = zip(*(x.to(v.dtype).transpose(1, 2) for x in (q, k, v)), strict=True)
        return torch.stack([TiledAttention.apply(kernel, *sequence) for sequence in sequences]).transpose(1, 2)
    visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    k = k.repeat_interleave(groups, dim=1)
    v = v.repeat_interleave(groups, dim=1)
    if softcap is None:
        return F.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale)
    # No fused kernel caps the scores.
    scores = torch.tanh(q @ k.mT * ((scale or q.shape[-1] ** -0.5) / softcap)) * softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
    return F.dropout(weights.to(v.dtype), dropout) @ v
