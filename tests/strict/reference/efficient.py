"""The memory-efficient attention kernel, which also runs in float32 and on cards before sm_80.

Tensors are (batch, tokens, heads, head_dim). Packed sequences are a batch of one.
"""

import torch

from strict.memory import poison
from strict.reference.attention import attend, attend_backward, default_scale, is_aligned, sequences, window_bias
from strict.rules import check_bfloat16, require
from strict.settings import settings

_NO_MASK = 0
_CAUSAL_FROM_TOP_LEFT = 1
_LSE_ALIGNMENT = 32


def has_kernel(query, value):
    alignment = 8 if query.itemsize == 2 else 4 if settings().is_ampere_or_newer else 1
    return query.dtype != torch.float64 and query.shape[-1] % alignment == 0 and value.shape[-1] % alignment == 0


def _check(query, key, value, bias, query_starts, key_starts, dropout_p, mask_type, window_size):
    check_bfloat16(query.dtype)
    require(query.ndim == key.ndim == value.ndim == 4, "query, key and value must have 4 dimensions")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.shape[2] == key.shape[2] == value.shape[2], "query, key and value must have as many heads")
    require(all(each.stride(-1) == 1 for each in (query, key, value)), "last dimension must be contiguous")
    require(has_kernel(query, value), "cutlassF: no kernel found to launch!")
    require(bias is None or bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
    require(bias is None or is_aligned(bias), "attn_bias is not correctly aligned")
    require(not window_size or mask_type != _NO_MASK, "A window needs a causal mask")
    if query_starts is not None:
        require(query_starts.dtype == key_starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
        require(len(query) == 1, "cu_seqlen only supports batch_size=1")
    if dropout_p or (query_starts is not None and bias is not None):
        raise NotImplementedError("The strict device models neither dropout nor a bias on packed sequences.")


def _lse_shape(query, query_starts, max_queries):
    num_sequences, length = query.shape[:2] if query_starts is None else (len(query_starts) - 1, max_queries)
    return num_sequences, query.shape[2], length + -length % _LSE_ALIGNMENT


def _parts(query, key, query_starts, key_starts, max_queries, max_keys):
    """Yields the indices of each sequence's queries, keys and log-sum-exp."""
    found = sequences(query[0], key[0], query_starts, key_starts, max_queries, max_keys)
    for index, (queries, keys, _) in enumerate(found):
        if query_starts is None:
            yield ..., ..., (..., slice(query.shape[1]))
        else:
            yield (0, queries), (0, keys), (index, slice(None), slice(queries.stop - queries.start))


def _with_mask(bias, query, key, mask_type, window_size):
    if mask_type == _NO_MASK:
        return bias
    num_queries = query.shape[-2]
    num_keys = key.shape[-2]
    # `window_bias` aligns the last query with the last key, so from the top left it takes a square.
    size = max(num_queries, num_keys)
    shape = (size, size) if mask_type == _CAUSAL_FROM_TOP_LEFT else (num_queries, num_keys)
    mask = window_bias(*shape, True, window_size - 1 if window_size else None, None)[:num_queries, :num_keys]
    return mask if bias is None else mask + bias


def forward(
    query,
    key,
    value,
    bias,
    query_starts,
    key_starts,
    max_queries,
    max_keys,
    dropout_p,
    mask_type,
    compute_lse=False,
    *,
    scale=None,
    window_size=None,
):
    _check(query, key, value, bias, query_starts, key_starts, dropout_p, mask_type, window_size)
    output = poison(query.new_empty(*query.shape[:3], value.shape[3]))
    lse = query.new_full(_lse_shape(query, query_starts, max_queries), torch.inf, dtype=torch.float32)
    for queries, keys, rows in _parts(query, key, query_starts, key_starts, max_queries, max_keys):
        own = [each.transpose(-3, -2) for each in (query[queries], key[keys], value[keys])]
        own_bias = _with_mask(bias, *own[:2], mask_type, window_size)
        own_output, own_lse = attend(*own, own_bias, default_scale(query, scale))
        output[queries] = own_output.transpose(-3, -2)
        lse[rows] = own_lse.masked_fill(own_lse == torch.inf, 0)  # For a query that sees no key.
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    lengths = max_queries or query.shape[1], max_keys or key.shape[1]
    return output, lse if compute_lse else lse[..., :0], seed, offset, *lengths


def backward(
    output_gradient,
    query,
    key,
    value,
    bias,
    output,
    query_starts,
    key_starts,
    max_queries,
    max_keys,
    lse,
    dropout_p,
    seed,
    offset,
    mask_type,
    needs_bias_gradient,
    *,
    scale=None,
    num_splits_key=None,
    window_size=None,
    shared_storage_dqdkdv=False,
):
    _check(query, key, value, bias, query_starts, key_starts, dropout_p, mask_type, window_size)
    require(output.dtype == output_gradient.dtype == query.dtype, "query, out and grad_out must have the same dtype")
    is_as_written = lse.dtype == torch.float32 and lse.shape == _lse_shape(query, query_starts, max_queries)
    require(is_as_written and lse.stride(-1) == 1, "LSE is not correctly aligned")
    gradients = [poison(each.new_empty(each.shape)) for each in (query, key, value)]
    bias_gradient = bias.new_empty(bias.shape) if needs_bias_gradient and bias is not None else None
    for queries, keys, rows in _parts(query, key, query_starts, key_starts, max_queries, max_keys):
        own = output_gradient[queries], query[queries], key[keys], value[keys], output[queries]
        own = [each.transpose(-3, -2) for each in own]
        own_bias = _with_mask(bias, *own[1:3], mask_type, window_size)
        *own_gradients, score_gradient = attend_backward(*own, lse[rows], own_bias, default_scale(query, scale))
        for gradient, own_gradient, index in zip(gradients, own_gradients, (queries, keys, keys), strict=True):
            gradient[index] = own_gradient.transpose(-3, -2)
        if bias_gradient is not None:
            bias_gradient.copy_(score_gradient)
    return *gradients, bias_gradient


FORMULAS = {"_efficient_attention_forward": forward, "_efficient_attention_backward": backward}
