"""`scaled_dot_product_attention`, which takes the flash, the memory-efficient or the math kernel by CUDA's rules.

cuDNN's kernel is left out. Tensors are (batch, heads, tokens, head_dim).
"""

import torch
from torch.nn import functional as F

from strict.reference import efficient
from strict.reference.attention import flash_backward, flash_forward, is_aligned
from strict.rules import check_bfloat16
from strict.settings import settings

aten = torch.ops.aten
_HALF_TYPES = (torch.float16, torch.bfloat16)
_BIAS_ALIGNMENT = 8


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    if _can_be_fused(query, key, value, dropout_p) and not (is_causal and attn_mask is not None):
        check_bfloat16(query.dtype)
        same_heads = query.shape[1] == key.shape[1]
        if attn_mask is None and (same_heads or enable_gqa) and _suits_flash(query, key, value, is_causal):
            return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
        if same_heads and efficient.has_kernel(query, value) and torch.backends.cuda.mem_efficient_sdp_enabled():
            bias = None if attn_mask is None else _as_bias(attn_mask, query, key)
            attention = aten._scaled_dot_product_efficient_attention
            return attention(query, key, value, bias, True, 0.0, is_causal, scale=scale)[0]
    math = aten.scaled_dot_product_attention.default.decompose
    return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _can_be_fused(query, key, value, dropout_p):
    if settings().kind != "cuda" or dropout_p:
        return False
    return all(
        each.ndim == 4
        and each.numel()
        and len(each) == len(query)
        and each.stride(-1) == 1
        and each.dtype == query.dtype
        for each in (query, key, value)
    )


def _suits_flash(query, key, value, is_causal):
    # The flash kernel aligns a causal mask with the last key, and SDPA with the first.
    if is_causal and query.shape[2] != key.shape[2]:
        return False
    has_kernel = (
        settings().is_ampere_or_newer and query.dtype in _HALF_TYPES and torch.backends.cuda.flash_sdp_enabled()
    )
    head_dim = query.shape[-1]
    suits_heads = head_dim == value.shape[-1] and head_dim <= 256 and head_dim % 8 == 0
    return has_kernel and suits_heads and all(map(is_aligned, (query, key, value)))


def _as_bias(mask, query, key):
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    num_keys = mask.shape[-1]
    if not is_aligned(mask):
        mask = F.pad(mask, (0, -num_keys % _BIAS_ALIGNMENT))[..., :num_keys]
    return mask.expand(*query.shape[:3], key.shape[2])


def _swap_heads_and_tokens(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def _flash_forward(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    lengths = query.shape[2], key.shape[2]
    inputs = _swap_heads_and_tokens(query, key, value)
    output, lse, *rest = flash_forward(*inputs, None, None, *lengths, dropout_p, is_causal, False, scale=scale)
    return output.transpose(1, 2), lse, None, None, *lengths, *rest


def _flash_backward(output_gradient, query, key, value, output, *rest, scale=None):
    inputs = _swap_heads_and_tokens(output_gradient, query, key, value, output)
    return tuple(_swap_heads_and_tokens(*flash_backward(*inputs, *rest, scale=scale)))


def _efficient_forward(query, key, value, bias, compute_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    inputs = _swap_heads_and_tokens(query, key, value)
    output, lse, seed, offset, *_ = efficient.forward(
        *inputs, bias, None, None, None, None, dropout_p, int(is_causal), compute_lse, scale=scale
    )
    return output.transpose(1, 2), lse, seed, offset


def _efficient_backward(
    output_gradient,
    query,
    key,
    value,
    bias,
    output,
    lse,
    seed,
    offset,
    dropout_p,
    needed,
    is_causal=False,
    *,
    scale=None,
):
    *inputs, output = _swap_heads_and_tokens(output_gradient, query, key, value, output)
    sequences = None, None, query.shape[2], key.shape[2]
    *gradients, bias_gradient = efficient.backward(
        *inputs, bias, output, *sequences, lse, dropout_p, seed, offset, int(is_causal), needed[3], scale=scale
    )
    return *_swap_heads_and_tokens(*gradients), bias_gradient


FORMULAS = {
    "_scaled_dot_product_flash_attention": _flash_forward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
