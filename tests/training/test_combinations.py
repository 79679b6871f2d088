"""Sweeps, federated sites and zeroth-order training give one process's weights on every executor."""

import pytest
from alike import STEPS
from families import assert_same_weights
from processes import column, events
from results import assert_matches
from tiers import forced

EXECUTORS = [{"layout": "fsdp=2"}, {"layout": "pp=2"}, {"memory": "100GB"}]
# AdamW's state must stay with its own weights. At this learning rate it does not amplify rounding beyond the tolerance.
ADAMW = {"steps": 3, "holdout": 2, "checkpoint_every": 2}
TOLERANCE = 2e-4


def train_in_two_parts(start, tmp_path, options, executor):
    """The second part resumes from the first's checkpoint."""
    for steps in (2, 3):
        start(prepare=[forced()], **options | {"steps": steps}, **executor).wait()
    message = events(tmp_path / "run", "loaded")[0]["message"]
    assert ("layer-wise offloading" if "memory" in executor else "2 processes") in message
    return tmp_path / "run"


@pytest.mark.parametrize("executor", EXECUTORS, ids=str)
def test_a_sweep(executor, start, train, tmp_path):
    options = ADAMW | {"sweep": "lr=0.001,0.0003", "lr": None, "schedule": "constant", "warmup": 0}
    run = train_in_two_parts(start, tmp_path, options, executor)
    for lr in (0.001, 0.0003):
        alone = train(f"alone{lr}", **options | {"sweep": None, "lr": lr})
        assert column(run / f"sweep/lr={lr}") == pytest.approx(column(alone), rel=1e-4)
        assert_same_weights(run / f"sweep/lr={lr}", alone, TOLERANCE)


@pytest.mark.parametrize("executor", EXECUTORS, ids=str)
def test_a_federated_site(executor, start, train, tmp_path):
    options = ADAMW | {"sync": "fedavg", "sync_every": 2, "lr": 0.001, "schedule": "constant", "warmup": 0}
    run = train_in_two_parts(start, tmp_path, options, executor)
    alone = train("alone", **options)
    assert column(run) == pytest.approx(column(alone), rel=1e-4)
    assert_same_weights(run, alone, TOLERANCE)


def test_sharded_sites_average_as_single_processes_do(start, tmp_path):
    options = STEPS | {"sync": "fedavg", "sync_every": 2, "islands": 2}
    start("alone", **options).wait()
    start(layout="fsdp=2", **options).wait()
    assert column(tmp_path / "run") == pytest.approx(column(tmp_path / "alone"), rel=1e-4)
    assert_same_weights(tmp_path / "run", tmp_path / "alone", 2e-5)


def test_a_zeroth_order_sweep(train):
    options = {"optimizer": "zo", "steps": 3, "holdout": 2}
    run = train(sweep="lr=0.001,0.0003", lr=None, **options)
    for lr in (0.001, 0.0003):
        alone = train(f"alone{lr}", lr=lr, **options)
        assert_matches(run / f"sweep/lr={lr}", alone)
        assert_same_weights(run / f"sweep/lr={lr}", alone)
