"""8-bit AdamW's kernels, against torch's AdamW and each other."""

import pytest
import torch

from atoll.kernels.reference.adamw8bit import AdamW8bitStep, decode_moments
from atoll.kernels.select import select_training_backend

CPU = torch.device("cpu")
SIZE = 5003
LR = 0.01


@pytest.fixture(params=["torch", "native"])
def backend(request):
    return select_training_backend(CPU, torch.float32, request.param)


def noisy_gradients(num_steps):
    """Neighbors differ by up to six orders of magnitude. Each has a mean of up to its noise."""
    generator = torch.Generator().manual_seed(0)
    scales = 10 ** (-6 * torch.rand(SIZE, generator=generator))
    means = 2 * torch.rand(SIZE, generator=generator) - 1
    return scales * (means + torch.randn(num_steps, SIZE, generator=generator))


def step_of(count, betas=(0.9, 0.95), epsilon=1e-8):
    return AdamW8bitStep.of(LR, 0.5, betas, epsilon, torch.tensor(float(count)))


def descend(backend, gradients, cuts=(), **settings):
    weights = torch.zeros(SIZE)
    codes = torch.zeros(SIZE, dtype=torch.int16)
    for count, gradient in enumerate(gradients):
        for parts in zip(*(flat.tensor_split(cuts) for flat in (weights, 2 * gradient, codes)), strict=True):
            backend.adamw8bit_update(*parts, step_of(count, **settings))
    return weights, codes


def descend_in_fp32(gradients, betas=(0.9, 0.95), epsilon=1e-8):
    weights = torch.zeros(SIZE)
    optimizer = torch.optim.AdamW([weights], LR, betas, epsilon, weight_decay=0)
    for gradient in gradients:
        weights.grad = gradient
        optimizer.step()
    return weights, optimizer.state[weights]


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_the_first_step_is_adamws(backend):
    gradients = noisy_gradients(1)
    torch.testing.assert_close(descend(backend, gradients)[0], descend_in_fp32(gradients)[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "settings", [{}, {"betas": (0.9, 0.999)}, {"betas": (0.0, 0.9)}, {"betas": (0.95, 0.9), "epsilon": 1e-4}], ids=str
)
def test_it_follows_adamw_at_every_scale(backend, settings):
    gradients = noisy_gradients(150)
    weights, _ = descend(backend, gradients, **settings)
    assert relative_error(weights, descend_in_fp32(gradients, **settings)[0]) < 0.04


def test_the_codes_hold_adamws_moments(backend):
    gradients = noisy_gradients(60)
    _, codes = descend(backend, gradients)
    _, state = descend_in_fp32(gradients)
    first, second = decode_moments(codes, step_of(60))
    root = (state["exp_avg_sq"] / (1 - 0.95**60)).sqrt()
    assert relative_error(second.sqrt() / root, torch.ones(SIZE)) < 0.08
    assert relative_error(first / root, state["exp_avg"] / (1 - 0.9**60) / root) < 0.08


def test_a_tensor_can_be_divided_anywhere(backend):
    gradients = noisy_gradients(20)
    whole = descend(backend, gradients)
    divided = descend(backend, gradients, cuts=(1, 4, 777, 777, 4990))
    torch.testing.assert_close(divided, whole, rtol=0, atol=0)


def test_a_weight_comes_to_rest_without_a_gradient(backend):
    gradients = torch.cat([noisy_gradients(5), torch.zeros(150, SIZE)])
    early, _ = descend(backend, gradients[:-10])
    late, _ = descend(backend, gradients)
    assert torch.equal(early, late)


def test_huge_and_zero_gradients_take_bounded_steps(backend):
    gradients = torch.zeros(4, SIZE)
    gradients[:, ::2] = 1e12
    weights, _ = descend(backend, gradients)
    assert not weights[1::2].any()
    assert ((weights[::2] < -LR) & (weights[::2] > -4.01 * LR)).all()


def test_c_rounds_as_the_reference_does():
    gradients = noisy_gradients(10)
    backends = [select_training_backend(CPU, torch.float32, kernels) for kernels in ("native", "torch")]
    (weights, codes), (expected_weights, expected_codes) = (descend(each, gradients) for each in backends)
    # A fused multiply-add may round a few moments to the neighboring code.
    assert (codes != expected_codes).float().mean() < 0.01
    assert relative_error(weights, expected_weights) < 1e-3
