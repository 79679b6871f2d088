"""Compares a build of training's attention kernel with torch's attention in float64."""

import torch

from atoll.kernels.cpu.causal_attention import CausalAttention
from atoll.kernels.reference.packed_attention import packed_attention

NUM_QUERY_HEADS = 4


def random_heads(num_tokens, num_key_heads, head_size):
    """Queries, keys and values as views of one projection's output, and a gradient for the result."""
    counts = [NUM_QUERY_HEADS, num_key_heads, num_key_heads, NUM_QUERY_HEADS]
    joined = torch.randn(num_tokens, sum(counts), head_size, generator=torch.Generator().manual_seed(0))
    return joined.split(counts, dim=1)


def outputs_and_gradients(attend, query, key, value, d_output):
    inputs = [each.detach().requires_grad_() for each in (query, key, value)]
    output = attend(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, d_output)


def check_causal_attention(native, lengths, num_key_heads, head_size):
    heads = random_heads(sum(lengths), num_key_heads, head_size)
    ours = outputs_and_gradients(lambda *qkv: CausalAttention.apply(*qkv, lengths, 0.3, native), *heads)
    expected = outputs_and_gradients(
        lambda *qkv: torch.cat(packed_attention(*qkv, lengths, None, 0.3, 0.0, None)),
        *(each.double() for each in heads),
    )
    for got, wanted in zip(ours, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-4)
