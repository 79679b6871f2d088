"""Checks of the C matmuls on quantized weights against float64. Every compiler and instruction set runs them."""

import torch
from quantized import random_blocks

from atoll.kernels.quantized.block_types import BLOCK_TYPES

WIDTHS_OF_CODES = ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL"]
"""Block types with codes of each width."""
_LEVEL_ERROR = {"NF4": 0.5 / 127, "FP8": 0.5 / 127}
"""Of a block's largest weight, for the types whose levels the kernels round to int8."""


def served(backend, weight, bias=None):
    return backend.quantized_inference_linear(weight, bias, torch.Tensor.contiguous)


def group_maxima(x, size=32):
    """For each value, the largest size in its group."""
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    return padded.amax(-1, keepdim=True).expand_as(padded).flatten(-2)[..., : x.shape[-1]]


def rounded_inputs(x):
    """Each 256 values are scaled to at most 127. Each 32 then take the least power of two that keeps them in int8."""
    most = group_maxima(x.float(), 256).clamp(min=1e-36)
    scaled = (x.float() * torch.tensor(127.0).div(most)).double()
    steps = 2 ** ((group_maxima(scaled).clamp(min=1e-300) / 127.5).log2().floor() + 1)
    return (scaled / steps).round() * steps * most / 127


def assert_forward(result, x, weight, bias=0):
    """Given the rounded inputs, all that may differ is the rounding of floats, and that of the weights' levels."""
    values = weight.dequantize().double()
    inputs = rounded_inputs(x)
    slack = 2e-6 + _LEVEL_ERROR.get(weight.block_type.name, 0)
    sizes = group_maxima(values, weight.block_type.size)
    if weight.block_type.name == "NF4":  # Random codes need not include the largest level.
        sizes = weight.block_type.unpack(weight.blocks.reshape(-1, 36)).scales.expand(-1, 1, 64).reshape(values.shape)
    wanted = inputs @ values.T + bias
    bound = slack * inputs.abs() @ sizes.double().T + torch.finfo(result.dtype).eps * wanted.abs()
    assert ((result - wanted).abs() <= bound).all()


def assert_backward(result, dy, weights):
    """Each weight may be off by half a step of int8, for a scale that 32 weights of its column share."""
    wanted = bound = 0
    for weight, part in zip(weights, dy.split([len(weight) for weight in weights], -1), strict=True):
        values = weight.dequantize().double()
        inputs = rounded_inputs(part)
        errors = _LEVEL_ERROR.get(weight.block_type.name, 0) * 1.5 * group_maxima(values, weight.block_type.size)
        errors += 0.51 / 127 * group_maxima(values.T).T + 1e-6 * values.abs().max()
        wanted = wanted + inputs @ values
        bound = bound + inputs.abs() @ errors
    assert ((result - wanted).abs() <= bound + torch.finfo(result.dtype).eps * wanted.abs()).all()
    assert (result - wanted).norm() < 0.025 * wanted.norm()


def inputs_with_outliers(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(1.5).exp()


def check_block_type(backend, name):
    """Rows of several chunks and an incomplete one, an incomplete panel, and tiles of every height."""
    block_type = BLOCK_TYPES[name]
    torch.manual_seed(0)
    weight = random_blocks(block_type, 37, 512 if block_type.size == 256 else 256 + 3 * block_type.size)
    bias = torch.randn(37)
    x = inputs_with_outliers(13, weight.shape[1])
    linear = served(backend, weight, bias)
    result = linear(x)
    assert_forward(result, x, weight, bias)
    for rows in range(1, 7):
        torch.set_num_threads(1 + rows % 2)
        assert torch.equal(linear(x[-rows:]), result[-rows:])
    dy = inputs_with_outliers(7, 37)
    assert_backward(backend.quantized_input_gradient(dy, [weight]), dy, [weight])


def check_largest_sums(backend, name):
    """All codes and inputs at an end of their range, where a sum in 16 bits would overflow."""
    block_type = BLOCK_TYPES[name]
    weight = random_blocks(block_type, 2, 256)
    blocks = weight.blocks.view(2, -1, block_type.num_bytes)
    codes = {"Q6_K": slice(0, 192), "Q4_K": slice(16, None)}.get(name, slice(2, None))
    blocks[0, :, codes], blocks[1, :, codes] = (127, 128) if name == "Q8_0" else (255, 0)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 256)
    for rows in (x, x[1:]):
        assert_forward(served(backend, weight)(rows), rows, weight)


def check_bfloat16(backend):
    torch.manual_seed(0)
    weight = random_blocks(BLOCK_TYPES["Q4_0"], 45, 96)
    x = inputs_with_outliers(5, 96).bfloat16()
    dy = inputs_with_outliers(5, 45).bfloat16()
    for multiply, rows in ((backend.quantized_linear, x), (backend.quantized_input_gradient, dy)):
        assert torch.equal(multiply(rows, [weight]), multiply(rows.float(), [weight]).bfloat16())
