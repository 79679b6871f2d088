"""The summary of a run, and its trackers."""

import json
import re
import shutil

import pytest
from processes import column

from atoll.checkpoint.best import read_scores
from atoll.cli.results import results_in_words

STEADY = {"schedule": "constant", "warmup": 0}


def test_only_held_out_rows_are_compared(command, recipe, chats, tmp_path):
    def summary(**options):
        return command("train", **recipe | STEADY | {"out": tmp_path / "run"} | options)

    assert re.search(r"Held-out loss: [\d.]+ before, [\d.]+ after", text := summary(steps=2, eval_data=chats))
    assert text.count("before") == 1
    assert f"Training loss in the last step: {column(tmp_path / 'run')[-1]:.4f}." in text

    other_rows = {"steps": 3, "eval_data": chats, "eval_rows": 2}
    text = summary(**other_rows)
    assert "before" not in text and "Held-out loss after training" in text
    result = json.loads(summary(**other_rows, json=True))
    assert result["first_eval_loss"] is None and result["first_loss"] == column(tmp_path / "run")[0]
    assert list(read_scores(tmp_path / "run/metrics.jsonl")) == [3]


def test_the_rewards_of_two_batches_are_not_compared():
    result = {"first_reward": 0.825, "reward": 0.875, "first_eval_reward": None, "eval_reward": None}
    assert results_in_words(result, "reward") == ["Training reward in the last step: 0.8750."]


@pytest.fixture
def wandb_log(monkeypatch):
    """The run id and step of each loss that is given to W&B, which stays offline."""
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    logged = []
    log = wandb.Run.log

    def record(run, values, step):
        logged.append((run.id, step))
        log(run, values, step=step)

    monkeypatch.setattr(wandb.Run, "log", record)
    return logged


@pytest.mark.slow
def test_a_resumed_run_is_one_run_with_each_step_once(train, wandb_log):
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    options = STEADY | {"report_to": ("tensorboard", "wandb"), "checkpoint_every": 2}
    run = train(steps=4, **options)
    shutil.rmtree(run / "checkpoints/step-00000004")  # As if it had been killed before that was written.
    (run / "wandb/run-id").unlink()  # As in a run of the first release.
    train(steps=5, **options)
    for synced in run.glob("wandb/offline-run-*"):
        shutil.rmtree(synced)
    train(steps=6, **options)

    steps = [1, 2, 3, 4, 5, 6]
    assert wandb_log == [(wandb_log[0][0], step) for step in steps]
    folder = str(run / "tensorboard")
    assert [event.step for event in event_accumulator.EventAccumulator(folder).Reload().Scalars("loss")] == steps
    assert [event.step for event in plugin_event_accumulator.EventAccumulator(folder).Reload().Tensors("loss")] == steps


@pytest.mark.slow
def test_a_new_machine_continues_the_wandb_run_of_its_store(train, wandb_log, tmp_path):
    options = STEADY | {"report_to": ("wandb",)}
    train("first", steps=1, store=tmp_path / "store", **options)
    train("second", steps=2, store=tmp_path / "store", **options)
    train("unrelated", steps=1, **options)
    first, second, unrelated = wandb_log
    assert second == (first[0], 2) and unrelated[0] != first[0]
