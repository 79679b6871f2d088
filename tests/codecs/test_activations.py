import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.codecs.activations import (
    FORMATS,
    choose_format,
    choose_training_format,
    decode_activations,
    encode_activations,
    payload_bytes,
)
from atoll.core.errors import ProtocolError

MAX_ERROR = {"fp32": 0.0, "bf16": 0.004, "int8": 0.012, "int4": 0.1}
"""Relative to a token's norm."""
seeded = settings(derandomize=True, deadline=None, max_examples=150)
every_format = pytest.mark.parametrize("format", FORMATS)
integer_formats = pytest.mark.parametrize("format", ["int8", "int4"])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def round_trip(values, format):
    return decode_activations(encode_activations(values, format), values.shape)


def token_errors(values, format):
    difference = round_trip(values, format).double() - values.double()
    return difference.norm(dim=1) / values.double().norm(dim=1)


def bits_per_value(values, format):
    return 8 * len(encode_activations(values, format)) / values.numel()


@seeded
@given(
    st.sampled_from(FORMATS),
    st.integers(0, 150),
    st.integers(0, 300),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    st.integers(0, 1000),
)
def test_any_shape_and_type_comes_back_close_and_the_same_each_time(format, num_tokens, hidden, dtype, seed):
    values = normal(hidden, num_tokens, seed=seed).to(dtype).T.requires_grad_()
    original = values.detach().clone()
    payload = encode_activations(values, format)
    assert (payload.dtype, payload.dim()) == (torch.uint8, 1)
    assert torch.equal(payload, encode_activations(original.contiguous(), format))
    assert torch.equal(values, original)
    decoded = decode_activations(payload, values.shape)
    assert (decoded.dtype, decoded.shape, decoded.requires_grad) == (torch.float32, values.shape, False)
    slack = 1 if values.numel() > 1000 and hidden > 30 else 3
    assert (decoded - original.float()).norm() <= slack * MAX_ERROR[format] * original.float().norm()
    if hidden > 8:
        estimate = payload_bytes(format, num_tokens, hidden)
        assert len(payload) == (pytest.approx(estimate, rel=0.02, abs=30) if format == "int4" else estimate)


@pytest.mark.parametrize("num_tokens", [1, 7, 63, 64, 200, 2048])
@pytest.mark.parametrize("hidden", [576, 960, 2048])
def test_int4_takes_about_four_and_a_half_bits(num_tokens, hidden):
    assert 4.4 <= bits_per_value(normal(num_tokens, hidden), "int4") <= (4.7 if num_tokens == 1 else 4.55)


@integer_formats
@pytest.mark.parametrize("num_tokens", [2, 40, 256])
def test_first_tokens_are_sent_whole_and_do_not_harm_the_others(format, num_tokens):
    values = normal(num_tokens, 576)
    firsts = list(range(0, num_tokens, 20))
    values[firsts, 100] = 28_000
    assert torch.equal(round_trip(values, format)[firsts], values[firsts].bfloat16().float())
    assert token_errors(values, format).max() <= MAX_ERROR[format]


@integer_formats
@pytest.mark.parametrize("num_tokens", [1, 256])
def test_large_channels_do_not_drown_the_small_ones(format, num_tokens):
    values = normal(num_tokens, 576)
    values[:, :3] += 300
    error = (round_trip(values, format) - values)[:, 3:]
    assert error.norm() <= 1.2 * MAX_ERROR[format] * values[:, 3:].norm()


@every_format
@pytest.mark.parametrize("num_tokens", [30, 300])
@pytest.mark.parametrize("scale", [1e-28, 1e-8, 1e25])
def test_each_token_of_a_heavy_tailed_gradient_keeps_its_own_precision(format, num_tokens, scale):
    values = normal(num_tokens, 576) ** 3 * (3 * normal(num_tokens, 1, seed=1)).exp() * scale
    values[::3] = 0
    assert not round_trip(values, format)[::3].any()
    assert token_errors(values, format)[values.any(1)].max() <= MAX_ERROR[format]
    assert bits_per_value(values, format) <= 8 * payload_bytes(format, num_tokens, 576) / values.numel()


