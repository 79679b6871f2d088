"""Policies, run by the real exchange over in-process links, against their formulas."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from quadratic import LAYOUT, Work, draw, gradient, new_island, one_process, run_fleet, take_step

from atoll.core.flat_index import FlatIndex
from atoll.methods.diloco import plan_fragments
from atoll.net.collectives.link import SoloLink
from atoll.sync.buckets import bucket_span, plan_buckets
from atoll.sync.exchange import Exchange, GenerationStart
from atoll.sync.presets import PRESETS, SyncSettings


@pytest.mark.parametrize(
    "choice",
    [PRESETS["exact"], SyncSettings("delta"), replace(PRESETS["diloco"], every=1, outer_lr=1.0, outer_momentum=0.0)],
)
def test_averaging_at_every_step_is_data_parallel_sgd(choice):
    for exchange in run_fleet(choice, 6, count=3):
        torch.testing.assert_close(exchange.replica.weights, one_process(6, count=3))


def test_diloco_is_nesterov_on_the_mean_change():
    shared = draw(0).requires_grad_()
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.9, nesterov=True)
    for start in (0, 4, 8):
        local = [shared.detach().clone() for _ in range(2)]
        for step in range(start + 1, start + 5):
            local = [weights - 0.1 * gradient(weights, island, step) for island, weights in enumerate(local)]
        shared.grad = shared.detach() - sum(local) / 2
        outer.step()
    for exchange in run_fleet(replace(PRESETS["diloco"], every=4), 12):
        torch.testing.assert_close(exchange.replica.weights, shared.detach())


def test_streaming_follows_the_papers_schedule():
    # Blocks 0 and 2, blocks 1 and 3, and the rest; one every second step, each merged a step later.
    owner = torch.tensor([2, 0, 1, 0, 1, 2]).repeat_interleave(256)
    shared, velocity, local, sent = draw(0), torch.zeros(LAYOUT.size), [draw(0), draw(0)], None
    for step in range(1, 20):
        local = [weights - 0.1 * gradient(weights, island, step) for island, weights in enumerate(local)]
        if sent:
            (part, mean), sent = sent, None
            velocity[part] = 0.9 * velocity[part] + mean
            shared[part] -= 0.4 * (mean + 0.9 * velocity[part])
            for weights in local:
                weights[part] = 0.5 * weights[part] + 0.5 * shared[part]
        if step >= 6 and step % 2 == 0:
            part = owner == step % 6 // 2
            sent = part, (shared - sum(local) / 2)[part]
    fleet = run_fleet(replace(PRESETS["streaming"], every=6, delay=1, fragments=3, codec="fp32"), 19)
    for exchange, expected in zip(fleet, local, strict=True):
        torch.testing.assert_close(exchange.replica.weights, expected)
    assert torch.equal(fleet[0].in_flight.policy.shared, fleet[1].in_flight.policy.shared)


def test_streaming_sends_four_bits_a_weight_in_each_round():
    sent = [run_fleet(replace(PRESETS["streaming"], every=6, fragments=n), 11)[0].link.bytes_sent for n in (1, 3)]
    assert sent == [11 * 56 + LAYOUT.size * 4.125 / 8] * 2


@given(st.integers(1, 3), st.integers(0, 4), st.sampled_from([1, 2, 4]), st.integers(2, 3))
def test_coarse_and_late_changes_never_move_the_islands_mean(every, delay, width, count):
    """The problem is linear, so the mean must follow one process, however little is sent."""
    fleet = run_fleet(SyncSettings("delta", "lowrank", every, delay, rank=1, bits=width), 7, count)
    mean = sum(exchange.replica.weights for exchange in fleet) / count
    torch.testing.assert_close(mean, one_process(7, count))
    assert all(torch.equal(exchange.in_flight.policy.shared, fleet[0].in_flight.policy.shared) for exchange in fleet)


@pytest.mark.parametrize("choice", [SyncSettings("delta", "lowrank", 1, 3, rank=3, bits=4), PRESETS["delta"]])
def test_changes_keep_islands_together_and_the_last_merge_makes_them_equal(choice):
    def spread(fleet):
        return (fleet[0].replica.weights - fleet[1].replica.weights).norm()

    assert spread(run_fleet(choice, 60)) < 0.8 * spread(run_fleet(replace(choice, every=99), 60))
    first, second = run_fleet(choice, 60, finish=True)
    assert torch.equal(first.replica.weights, second.replica.weights)
    assert (first.replica.weights - one_process(60)).norm() < 0.01 * one_process(60).norm()


@given(st.lists(st.integers(1, 2**20), min_size=1, max_size=12), st.none() | st.integers(1, 6), st.booleans())
def test_buckets_and_fragments_cover_every_weight_once(sizes, count, with_head):
    layout = FlatIndex(
        {f"layers.{i}.w": (size,) for i, size in enumerate(sizes)} | ({"head": (3,)} if with_head else {})
    )
    buckets = [bucket_span(bucket, layout) for bucket in plan_buckets(layout)]
    fragments = [layout.spans[name] for fragment in plan_fragments(layout, count) for name in fragment]
    for spans in (buckets[::-1], sorted(fragments, key=lambda span: span.start)):
        assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), layout.size]


def test_auto_chooses_nothing_from_a_step_that_only_makes_up_for_lost_rows():
    in_flight, chosen = new_island(), []
    in_flight.switch(SyncSettings("delta", "int8", delay=1))
    work = Work(in_flight.replica, 1, range(1, 5))
    exchange = Exchange(SoloLink(), in_flight, work, None, "equal", lambda *_: chosen.append(step), None)
    exchange.start(GenerationStart(partial_until=2))
    for step in work.steps:
        take_step(exchange, step)
    assert chosen == [3]
