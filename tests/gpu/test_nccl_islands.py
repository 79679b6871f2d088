"""Islands that exchange through NCCL while one of them stalls, freezes or dies, against one process on the CPU."""

import math
import signal

import pytest
import torch.distributed as dist
from families import assert_same_weights
from faults import hold_at, signal_at
from gpu.nccl_faults import fail_to_connect, hang_in_abort, note_launches
from gpu.one_gpu import as_local_island, share_gpu
from processes import column, events, lines, until
from results import assert_matches, wait

import atoll

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")
# AdamW would magnify the rounding of a real GPU.
RECIPE = {"steps": 6, "batch": 3, "seq_len": 32, "optimizer": "sgd", "lr": 0.1}


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone") / "run"
    atoll.train(**recipe | RECIPE, out=out, device="cpu")
    return out


@pytest.fixture
def islands(fleet, tmp_path):
    def islands(count, cues, **options):
        steps = {
            index: [share_gpu, as_local_island, note_launches(tmp_path / f"launches{index}"), *cues.get(index, ())]
            for index in range(count)
        }
        return fleet(count, cues=steps, failure_timeout=100, **RECIPE | options)

    return islands


def num_launches(folder, index):
    return len((folder / f"launches{index}").read_text().splitlines())


def kill_when_awaited(victim, folder):
    """The victim is the last island. The first has then queued a collective in which it will never take part."""
    last = len(list(folder.glob("launches*"))) - 1
    until(lambda: victim.is_stopped and num_launches(folder, 0) > num_launches(folder, last))
    victim.signal(signal.SIGKILL)


def test_the_survivors_of_a_frozen_island_repeat_the_step(islands, alone, tmp_path):
    *survivors, victim = islands(3, {2: [signal_at(3, signal.SIGSTOP)]}, sync="exact", share="equal")
    kill_when_awaited(victim, tmp_path)
    wait(survivors)
    run = tmp_path / "island0"
    assert column(run, "islands") == [3] * 2 + [2] * 4
    assert num_launches(tmp_path, 0) >= RECIPE["steps"] + 1, "The second generation uses NCCL too."
    assert_matches(run, alone)
    assert_same_weights(run, tmp_path / "island1")


def test_a_message_that_was_cut_off_is_not_merged(islands, alone, tmp_path):
    survivor, victim = islands(2, {1: [hold_at(3, tmp_path / "never")]}, sync="delta")
    until(lambda: num_launches(tmp_path, 0) == 3)
    victim.signal(signal.SIGKILL)
    survivor.wait()
    run = tmp_path / "island0"
    assert len(events(run, "interrupted")) == 1
    assert all(map(math.isfinite, column(run)))
    assert column(run) == pytest.approx(column(alone), rel=0.05)


def test_an_island_takes_over_from_one_that_stalls(islands, alone, tmp_path):
    run = tmp_path / "island0"
    go = tmp_path / "go"
    both = islands(2, {1: [hold_at(4, go)]}, sync="exact")
    until(lambda: len(lines(run)) >= 5 or not both[0].process.is_alive())
    go.touch()
    wait(both)
    assert events(run, "takeover") and len(events(run, "epoch")) == 1
    assert num_launches(tmp_path, 0) == num_launches(tmp_path, 1) > 0
    assert_matches(run, alone)
    assert_same_weights(run, tmp_path / "island1")


def test_an_island_whose_abort_hangs_gives_up(islands, tmp_path):
    stuck, victim = islands(2, {0: [hang_in_abort], 1: [signal_at(1, signal.SIGSTOP)]}, sync="exact")
    kill_when_awaited(victim, tmp_path)
    assert "stuck in NCCL" in stuck.wait(1).errors


def test_islands_use_gloo_if_nccl_keeps_failing(islands, alone, tmp_path):
    wait(islands(2, {0: [fail_to_connect], 1: [fail_to_connect]}, sync="exact"))
    run = tmp_path / "island0"
    assert column(run, "islands") == [2] * 6
    assert any(
        "use gloo" in event["message"] for index in (0, 1) for event in events(tmp_path / f"island{index}", "warning")
    )
    assert_matches(run, alone)
