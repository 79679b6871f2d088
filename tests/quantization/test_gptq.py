import itertools

import pytest
import torch

from atoll.kernels.quantized.block_types import IQ4_XS, Q4_0, Q4_1, Q4_K, Q5_0, Q6_K
from atoll.kernels.select import select_backend
from atoll.quantization.encoders import ENCODERS
from atoll.quantization.gptq import quantize_calibrated, refine, round_with_feedback
from atoll.quantization.hessian import Hessian, second_moments
from atoll.quantization.mixes import TypeChoice, allocate
from atoll.quantization.rounding import quantize, round_to_nearest

WIDTH = 512
some_types = pytest.mark.parametrize("block_type", [Q4_0, Q4_1, IQ4_XS, Q4_K, Q6_K], ids=lambda each: each.name)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def inputs(num_tokens, seed):
    """Correlated, and of unequal sizes."""
    shared = randn(num_tokens, 48, seed=seed) @ randn(48, WIDTH, seed=1)
    return (shared + 3 * randn(num_tokens, WIDTH, seed=seed + 1)) * randn(WIDTH, seed=2).mul(0.5).exp()


def hessian_of(x):
    return Hessian.of(x.T @ x, len(x))


def output_error(quantized, weight):
    return (inputs(512, seed=20) @ (quantized.dequantize() - weight).T).square().sum()


@pytest.fixture(scope="module")
def hessian():
    return hessian_of(inputs(4096, seed=10))


@pytest.fixture(scope="module")
def weight():
    return 0.05 * randn(24, WIDTH, seed=0)


def textbook_gptq(weight, hessian, scales):
    """Algorithm 1 of Frantar et al., for Q4_0's levels, in fp64."""
    weight = weight.double().clone()
    inverse = torch.linalg.cholesky(torch.linalg.inv(hessian.double()), upper=True)
    levels = torch.empty_like(weight)
    for column in range(weight.shape[1]):
        levels[:, column] = (weight[:, column] / scales[:, column]).round().clamp(-8, 7)
        error = (weight[:, column] - levels[:, column] * scales[:, column]) / inverse[column, column]
        weight[:, column:] -= error[:, None] * inverse[column, column:]
    return levels


def test_error_feedback_is_textbook_gptq(weight, hessian):
    ordered = weight[:, hessian.order]
    grid, nearest = round_to_nearest(ordered, ENCODERS[Q4_0])
    ours = round_with_feedback(ordered.T.contiguous(), grid, hessian, fits_scales=False).flatten(0, 1).T
    scales = grid.scales[:, 0].T.repeat_interleave(32, 1)
    # Ours goes from the last column to the first.
    expected = textbook_gptq(ordered.flip(1), hessian.matrix.flip(0, 1), scales.flip(1)).flip(1)
    # A tie that fp32 breaks the other way changes the rest of its row.
    assert (ours == expected).all(1).sum() >= len(weight) - 1
    assert (ours != nearest.flatten(0, 1).T).any(1).all()


@some_types
def test_no_alternation_raises_an_error(weight, hessian, block_type):
    ordered = weight[:, hessian.order]
    grid, levels = round_to_nearest(ordered, ENCODERS[block_type])
    differences = ordered.T - grid.values(levels).flatten(0, 1)
    errors = [hessian.errors(differences)]
    for _ in range(3):
        refine(differences, grid, levels, hessian)
        errors.append(hessian.errors((ordered - block_type.dequantize(grid.pack(levels))).T))
    assert all((after <= before * 1.0001).all() for before, after in itertools.pairwise(errors))
    assert errors[-1].sum() < 0.8 * errors[0].sum()


@some_types
def test_calibration_helps_on_other_inputs(weight, hessian, block_type):
    calibrated = output_error(quantize_calibrated(weight, block_type, hessian), weight)
    assert calibrated < 0.4 * output_error(quantize(weight, block_type), weight)


@pytest.mark.parametrize("num_tokens", [1, 8, 64])
def test_few_tokens_do_no_harm(weight, num_tokens):
    calibrated = quantize_calibrated(weight, Q4_0, hessian_of(inputs(num_tokens, seed=10)))
    assert output_error(calibrated, weight) < 1.05 * output_error(quantize(weight, Q4_0), weight)


def test_inputs_of_zero_give_plain_rounding(weight):
    calibrated = quantize_calibrated(weight, Q4_0, hessian_of(torch.zeros(4, WIDTH)))
    assert (calibrated.dequantize() - weight).norm() <= 1.001 * (quantize(weight, Q4_0).dequantize() - weight).norm()


@pytest.mark.parametrize("block_type", [IQ4_XS, Q4_K, Q6_K], ids=lambda each: each.name)
def test_a_small_fine_tune_keeps_the_scales_of_its_base(weight, hessian, block_type):
    base = quantize(weight, block_type)
    noise = (base.dequantize() - weight).std()
    tuned = base.dequantize() + 0.2 * noise * randn(*weight.shape, seed=5)
    afresh, reused = (quantize_calibrated(tuned, block_type, hessian, each) for each in (None, base))
    assert output_error(reused, tuned) < 0.9 * output_error(afresh, tuned)


def test_second_moments_of_several_tiles():
    x = randn(40, 1088, seed=0)
    moments = second_moments(x.split(16), 1088, select_backend(torch.device("cpu"), torch.float32))
    torch.testing.assert_close(moments, x.T @ x, rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_allocation_fits_and_is_near_the_best(seed):
    sensitivities = randn(6, seed=seed).exp().tolist()
    choices = {
        str(index): [TypeChoice(bits * 10, each * 4.0**-bits, Q5_0) for bits in (4, 5, 6, 7)]
        for index, each in enumerate(sensitivities)
    }
    max_bytes = 245 + 17 * seed
    chosen = allocate(choices, max_bytes).values()
    fitting = [each for each in itertools.product(*choices.values()) if sum(c.num_bytes for c in each) <= max_bytes]
    assert sum(choice.num_bytes for choice in chosen) <= max_bytes
    assert sum(choice.error for choice in chosen) == pytest.approx(min(sum(c.error for c in each) for each in fitting))
