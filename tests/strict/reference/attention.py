"""FlashAttention 2, as `torch.nn.attention.varlen.varlen_attn` calls it.

Its tensors are (tokens, heads, head_dim) for packed sequences, or (batch, tokens, heads, head_dim) for a batch.
"""

import torch

from strict.memory import poison
from strict.rules import require
from strict.settings import settings

_MAX_HEAD_DIM = 256
_ALIGNMENT = 8
"""In elements: the kernel loads 16 bytes at a time."""


def _scores(query, key, bias, scale):
    keys = key.float().repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    scores = query.float() @ keys.mT * scale
    return keys, scores if bias is None else scores + bias


def attend(query, key, value, bias, scale):
    """The output and the log-sum-exp, of tensors that end in (heads, tokens, head_dim)."""
    _, scores = _scores(query, key, bias, scale)
    lse = scores.logsumexp(-1)
    # The kernel gives a query that sees no key a zero output, and a log-sum-exp of plus infinity.
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    # The probabilities are rounded for the second matmul.
    probabilities = (scores - lse[..., None]).exp().to(query.dtype).float()
    return probabilities @ value.float().repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3), lse


def attend_backward(output_gradient, query, key, value, output, lse, bias, scale):
    """Gradients of the query, key, value and bias. `output` and `lse` may be those over more keys than these."""
    group_size = query.shape[-3] // key.shape[-3]
    keys, scores = _scores(query, key, bias, scale)
    output_gradient = output_gradient.float()
    probabilities = (scores - lse[..., None]).exp()
    probability_gradient = output_gradient @ value.float().repeat_interleave(group_size, dim=-3).mT
    score_gradient = probabilities * (probability_gradient - (output_gradient * output.float()).sum(-1, keepdim=True))
    score_gradient = score_gradient.to(query.dtype).float()
    key_gradient = score_gradient.mT @ query.float() * scale
    value_gradient = probabilities.to(query.dtype).float().mT @ output_gradient
    summed = [each.to(query.dtype).unflatten(-3, (-1, group_size)).sum(-3) for each in (key_gradient, value_gradient)]
    return score_gradient @ keys * scale, *summed, score_gradient


def default_scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def window_bias(num_queries, num_keys, is_causal, left, right):
    """The last query is aligned with the last key."""
    right = 0 if is_causal else right
    distance = torch.arange(num_keys) - torch.arange(num_keys - num_queries, num_keys)[:, None]
    bias = torch.zeros(num_queries, num_keys)
    if left is not None and left >= 0:
        bias.masked_fill_(distance < -left, -torch.inf)
    if right is not None and right >= 0:
        bias.masked_fill_(distance > right, -torch.inf)
    return bias


