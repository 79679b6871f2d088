"""`--trainers`: several trainer islands, in real processes."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from processes import column, events, lines, until
from rollouts import assert_as_one_trainer, groups_of

from atoll.data.order import SampleOrder
from atoll.reinforcement.sample_log import SampleLog
from atoll.training.elastic.state_sender import StateSender
from atoll.training.telemetry.logger import encode_line

# It is slow until the file `hurry` is there, so that the run lasts until a trainer has been killed and is back.
PACED_REWARD = """
def score(completion, row):
    if not os.path.exists(os.path.join(os.path.dirname(__file__), "hurry")):
        time.sleep(0.5)
    return varied(completion, row)
"""


def test_two_trainers_give_the_weights_and_the_logs_of_one(start, rl, tmp_path):
    result = json.loads(start(trainers=2, kl=2, holdout=3, json=True).wait().output)
    run = tmp_path / "run"
    assert_as_one_trainer(run, rl("alone", kl=2, holdout=3))
    assert column(run, "islands") == [2] * 4
    assert {group["island"] for group in groups_of(run)} == {"island-0", "island-1"}
    assert result["samples"] == 48


def test_sharded_trainers_under_a_ceiling_resume_the_run_of_one_process(start, rl, tmp_path):
    rl(steps=2)
    start(trainers=2, layout="fsdp=2", memory="4GB").wait()
    run = tmp_path / "run"
    assert column(run, "islands") == [1, 1, 4, 4]
    assert_as_one_trainer(run, rl("alone"))


def test_each_trainer_has_its_own_worker_run_ahead(start, tmp_path):
    start(trainers=2, islands=4, steps=6).wait()
    run = tmp_path / "run"
    expected = [(step, row) for step in range(1, 7) for row in sorted(SampleOrder(24, 3, 0).rows(step))]
    assert [(group["step"], group["row"]) for group in groups_of(run)] == expected
    assert {group["island"] for group in groups_of(run)} == {"island-2", "island-3"}
    assert column(run, "islands") == [4] * 6
    assert max(column(run, "staleness")) == 1


def test_a_follower_gets_no_gradient_for_a_step_in_which_nothing_was_scored(rl, rewards, tmp_path, monkeypatch):
    (failing,) = SampleOrder(24, 1, 0).rows(2)
    score = f"def score(completion, row):\n    assert row['bonus'] != {failing}\n    return varied(completion, row)\n"
    (tmp_path / "failing.py").write_text(f"{rewards.read_text()}\n{score}")
    sent_steps = []
    monkeypatch.setattr(StateSender, "_keep_gradient", lambda sender, _: sent_steps.append(sender._state.step + 1))
    run = rl(reward=f"{tmp_path}/failing.py:score", batch=1, steps=3, optimizer="adamw", lr=0.001)
    assert column(run, "failed_groups") == [0, 1, 0]
    assert sent_steps == [1, 3]


def trainer_pid(launcher, folder):
    """A trainer holds its folder open."""
    for child in psutil.Process(launcher.process.pid).children():
        for descriptor in Path(f"/proc/{child.pid}/fd").iterdir():
            with suppress(OSError):  # It has been closed since.
                if descriptor.samefile(folder):
                    return child.pid


@pytest.mark.skipif(sys.platform != "linux", reason="It finds a trainer through /proc.")
@pytest.mark.parametrize("victim", ["islands/1", "."], ids=["second", "first"])
def test_the_run_goes_on_when_a_trainer_is_killed_and_takes_it_back(victim, start, rl, rewards, tmp_path):
    (tmp_path / "paced.py").write_text(rewards.read_text() + PACED_REWARD)
    run = tmp_path / "run"
    survivor = run if victim != "." else run / "islands/1"
    options = {"steps": 60, "lr": 0.01, "max_tokens": 4}
    launcher = start(trainers=2, reward=f"{tmp_path}/paced.py:score", **options)
    until(lambda: len(lines(run)) >= 2)
    os.kill(trainer_pid(launcher, run / victim), signal.SIGKILL)
    until(lambda: 1 in column(survivor, "islands"))
    until(lambda: column(survivor, "islands")[-1] == 2)
    (tmp_path / "hurry").touch()
    launcher.wait()
    islands = column(run, "islands")
    assert (islands[0], min(islands), islands[-1]) == (2, 1, 2)
    assert events(run, "restart")[0]["status"] == -signal.SIGKILL
    assert_as_one_trainer(run, rl("alone", **options))


def test_a_log_takes_the_steps_that_it_missed_from_the_trainer_that_has_most_of_them(tmp_path):
    def write(name, *steps):
        (tmp_path / name).write_text("".join(encode_line({"step": step, "from": name}) for step in steps))
        return tmp_path / name

    others = [write("killed", 1, 1, 2, 2, 3), write("late", 3, 3, 4, 4), tmp_path / "absent"]
    log = SampleLog(write("own", 1, 1, 9), others, step=1)
    log.append(4, [SimpleNamespace(line=encode_line({"step": 4, "from": "own"}))])
    found = [(line["step"], line["from"]) for line in lines(tmp_path, "step", "own")]
    assert found == [(1, "own"), (1, "own"), (2, "killed"), (2, "killed"), (3, "late"), (3, "late"), (4, "own")]
