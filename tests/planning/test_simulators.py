"""Each simulator against a case that can be worked out by hand."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.planning.cost.serving import ReplicaCost
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.fleet import share_batch
from atoll.planning.hardware.machines import CARDS, DAY_S, NetworkLink
from atoll.planning.read_model import read_shape
from atoll.planning.simulate import sync
from atoll.planning.simulate.lifetime import CheckpointCosts, simulate_lifetime
from atoll.planning.simulate.requests import simulate_replica
from atoll.planning.traces import FaultTrace, TracedRequest
from atoll.serving.scheduler.base import SchedulerLimits
from atoll.sync.presets import PRESETS

H100 = CARDS["h100"].machine("h100", "auto")
FREE = replace(H100, matmul_flops=math.inf, memory_bytes_per_s=math.inf)


@pytest.fixture(scope="module")
def work(llamas):
    return StepWorkload(read_shape(str(llamas["8b"]), False), 2048, 2048, 2048)


def exchange(work, preset, gradients_s, islands=2, overlap_s=0.0):
    """Steps take a second, and one fp32 copy of the model takes `gradients_s` on the link."""
    line = NetworkLink(4 * work.num_trainable / gradients_s, 0.0)
    return sync.simulate_exchange(
        work, [sync.SimulatedIsland(FREE, islands, 1.0, overlap_s, 0.0)], line, PRESETS.get(preset)
    )


@pytest.mark.parametrize(
    ("preset", "gradients_s", "options", "expected_s"),
    [
        ("exact", 3, {}, 4),
        ("exact", 2, {"islands": 4}, 4),
        ("exact", 2, {"overlap_s": 0.5}, 2.5),
        ("diloco", 100, {}, 3),
        ("diloco", 100, {"islands": 3}, 5),
        ("noloco", 100, {"islands": 8}, 2),
        ("co2", 90, {}, 1),
        ("co2", 192, {}, 2),
        ("delta", 3, {}, 1),
        ("delta", 8, {}, 2),
        ("streaming", 100, {}, 1),
        ("fedavg", 20, {}, 2),
        ("coded", 0.5, {"islands": 4}, 3.5),
    ],
)
def test_a_policy_waits_for_what_it_cannot_hide(work, preset, gradients_s, options, expected_s):
    assert exchange(work, preset, gradients_s, **options).step_s == pytest.approx(expected_s, rel=0.02)


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"byte"}))
def test_every_preset_is_priced_and_a_slower_link_never_helps(work, preset):
    fast, slow = (exchange(work, preset, seconds, islands=4).step_s for seconds in (1e-6, 1e5))
    assert 0.999 < fast < slow


def test_auto_takes_exact_gradients_only_where_they_are_cheap(work):
    assert exchange(work, None, 0.01).settings.kind == "exact"
    slow = exchange(work, None, 100)
    assert slow.settings.codec == "lowrank" and slow.step_s == pytest.approx(1)


@pytest.mark.parametrize("preset", ["lowrank", "sparseloco", "delta"])
def test_messages_have_the_size_that_the_real_model_gives(preset, tmp_path):
    from families import tiny_model

    from atoll.core.flat_index import FlatIndex

    (model := tiny_model(hidden_size=128, intermediate_size=256, head_dim=32)).config.save_pretrained(tmp_path)
    layout = FlatIndex({name: tuple(parameter.shape) for name, parameter in model.named_parameters()})
    real = PRESETS[preset].make_codec(layout, torch.device("cpu")).encode(torch.randn(layout.size))
    compact = sync.trained_layout(StepWorkload(read_shape(str(tmp_path), False), 8, 8, 8))
    assert sync.message_bytes(PRESETS[preset], compact) == pytest.approx(real.numel(), rel=0.04)


def test_random_faults_give_the_goodput_and_the_interval_of_the_formulas():
    between_s, saving = H100.mtbf_s / 1000, CheckpointCosts(30.0, 30.0)
    life = simulate_lifetime([[H100] * 1000], 180.0, None, None, 0)
    interval_s = life.best_interval(1.0, saving, DAY_S)
    assert interval_s == pytest.approx(math.sqrt(2 * 30 * between_s), rel=0.3)
    # Daly (2006), with a restart of 300 s that can itself be struck.
    daly = interval_s / (between_s * math.exp(300 / between_s) * math.expm1((interval_s + 30) / between_s))
    assert life.goodput([1.0], interval_s, saving, 0.0) == pytest.approx(daly, abs=0.005)


def test_a_trace_costs_a_fleet_one_share_and_an_island_everything():
    machine, saving = replace(H100, restart_s=0.0), CheckpointCosts(0.0, 0.0)
    spot = FaultTrace({0: [(100.0, 600.0)]}, 2, 1000.0, True)
    assert simulate_lifetime([[machine] * 2], 0, spot, None, 0).goodput([1.0], 1, saving, 0) == pytest.approx(
        0.5, abs=0.01
    )
    assert simulate_lifetime([[machine]] * 2, 0, spot, None, 0).goodput([0.5] * 2, 300, saving, 0) == pytest.approx(
        0.75, abs=0.01
    )
    assert simulate_lifetime([[machine] * 2], 0, spot, 1, 0).goodput([1.0], 1, saving, 0) == pytest.approx(1, abs=0.01)
    assert simulate_lifetime([[machine] * 2], 0, spot, None, 0).goodput([1.0], 300, saving, 0) == pytest.approx(
        0.3, abs=0.01
    )


@pytest.mark.parametrize("count", [1, 7, 40, 5000])
def test_a_trace_keeps_its_rate_for_each_machine_at_any_size(count):
    faults = FaultTrace({n: [(n * 1e5, n * 1e5 + 5)] for n in range(10)}, 40, 1e6, False)
    life = simulate_lifetime([[replace(H100, restart_s=0.0)] * count], 0, faults, None, 0)
    assert life.num_faults / life.length_s / count == pytest.approx(10 / 40 / 1e6, rel=0.15)


@given(st.lists(st.tuples(st.floats(0.01, 100), st.integers(1, 5)), min_size=1, max_size=4), st.integers(20, 500))
def test_rows_cover_the_batch_and_none_could_end_sooner(kinds, batch):
    speeds, counts = map(list, zip(*kinds, strict=True))
    rows = share_batch(batch, speeds, counts)
    assert min(rows) >= 1 and sum(own * count for own, count in zip(rows, counts, strict=True)) >= batch
    end = max((own / speed for own, speed in zip(rows, speeds, strict=True) if own > 1), default=0)
    assert sum(max(int(end * speed * (1 - 1e-9)), 1) * count for speed, count in kinds) < batch or not end


@pytest.mark.parametrize("pp", [1, 2])
def test_requests_wait_as_in_a_queue(work, pp):
    """A pass takes a second whatever it holds, and only one request runs at a time."""
    replica = ReplicaCost(work.shape, replace(FREE, attention_flops=math.inf, block_overhead_s=1 / 32), 1, pp)
    calls = [TracedRequest(0.0, 10, 3), TracedRequest(0.5, 10, 3), TracedRequest(100.0, 10, 3)]
    served = simulate_replica(
        replica, SchedulerLimits(10, 512, 1, depth=pp, prefix_cache=False), calls, 3.0, 10.0, math.inf
    )
    assert served.latencies == [pytest.approx(times, rel=0.01) for times in ((1, 1), (3.5, 1), (1, 1))]
    assert served.misses == 1
