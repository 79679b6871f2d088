# mypy: allow-untyped-defs
"""A matmul with int8 weights and floating-point inputs, in Triton. It widens the weights as it reads them.

torch's `_int_mm` needs int8 inputs, which take a dozen launches to make, and its `_weight_int8pack_mm` uses no tensor
cores on CUDA. torch.compile would write the widened weights to memory.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.cuda.checks import KernelChecks, empty_output

INPUT_MULTIPLE = 16
"""A row of weights is padded to this many, so that every row is aligned for wide loads."""


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    num_warps: int = 4
    num_stages: int = 4


# Few tokens are bound by reading the weights, so their tile has few outputs, which spreads it over the whole GPU.
_TILES = (_Tile(16, 32, 256), _Tile(64, 32, 128), _Tile(128, 128, 64, num_warps=8, num_stages=3))
_FLOAT32_TILES = (_Tile(16, 32, 32),)


def int8_matmul(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T * scales + bias`. `scales` is fp32, and all are contiguous."""
    num_tokens, num_inputs = x.shape
    out = empty_output((num_tokens, len(weight)), x.dtype, x.device)
    tiles = _tiles_for(x.dtype)
    tile = next((tile for tile in tiles if num_tokens <= 2 * tile.tokens), tiles[-1])
    _int8_matmul[triton.cdiv(num_tokens, tile.tokens), triton.cdiv(len(weight), tile.outputs)](
        x,
        weight,
        scales,
        out if bias is None else bias,
        out,
        num_tokens,
        len(weight),
        num_inputs,
        weight.shape[1],
        int(bias is not None),
        TOKENS=tile.tokens,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def int8_matmul_passes(
    checks: KernelChecks, num_outputs: int, num_inputs: int, dtype: torch.dtype, device: torch.device
) -> bool:
    sizes = _specialized_alike(num_outputs, 80), _specialized_alike(num_inputs, 272)
    return checks.passes("int8_matmul", sizes, dtype, partial(_trial, *sizes, dtype, device))


@triton.jit(do_not_specialize=["num_tokens", "has_bias"], do_not_specialize_on_alignment=["scales", "bias"])
def _int8_matmul(
    x,
    weight,
    scales,
    bias,
    out,
    num_tokens,
    num_outputs,
    num_inputs,
    padded_inputs,
    has_bias,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """The weights are the left operand, which tensor cores take from registers, where they are widened."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_token = tokens < num_tokens
    is_output = outputs < num_outputs
    columns = tl.arange(0, INPUTS)
    x_tile = x + tokens[None, :] * num_inputs + columns[:, None]
    weight_tile = weight + outputs[:, None] * padded_inputs + columns[None, :]
    sums = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
    for first in range(0, num_inputs, INPUTS):
        inputs = tl.load(x_tile + first, is_token[None, :] & (columns + first < num_inputs)[:, None], 0.0)
        weights = tl.load(weight_tile + first, is_output[:, None] & (columns + first < padded_inputs)[None, :], 0)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    sums *= tl.load(scales + outputs, is_output, 0.0)[:, None]
    if has_bias != 0:
        sums += tl.load(bias + outputs, is_output, 0.0).to(tl.float32)[:, None]
    tl.store(out + tokens[None, :] * num_outputs + outputs[:, None], sums, is_token[None, :] & is_output[:, None])


def _tiles_for(dtype: torch.dtype) -> tuple[_Tile, ...]:
    return _FLOAT32_TILES if dtype == torch.float32 else _TILES


def _specialized_alike(size: int, multiple_of_16: int) -> int:
    """A trial's size that gets the same binary. Triton tells apart 1, the multiples of 16, and all the rest."""
    if size == 1:
        return size
    return multiple_of_16 + 3 if size % 16 else multiple_of_16


def _trial(
    num_outputs: int, num_inputs: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    padded_inputs = num_inputs + -num_inputs % INPUT_MULTIPLE
    weight = torch.randint(-127, 128, (num_outputs, padded_inputs), generator=generator, dtype=torch.int8)
    scales = torch.rand(num_outputs, generator=generator) / 1000
    bias = torch.randn(num_outputs, generator=generator).to(dtype)
    for tile in _tiles_for(dtype):
        x = torch.randn(tile.tokens + 1, num_inputs, generator=generator).to(dtype)
        expected = x.float() @ weight[:, :num_inputs].float().T * scales + bias
        yield int8_matmul(x.to(device), weight.to(device), scales.to(device), bias.to(device)), expected
