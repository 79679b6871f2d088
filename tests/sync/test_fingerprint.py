import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.kernels.reference.adamw8bit import AdamW8bitStep, update
from atoll.sync.fingerprint import fingerprint, fingerprints_match, majority


def values(size):
    return torch.randn(size, generator=torch.Generator().manual_seed(size))


@given(st.integers(100, 200_000), st.data())
def test_rounding_is_forgiven_and_one_wrong_value_is_not(size, data):
    weights = values(size)
    rounded = weights * (1 + 1e-6 * values(size + 1)[1:])
    assert fingerprints_match(fingerprint([weights]), fingerprint([rounded]))
    wrong = data.draw(st.sampled_from([0.5, -1e20, float("nan"), float("inf")]))
    rounded[data.draw(st.integers(0, size - 1))] += wrong
    assert not fingerprints_match(fingerprint([weights]), fingerprint([rounded]))


def after_8_bit_steps(gradient_scale=1.0, wrong_step=None):
    """At a learning rate so low that no wrong step shows in the weights."""
    generator = torch.Generator().manual_seed(0)
    weights = values(50_000)
    codes = torch.zeros(len(weights), dtype=torch.int16)
    for count in range(30):
        gradients = torch.randn(len(weights), generator=generator)
        step = AdamW8bitStep.of(1e-6, gradient_scale, (0.9, 0.95), 1e-8, torch.tensor(float(count)))
        update(weights, gradients.flip(0) if count == wrong_step else gradients, codes, step)
    return weights, codes


def test_8_bit_state_may_round_differently_but_must_have_had_the_same_gradients():
    expected = after_8_bit_steps()
    rounded = after_8_bit_steps(gradient_scale=1 + 1e-6)
    assert not torch.equal(expected[1], rounded[1])
    assert fingerprints_match(fingerprint(expected), fingerprint(rounded))
    assert not fingerprints_match(fingerprint(expected), fingerprint(after_8_bit_steps(wrong_step=10)))


def test_quantized_optimizer_state_widens_the_weights_tolerance():
    weights = values(50_000)
    codes = torch.ones(len(weights), dtype=torch.int16)
    rounded, wrong = (weights + size * values(50_001)[1:] for size in (3e-4, 1e-2))
    assert not fingerprints_match(fingerprint([weights]), fingerprint([rounded]))
    assert fingerprints_match(fingerprint([weights, codes]), fingerprint([rounded, codes]))
    assert not fingerprints_match(fingerprint([weights, codes]), fingerprint([wrong, codes]))


def test_the_majority_wins_but_not_joiners_and_never_a_nan():
    good, bad, nan = (fingerprint([flat]) for flat in (values(9999), values(9999).flip(0), values(9999) / 0 * 0))
    assert majority([bad, good, None, good], [1] * 4) == [1, 3]
    assert majority([bad, bad, good], [1 / 3, 1 / 3, 1]) == [2]
    assert majority([nan, good], [1, 1]) == [1]
