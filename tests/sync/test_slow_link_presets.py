"""The published methods for slow links, run by the real exchange, against their formulas written out plainly."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from quadratic import LAYOUT, draw, gradient, local_step, new_island, one_process, run_fleet, run_generation

from atoll.core.flat_index import FlatIndex
from atoll.methods import eager_co2
from atoll.methods.gossip import pair_of
from atoll.net.collectives.link import Pending
from atoll.sync.base import Replica
from atoll.sync.presets import PRESETS, SyncSettings

ZERO = torch.zeros(LAYOUT.size)
STATEFUL = ["sparseloco", "eager", "co2", "noloco", "powersgd", "ef", "ef21", "econtrol"]


def short(name, **changes):
    """With rounds of four steps, and a rank that these small matrices gain from."""
    choice = PRESETS[name]
    timing = {"every": 4, "delay": 4 * bool(choice.delay)} if choice.steps_alone else {"rank": 2}
    return replace(choice, **timing | changes)


def a_round(weights, island, number):
    for step in range(4 * number + 1, 4 * number + 5):
        weights = local_step(weights, island, step)
    return weights


def coded(choice, values):
    codec, decoded = choice.make_codec(LAYOUT, values.device), torch.zeros_like(values)
    codec.decode([codec.encode(values)]).add_to(decoded, [1.0])
    return decoded


def assert_weights(fleet, expected):
    for exchange, weights in zip(fleet, expected, strict=True):
        torch.testing.assert_close(exchange.replica.weights, weights.detach(), rtol=1e-4, atol=1e-4)


def test_eager_updates_swap_the_own_stale_share_for_the_fresh_one():
    outer = [draw(0).requires_grad_() for _ in range(3)]
    optimizer, before = torch.optim.SGD(outer, lr=0.4, momentum=0.9, nesterov=True), [ZERO] * 3
    for number in range(5):
        changes = [own.detach() - a_round(own.detach(), island, number) for island, own in enumerate(outer)]
        for own, change, stale in zip(outer, changes, before, strict=True):
            own.grad = sum(before) / 3 + (change - stale) / 3
        optimizer.step()
        before = changes
    assert_weights(run_fleet(short("eager", codec="fp32"), 20, count=3), outer)


def test_co2_damps_the_late_mean_by_its_staleness(monkeypatch):
    monkeypatch.setattr(eager_co2, "_CO2_CLIP", 0.5)
    starts, momentum, firsts, ends = [draw(0), draw(0)], ZERO, [], []
    for number in range(5):
        start = starts[-1]
        firsts.append(sum((local_step(start, island, 4 * number + 1) - start).norm() for island in range(2)) / 2)
        ends.append(sum(a_round(start, island, number) for island in range(2)) / 2)
        if number:
            penalty = (start - starts[-2]).norm() / (4 * firsts[-2]) + 1
            momentum = 0.5 * momentum + (starts[-2] - ends[-2]) / penalty
        starts.append(start - momentum.clamp(-0.5, 0.5))
    assert penalty > 1.5 and momentum.abs().max() > 0.5
    assert_weights(run_fleet(short("co2", codec="fp32"), 20), [starts[-1]] * 2)


@pytest.mark.parametrize("count", [4, 3])
def test_noloco_meets_in_pairs_and_ends_with_one_mean(count):
    outer, momenta = [draw(0)] * count, [ZERO] * count
    for number in range(5):
        changes = [own - a_round(own, island, number) for island, own in enumerate(outer)]
        for island in range(count):
            pair = pair_of(4 * number + 4, island, count)
            change, centre = (sum(values[other] for other in pair) / len(pair) for values in (changes, outer))
            momenta[island] = 0.5 * momenta[island] - 0.7 * change - 0.7 * (outer[island] - centre)
        outer = [own + momentum for own, momentum in zip(outer, momenta, strict=True)]
    choice = short("noloco", codec="fp32")
    assert_weights(fleet := run_fleet(choice, 20, count), outer)
    assert max(exchange.link.bytes_sent for exchange in fleet) <= 5 * 4 * LAYOUT.size + 20 * 56 * (count - 1)
    assert_weights(run_fleet(choice, 20, count, finish=True), [sum(outer) / count] * count)


@given(st.integers(1, 999), st.integers(1, 9))
def test_partners_agree_and_at_most_one_is_alone(step, size):
    pairs = [pair_of(step, rank, size) for rank in range(size)]
    assert all(rank in pair and all(pairs[other] == pair for other in pair) for rank, pair in enumerate(pairs))
    assert sum(len(pair) == 1 for pair in pairs) == size % 2


def test_sparseloco_keeps_a_decaying_error_in_place_of_momentum():
    choice, shared, errors = short("sparseloco", density=0.1), draw(0), [ZERO] * 2
    for number in range(5):
        errors = [0.95 * error + (shared - a_round(shared, island, number)) for island, error in enumerate(errors)]
        sent = [coded(choice, error) for error in errors]
        errors, shared = [error - own for error, own in zip(errors, sent, strict=True)], shared - sum(sent) / 2
    assert_weights(run_fleet(choice, 20), [shared] * 2)


@pytest.mark.parametrize("feedback", ["none", "plain", "ef21", "econtrol"])
@pytest.mark.parametrize("codec", ["topk", "mask", "sign"])
def test_error_feedback_follows_its_recursion_with_any_codec(feedback, codec):
    choice = SyncSettings("compressed", codec, density=0.1, bits=2, feedback=feedback, outer_momentum=0.5)
    strength = {"econtrol": 9 / 256 if codec == "sign" else 0.1, "plain": 1.0}.get(feedback, 0.0)
    weights, errors, trackers, means = draw(0), [ZERO] * 2, [ZERO] * 2, [ZERO] * 2
    for step in range(1, 7):
        total = ZERO
        for island in range(2):
            means[island] = (gradient(weights, island, step) / 2).lerp(means[island], 0.5)
            gap = means[island] - trackers[island]
            sent = coded(choice, gap + strength * errors[island])
            errors[island] = errors[island] + gap - sent
            total = total + trackers[island] + sent
            if feedback in ("ef21", "econtrol"):
                trackers[island] = trackers[island] + sent
        weights = weights - 0.1 * total
    for exchange in run_fleet(choice, 6):
        # A value at the edge of a bin, or of the largest, may fall either way.
        assert (exchange.replica.weights - weights).norm() < 0.002 * (weights - draw(0)).norm()


@pytest.mark.parametrize("feedback", ["plain", "ef21", "econtrol"])
@pytest.mark.parametrize("name", ["ef", "diloco", "streaming", "eager", "co2"])
def test_feedback_changes_nothing_where_the_codec_loses_nothing(name, feedback):
    choice = short(name, codec="fp32", feedback="none", **{"delay": 2} if name == "streaming" else {})
    plain = [exchange.replica.weights for exchange in run_fleet(choice, 14)]
    assert_weights(run_fleet(replace(choice, feedback=feedback), 14), plain)


@pytest.mark.parametrize("feedback", ["ef21", "econtrol"])
def test_a_lost_island_leaves_the_tracked_sum(feedback):
    choice = SyncSettings("compressed", "topk", density=0.2, bits=16, feedback=feedback)
    islands = [exchange.in_flight for exchange in run_fleet(choice, 5, count=3)][:2]
    run_generation(choice, range(6, 9), islands, same=False)
    trackers = [in_flight.policy.own_state()["tracker"] for in_flight in islands]
    torch.testing.assert_close(islands[0].policy.common_state()["total"], sum(trackers))


@pytest.mark.parametrize("count", [2, 3])
def test_powersgd_is_linear_so_it_follows_the_power_iteration_on_the_sum(count):
    choice, weights, error = short("powersgd"), draw(0), ZERO
    start = choice.make_policy(new_island().replica, None).common_state()["basis/1/16x16"]
    bases = [basis.T for basis in start]
    for step in range(1, 7):
        total = sum(gradient(weights, island, step) for island in range(count)) / count + error
        applied = total.clone()
        for index, matrix in enumerate(applied[: 5 * 256].view(5, 16, 16)):
            turned = matrix if step % 2 else matrix.T
            factor = turned @ bases[index]
            turned.copy_(factor @ bases[index].T)
            bases[index] = torch.linalg.qr(factor).Q
        weights, error = weights - 0.1 * applied, total - applied
    assert_weights(fleet := run_fleet(choice, 6, count), [weights] * count)
    torch.testing.assert_close(sum(exchange.in_flight.policy.own_state()["error"] for exchange in fleet), error)


def test_powersgd_recovers_a_gradient_of_its_rank_in_one_iteration():
    layout = FlatIndex({"tall": (40, 24)})
    wanted = (draw(1)[:80].view(40, 2) @ draw(2)[:48].view(2, 24)).flatten()
    replica = Replica(layout, torch.zeros(layout.size), torch.zeros(layout.size), {})
    policy, applied = short("powersgd").make_policy(replica, None), []
    for step, side in ((1, 40), (2, 24)):
        replica.gradients.copy_(wanted)
        policy.merge(step, [payload := policy.send(step, [])], 0)
        applied.append(replica.gradients.clone())
        assert len(payload) == 4 * 2 * side
    torch.testing.assert_close(sum(applied), 2 * wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["eager", "co2"])
def test_a_round_whose_message_is_dropped_goes_out_with_the_next(name):
    choice = short(name, codec="fp32", outer_lr=1.0, outer_momentum=0.0)
    islands = [exchange.in_flight for exchange in run_fleet(choice, 4)]
    starts = [in_flight.replica.weights.clone() for in_flight in islands]
    for in_flight in islands:
        in_flight.pending.clear()
    run_generation(choice, range(5, 9), islands, finish=True)
    moves = [a_round(draw(0), i, 0) - draw(0) + a_round(start, i, 1) - start for i, start in enumerate(starts)]
    torch.testing.assert_close(
        islands[0].replica.weights,
        draw(0) + (sum(moves) / 2).clamp(-1, 1) if name == "co2" else draw(0) + sum(moves) / 2,
    )


@pytest.mark.parametrize("name", STATEFUL)
def test_a_checkpoint_in_the_middle_of_a_round_holds_everything(name):
    choice, islands = short(name), [new_island(), new_island()]
    for in_flight, exchange in zip(islands, run_fleet(choice, 10), strict=True):
        in_flight.replica.weights.copy_(exchange.replica.weights)
        in_flight.restore(*exchange.in_flight.state())
    resumed, clean = run_generation(choice, range(11, 20), islands, finish=True), run_fleet(choice, 19, finish=True)
    assert all(torch.equal(exchange.replica.weights, clean[0].replica.weights) for exchange in resumed + clean)


@pytest.mark.slow
@pytest.mark.parametrize("name", STATEFUL)
def test_every_preset_finds_the_minimum(name):
    choice = short(name, density=0.25, **{"outer_momentum": 0.5} if name == "eager" else {})
    (first, _) = run_fleet(choice, 300, finish=True)
    assert (first.replica.weights - one_process(300)).norm() < 0.05 * (draw(0) - draw(1)).norm()


@pytest.mark.parametrize("name", ["diloco", "co2", "exact"])
def test_gossip_hands_its_progress_to_the_next_preset(name):
    islands = [exchange.in_flight for exchange in run_fleet(short("noloco"), 120)]
    run_generation(short(name), range(121, 129), islands)
    assert (islands[0].replica.weights - draw(1)).norm() < 0.1 * (draw(0) - draw(1)).norm()


def test_gossips_last_merge_is_fine_whatever_its_codec():
    choice = short("noloco", codec="e3m0")
    mean = sum(exchange.replica.weights for exchange in run_fleet(choice, 20)) / 2
    torch.testing.assert_close(run_fleet(choice, 20, finish=True)[0].replica.weights, mean, rtol=0, atol=0.02)


def test_an_island_knows_its_own_part_of_a_message_that_its_checkpoint_lacks():
    whole, cut_off = (exchange.in_flight for exchange in run_fleet(short("eager"), 5))
    cut_off.pending[0].arrival = Pending(list)
    cut_off.restore(*cut_off.state())
    cut_off.complete_messages(whole.arrived_messages())
    assert [(message.step, message.own_index) for message in cut_off.pending] == [(4, 1)]