def _check(query, key, value, query_starts, key_starts, dropout_p):
    require(settings().is_ampere_or_newer, "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require((query_starts is None) == (key_starts is None), "cu_seqlens_q and cu_seqlens_k must be given together")
    require(query.ndim == key.ndim == (4 if query_starts is None else 3), "query and key have the wrong shape")
    require(key.shape == value.shape and key.shape[-1] == query.shape[-1], "key and value have the wrong shape")
    require(query.shape[-1] <= _MAX_HEAD_DIM, "FlashAttention only supports head dimension at most 256")
    require(query.shape[-1] % _ALIGNMENT == 0, "head_size must be a multiple of 8")
    require(query.shape[-2] % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    for tensor in (query, key, value):
        require(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        require(is_aligned(tensor), "CUDA error: misaligned address. FlashAttention needs rows aligned to 16 bytes.")
    if query_starts is not None:
        require(query_starts.dtype == key_starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
        require(query_starts.is_contiguous() and key_starts.is_contiguous(), "cu_seqlens must be contiguous")
        require(query_starts.shape == key_starts.shape, "cu_seqlens_q and cu_seqlens_k must have the same shape")
        require(len(query_starts) > 1, "batch size must be positive")
    if dropout_p:
        raise NotImplementedError("The strict device does not model dropout in FlashAttention.")


def is_aligned(tensor):
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return all(offset % _ALIGNMENT == 0 for offset in (tensor.storage_offset(), *strides))


def sequences(query, key, query_starts, key_starts, max_queries, max_keys, keys_used=None):
    """Yields the indices of each sequence's queries, keys and log-sum-exp."""
    if query.is_meta:
        return
    if query_starts is None:
        yield ..., ..., ...
        return
    query_starts = query_starts.tolist()
    key_starts = key_starts.tolist()
    for index in range(len(query_starts) - 1):
        queries = slice(query_starts[index], query_starts[index + 1])
        key_stop = key_starts[index + 1] if keys_used is None else key_starts[index] + int(keys_used[index])
        keys = slice(key_starts[index], key_stop)
        # A card would not report these. It would read other memory, or leave rows unwritten.
        is_inside = 0 <= queries.start <= queries.stop <= len(query) and 0 <= keys.start <= keys.stop <= len(key)
        require(is_inside, "CUDA error: an illegal memory access was encountered. cu_seqlens points outside a tensor.")
        fits = queries.stop - queries.start <= max_queries and keys.stop - keys.start <= max_keys
        require(fits, "Attention was given a sequence that is longer than max_q or max_k.")
        yield queries, keys, (slice(None), queries)


def _heads_first(tensor):
    return tensor.transpose(-3, -2)


def _lse_shape(query):
    return _heads_first(query).shape[:-1]


def flash_forward(
    query,
    key,
    value,
    query_starts,
    key_starts,
    max_queries,
    max_keys,
    dropout_p,
    is_causal,
    return_debug_mask,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    seqused_k=None,
    alibi_slopes=None,
    block_table=None,
    num_splits=None,
):
    if alibi_slopes is not None or block_table is not None:
        raise NotImplementedError("The strict device models neither ALiBi nor block_table, which torch 2.11 lacks.")
    _check(query, key, value, query_starts, key_starts, dropout_p)
    output = poison(torch.empty_like(query))
    lse = poison(query.new_empty(_lse_shape(query), dtype=torch.float32))
    for queries, keys, rows in sequences(query, key, query_starts, key_starts, max_queries, max_keys, seqused_k):
        own = [_heads_first(each) for each in (query[queries], key[keys], value[keys])]
        bias = window_bias(own[0].shape[-2], own[1].shape[-2], is_causal, window_size_left, window_size_right)
        own_output, lse[rows] = attend(*own, bias, default_scale(query, scale))
        output[queries] = _heads_first(own_output)
    random_state = query.new_zeros(2, dtype=torch.uint64)
    return output, lse, random_state, query.new_zeros((), dtype=torch.uint64), query.new_empty(0)


def flash_backward(
    output_gradient,
    query,
    key,
    value,
    output,
    lse,
    query_starts,
    key_starts,
    max_queries,
    max_keys,
    dropout_p,
    is_causal,
    random_state,
    unused,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    _check(query, key, value, query_starts, key_starts, dropout_p)
    require(output.dtype == output_gradient.dtype == query.dtype, "query, out and dout must have the same dtype")
    require(output.shape == output_gradient.shape == query.shape, "query, out and dout must have the same shape")
    # The kernel takes only its address.
    is_as_written = lse.dtype == torch.float32 and lse.shape == _lse_shape(query) and lse.is_contiguous()
    require(is_as_written, "FlashAttention reads logsumexp as a contiguous float32 tensor of (heads, tokens).")
    gradients = [poison(torch.empty_like(each)) for each in (query, key, value)]
    for queries, keys, rows in sequences(query, key, query_starts, key_starts, max_queries, max_keys):
        own = output_gradient[queries], query[queries], key[keys], value[keys], output[queries]
        own = [_heads_first(each) for each in own]
        bias = window_bias(own[1].shape[-2], own[2].shape[-2], is_causal, window_size_left, window_size_right)
        own_gradients = attend_backward(*own, lse[rows], bias, default_scale(query, scale))
        for gradient, own_gradient, index in zip(gradients, own_gradients, (queries, keys, keys), strict=False):
            gradient[index] = _heads_first(own_gradient)
    return tuple(gradients)


FORMULAS = {"_flash_attention_forward": flash_forward, "_flash_attention_backward": flash_backward}
