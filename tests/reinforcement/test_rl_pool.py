"""`rl --pool`: the trainers hold stages, and the first stage's machine generates the rollouts."""

import signal

import pytest
from pools import signal_in_backward
from processes import column, events, free_address
from results import wait
from rollouts import assert_as_one_trainer

POOL = {"pool": True, "pool_codec": "fp32"}


@pytest.fixture
def start_pool(start, recipe, tmp_path):
    def start_pool(cues=((), ()), **options):
        address = free_address()
        first = start(cues[0], **POOL, **options, listen=address, min_islands=2, out=tmp_path / "first")
        return first, start(cues[1], **recipe | POOL | options, join=address, out=tmp_path / "second")

    return start_pool


def test_two_machines_give_the_rollouts_and_the_weights_of_one(start_pool, rl, tmp_path):
    wait(start_pool(kl=2, holdout=3))
    alone = rl("alone", kl=2, holdout=3)
    assert len(events(tmp_path / "first", "stages")[-1]["stages"]) == 2
    assert_as_one_trainer(tmp_path / "first", alone)
    assert_as_one_trainer(tmp_path / "second", alone)


@pytest.mark.parametrize("victim", [0, 1])
def test_either_machine_goes_back_and_finishes_without_the_other(start_pool, rl, tmp_path, victim):
    cues = [(), ()]
    cues[victim] = [signal_in_backward(4, signal.SIGKILL)]
    machines = start_pool(cues, checkpoint_every=2, steps=5)
    machines[victim].wait(-signal.SIGKILL)
    machines[1 - victim].wait()
    survivor = tmp_path / ("first" if victim else "second")
    assert column(survivor, "islands") == [2, 2, 1, 1, 1]
    assert_as_one_trainer(survivor, rl("alone", steps=5))


def test_a_joiner_with_other_options_is_refused(start, recipe, tmp_path):
    address = free_address()
    start(**POOL, listen=address, min_islands=2)
    joiner = start(**recipe | POOL | {"group_size": 2}, join=address, out=tmp_path / "second").wait(2)
    assert "--group-size is 2 here, but 4 in the run" in joiner.errors
