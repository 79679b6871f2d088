"""The choices of `--sync auto`, from made-up measurements."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.flat_index import FlatIndex
from atoll.sync.auto import AutoSync, CodecCosts, LinkSpeed
from atoll.sync.presets import EXACT
from atoll.sync.reports import StepTiming

LAYOUT = FlatIndex({f"layers.{i}.weight": (256, 512) for i in range(24)})
COSTS = CodecCosts({"bf16": 0.006, "int8": 0.02}, 0.004, 0.0003)


def chosen(mbit, step_s=0.3, latency_s=0.001, islands=2):
    auto = AutoSync(LAYOUT, islands, COSTS, LinkSpeed(mbit * 125_000, latency_s, probe_s=0.1))
    auto.observe(StepTiming(step_s, step_s / 2, 0.0))
    return auto, auto.choose()[0]


def bytes_per_step(choice):
    return choice.make_codec(LAYOUT, torch.device("cpu")).num_bytes / choice.every


def test_exact_while_it_is_cheap():
    assert chosen(10_000)[1] == chosen(1000)[1] == chosen(10, step_s=60)[1] == EXACT
    assert chosen(100)[1] != EXACT
    assert chosen(10_000, latency_s=0.05)[1] != EXACT
    assert [chosen(10, step_s)[1].codec for step_s in (12, 6, 3)] == ["bf16", "int8", "lowrank"]


@given(st.floats(0.01, 300), st.floats(0.05, 20), st.floats(0, 0.1), st.integers(2, 8))
def test_the_choice_fits_the_link_and_a_faster_link_never_gets_less(mbit, step_s, latency_s, islands):
    (_, slow), (_, fast) = (chosen(rate, step_s, latency_s, islands) for rate in (mbit, 2 * mbit))
    if slow == EXACT:
        assert fast == EXACT
        return
    sending_s = bytes_per_step(slow) * (islands - 1) / (mbit * 125_000)
    assert sending_s < step_s
    assert sending_s * slow.every + latency_s < slow.delay * step_s
    assert fast == EXACT or bytes_per_step(fast) >= bytes_per_step(slow)


@pytest.mark.parametrize(("transfer_s", "expected"), [(0.2, False), (0.25, False), (0.5, True), (0.02, True)])
def test_a_changed_link_is_probed_again(transfer_s, expected):
    auto, _ = chosen(1)
    for seconds in [0.2] * 5 + [transfer_s] * 5:
        auto.observe(StepTiming(0.3, 0.15, seconds))
    assert (auto.wants_probe(), auto.wants_choice()) == (expected, False)


def test_one_long_stall_is_enough_and_a_faster_step_chooses_again():
    auto, _ = chosen(10_000)
    auto.observe(StepTiming(0.3, 0.15, 10.0))
    assert auto.wants_probe()
    auto, before = chosen(1)
    for _ in range(3):
        auto.observe(StepTiming(0.15, 0.07, 0.1))
    assert auto.wants_choice() and bytes_per_step(auto.choose()[0]) < bytes_per_step(before)


def test_a_slow_follower_counts_as_a_member():
    auto, before = chosen(10_000)
    auto.observe(StepTiming(0.3, 0.15, 0.0), follower_rate=125_000)
    assert before == EXACT and auto.wants_choice() and auto.choose()[0] == chosen(1, islands=3)[1]
