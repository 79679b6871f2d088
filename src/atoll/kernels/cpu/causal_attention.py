"""Causal attention for training in fp32, on the kernel in `causal_attention.c`.

torch's CPU kernel takes keys in blocks of 512, and so computes most of the scores that the causal mask then hides.
"""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from atoll.kernels.cpu.library import Library, fields

_HEAD_SIZE_MULTIPLE = 32
_MIN_HEAD_SIZE = 64
"""Only toy models have smaller heads, and they would not win back the time to compile."""
_MAX_KEY_VALUES = 2**18
"""In one head of one sequence. Beyond it, a thread's copy of the keys leaves the cache, and torch is as fast."""


class _CHeads(ctypes.Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "token_stride head_stride")


class _CCausalAttention(ctypes.Structure):
    _fields_ = (
        fields(_CHeads, "query key value output d_output d_query d_key d_value")
        + fields(c_void_p, "log_sums lengths")
        + fields(c_int64, "num_sequences num_tokens longest num_query_heads num_key_heads head_size")
        + fields(c_float, "scale")
    )


def is_suited(query: Tensor, value: Tensor, lengths: list[int]) -> bool:
    head_size = query.shape[-1]
    has_usual_heads = head_size >= _MIN_HEAD_SIZE and head_size % _HEAD_SIZE_MULTIPLE == 0
    fits_cache = max(lengths) * head_size <= _MAX_KEY_VALUES
    return query.is_cpu and has_usual_heads and value.shape[-1] == head_size and fits_cache


class CausalAttention(torch.autograd.Function):
    """Within sequences that lie end to end, as (tokens, heads, head size)."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float, native: Library
    ) -> Tensor:
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[1], len(query))
        _call(native, "forward", lengths, scale, log_sums, query, key, value, output)
        ctx.save_for_backward(log_sums, query, key, value, output)
        ctx.lengths = lengths
        ctx.scale = scale
        ctx.native = native
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        log_sums, query, key, value, output = ctx.saved_tensors
        gradients = [query.new_empty(query.shape) for _ in range(3)]
        _call(ctx.native, "backward", ctx.lengths, ctx.scale, log_sums, query, key, value, output, d_output, *gradients)
        d_query, d_key, d_value = gradients
        if key.shape != query.shape:
            d_key, d_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (d_key, d_value))
        return d_query, d_key, d_value, None, None, None


def _call(native: Library, name: str, lengths: list[int], scale: float, log_sums: Tensor, *tensors: Tensor) -> None:
    """`tensors` are in the order of the structure's fields."""
    readable = [tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in tensors]
    num_tokens, num_query_heads, head_size = tensors[0].shape
    assert sum(lengths) == num_tokens and all(each.dtype == torch.float32 for each in readable)
    assert log_sums.is_contiguous() and all(len(each) == num_tokens for each in readable)
    c_lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    call = _CCausalAttention(
        *(_CHeads(tensor.data_ptr(), tensor.stride(0), tensor.stride(1)) for tensor in readable),
        log_sums=log_sums.data_ptr(),
        lengths=c_lengths.data_ptr(),
        num_sequences=len(lengths),
        num_tokens=num_tokens,
        longest=max(lengths),
        num_query_heads=num_query_heads,
        num_key_heads=tensors[1].shape[1],
        head_size=head_size,
        scale=scale,
    )
    native.call(name, call)
