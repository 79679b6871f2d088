import torch
from hypothesis import given
from hypothesis import strategies as st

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


def test_quantized_optimizer_state_widens_the_tolerance():
    weights = values(50_000)
    codes = torch.zeros(len(weights), dtype=torch.int16)
    rounded, wrong = (weights + size * values(50_001)[1:] for size in (3e-4, 1e-2))
    assert not fingerprints_match(fingerprint([weights]), fingerprint([rounded]))
    assert fingerprints_match(fingerprint([weights, codes]), fingerprint([rounded, codes + 1]))
    assert not fingerprints_match(fingerprint([weights, codes]), fingerprint([wrong, codes]))


def test_the_majority_wins_but_not_joiners_and_never_a_nan():
    good, bad, nan = (fingerprint([flat]) for flat in (values(9999), values(9999).flip(0), values(9999) / 0 * 0))
    assert majority([bad, good, None, good], [1] * 4) == [1, 3]
    assert majority([bad, bad, good], [1 / 3, 1 / 3, 1]) == [2]
    assert majority([nan, good], [1, 1]) == [1]
