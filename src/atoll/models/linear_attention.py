"""MiniMax's linear attention within packed sequences: S = decay x S + key x value, and the output is query x S."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.models.packing import Packing, current_packing

_BLOCK_TOKENS = 64
_MAX_LOG_DECAY = 50.0
"""Beyond this the decay is 0. Smaller factors would become denormal numbers, which a CPU multiplies slowly."""


def linear_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == "MiniMaxLightningAttention"]


def use_packed_states(model: nn.Module, packed: bool = True) -> None:
    for layer in linear_layers(model):
        layer.forward = partial(_forward if packed else type(layer).forward, layer)


def decay(rates: Tensor, steps: Tensor | int) -> Tensor:
    """What is left of a state after so many tokens."""
    exponent = rates * steps
    return torch.exp(-exponent).masked_fill(exponent > _MAX_LOG_DECAY, 0)


def recur(query: Tensor, key: Tensor, value: Tensor, rates: Tensor, packing: Packing) -> Tensor:
    """From (tokens, heads, head size) to (tokens, heads x head size). `rates` is (heads, 1, 1)."""
    if packing.recur:
        return packing.recur(query, key, value, rates)
    inputs = [x if packing.spread is None else x.index_select(0, packing.spread) for x in (query, key, value)]
    output = torch.cat([output for output, _ in linear_attention_from_zero(inputs, rates, packing.lengths)]).flatten(1)
    return output if packing.collect is None else output.index_select(0, packing.collect)


def linear_attention_from_zero(
    inputs: Sequence[Tensor], rates: Tensor, lengths: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    """For each run of queries, keys and values, as if nothing came before it: its outputs and its last state."""
    positions = torch.arange(_BLOCK_TOKENS, device=rates.device)[:, None]
    pair_decay = decay(rates, (positions - positions.T).clamp(min=0)).tril()
    query_decay = decay(rates, positions + 1)
    key_decay = decay(rates, _BLOCK_TOKENS - 1 - positions)
    block_decay = decay(rates, _BLOCK_TOKENS)
    results = []
    for run in zip(*(x.split(list(lengths)) for x in inputs), strict=True):
        # Padding goes in front, so that the last block ends with the run. Each is (blocks, heads, tokens, size).
        padding = -len(run[0]) % _BLOCK_TOKENS
        q, k, v = (F.pad(x, (0, 0, 0, 0, padding, 0)).unflatten(0, (-1, _BLOCK_TOKENS)).transpose(1, 2) for x in run)
        states = [rates.new_zeros(q.shape[1], k.shape[-1], v.shape[-1])]
        for added in (k * key_decay).mT @ v:
            states.append(states[-1] * block_decay + added)
        output = (q @ k.mT * pair_decay) @ v + (q * query_decay) @ torch.stack(states)[:-1]
        results.append((output.transpose(1, 2).flatten(0, 1)[padding:], states[-1]))
    return results


def _forward(layer: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    qkv = layer.act_fn(layer.qkv_proj(hidden_states))[0].unflatten(1, (layer.num_attention_heads, -1))
    query, key, value = qkv.chunk(3, -1)
    attended = recur(query, key, value, layer.slope_rate.float(), current_packing())[None]
    return layer.out_proj(layer.output_gate(hidden_states).sigmoid() * layer.norm(attended)), None