def test_int4_has_far_less_error_than_the_best_16_levels():
    assert token_errors(normal(512, 576), "int4").mean() < 0.7 * 0.0975


def test_a_few_large_directions_do_not_drown_the_rest():
    rest = normal(512, 576)
    values = rest + 3 * normal(512, 3, seed=1) @ normal(3, 576, seed=2)
    assert (round_trip(values, "int4") - values).norm() <= MAX_ERROR["int4"] * rest.norm()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = round_trip(values, "int4")
    assert torch.equal(under_autocast, round_trip(values, "int4"))


def test_int4_does_not_shrink_a_gradient():
    values = normal(512, 576)
    assert (round_trip(values, "int4") * values).sum() / values.square().sum() == pytest.approx(1, abs=1e-3)


@integer_formats
@pytest.mark.parametrize("value", [0.0, 1e-44, 1.0, -1e37])
@pytest.mark.parametrize("num_tokens", [1, 100, 300])
def test_constant_values_stay_finite_and_close(format, value, num_tokens):
    values = torch.full((num_tokens, 200), value)
    assert (round_trip(values, format).double() - value).abs().mean() <= MAX_ERROR[format] * abs(value) + 1e-40


@every_format
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("bad_tokens", [slice(5, 6), slice(None)])
def test_values_that_are_not_finite_stay_so_and_do_not_spread(format, value, bad_tokens):
    values = normal(100, 64)
    values[bad_tokens, 9] = value
    assert torch.equal(round_trip(values, format).isfinite(), values.isfinite())


@every_format
def test_a_payload_that_does_not_fit_is_refused(format):
    payload = encode_activations(normal(6, 256), format)
    unknown_format = torch.cat([torch.tensor([9], dtype=torch.uint8), payload[1:]])
    for damaged in (payload[:0], payload[:5], payload[:-1], payload.repeat(2), payload.float(), unknown_format):
        with pytest.raises(ProtocolError):
            decode_activations(damaged, (6, 256))
    for shape in ((256, 6), (5, 256), (6, 256, 1), ()):
        with pytest.raises(ProtocolError, match="shape"):
            decode_activations(payload, shape)


@seeded
@given(st.sampled_from(FORMATS), st.sampled_from([3, 70]), st.integers(-40, 40), st.integers(0, 255))
def test_a_changed_byte_gives_the_right_shape_or_a_protocol_error(format, num_tokens, position, byte):
    payload = encode_activations(normal(num_tokens, 256), format)
    payload[position] = byte
    try:
        decoded = decode_activations(payload, (num_tokens, 256))
    except ProtocolError:
        return
    assert decoded.shape == (num_tokens, 256)


def test_a_slower_link_gets_a_smaller_format():
    chosen = [choose_format(link, 1e6) for link in (math.inf, 6e6, 4e6, 2e6, 1e6, 1e3, 0)]
    assert chosen == ["fp32", "fp32", "bf16", "int8", "int4", "int4", "int4"]
    assert choose_format(0, 0) == "fp32"


def test_training_on_a_slow_link_shortens_its_transfers_but_takes_int4_only_if_it_must():
    chosen = [choose_training_format(link, 1e5) for link in (3e6, 1.5e6, 6e5, 2e5, 1e5)]
    assert chosen == ["fp32", "bf16", "int8", "int8", "int4"]
    assert choose_training_format(1e7, 1e6) == "fp32"


@seeded
@given(st.floats(1e5, 1e7), st.sampled_from([None, *FORMATS]), st.lists(st.floats(0.9, 1.1), max_size=30))
def test_noise_in_the_measured_bandwidth_changes_the_format_at_most_once(link, current, noise):
    current = choose_format(link, 1e6, current)
    num_changes = 0
    for factor in noise:
        chosen = choose_format(link * factor, 1e6, current)
        num_changes += chosen != current
        current = chosen
    assert num_changes <= 1
