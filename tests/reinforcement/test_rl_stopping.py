import signal
import time

import pytest
from processes import column, events, until
from stop_cues import BROKEN_OUTPUTS

from atoll.reinforcement.functions import FunctionPool

REWARDS = """
import pathlib, sys, time

def noisy(completion, row):
    print("noise" * 1000)
    print("noise", file=sys.stderr)
    return len(completion) % 3

def endless(completion, row):
    pathlib.Path(__file__).with_name("called").touch()
    time.sleep(600)
"""


@pytest.fixture
def reward_file(tmp_path):
    (tmp_path / "reward.py").write_text(REWARDS)
    return tmp_path / "reward.py"


@pytest.mark.parametrize("output", ["dead_pipe", "stalled_pipe"])
def test_a_reward_that_prints_scores_whatever_became_of_the_output(output, reward_file, start, tmp_path):
    start([BROKEN_OUTPUTS[output]], reward=f"{reward_file}:noisy", steps=2).wait()
    assert column(tmp_path / "run", "failed_groups") == [0, 0]


@pytest.mark.parametrize("holdout", [None, 2], ids=["rollouts", "evaluation"])
def test_a_stop_does_not_wait_for_rewards(holdout, reward_file, start, tmp_path):
    trainer = start(reward=f"{reward_file}:endless", call_timeout=600, holdout=holdout)
    until((tmp_path / "called").exists)
    trainer.signal(signal.SIGTERM)
    assert "Run the same command to resume" in trainer.wait(143).errors
    assert not events(tmp_path / "run", "unscored")


@pytest.mark.timeout(30)
def test_the_pool_closes_while_it_is_starting_a_process():
    pool = FunctionPool(timeout_s=10, max_processes=1)
    # The loop is held up, so that it begins the call and the closing in one iteration.
    pool.loop.call_soon_threadsafe(time.sleep, 0.1)
    call = pool.submit(pool.call("same_math", "1", "1"))
    pool.close()
    assert call.cancelled()
