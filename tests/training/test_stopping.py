"""A stop signal saves and exits in every phase, and what becomes of the output decides nothing."""

import os
import signal

import pytest
from families import assert_same_weights
from faults import hold_at, signal_at
from processes import column, events, lines, until
from results import assert_matches
from stop_cues import BROKEN_OUTPUTS, deaf_in, hanging_in, nohup, overdue_in

EVALUATED = {"steps": 4, "holdout": 3, "eval_every": 2}
SHARDED = "atoll.training.executors.sharded.executor.ShardedExecutor"


def results(run):
    return [{key: line.get(key) for key in ("step", "loss", "eval_loss", "tokens")} for line in lines(run, "step")]


def evaluated_steps(run):
    return [line["step"] for line in lines(run, "eval_loss")]


@pytest.mark.parametrize("output", BROKEN_OUTPUTS)
def test_ctrl_c_saves_whatever_became_of_the_output(output, start, tmp_path):
    start(prepare=[BROKEN_OUTPUTS[output], signal_at(3, signal.SIGINT)]).wait(130)
    assert (tmp_path / "run/checkpoints/step-00000003/checkpoint.json").exists()


@pytest.mark.parametrize(
    ("output", "options"),
    [
        *((output, {}) for output in BROKEN_OUTPUTS),
        ("dead_pipe", {"json": True}),
        ("dead_pipe", {"layout": "fsdp=2"}),
        pytest.param("dead_pipe", {"islands": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_run_finishes_whatever_became_of_the_output(output, options, start, tmp_path):
    start(prepare=[BROKEN_OUTPUTS[output]], steps=2, **options).wait()
    assert (tmp_path / "run/model/model.safetensors").exists()
    assert not events(tmp_path / "run", "restart")


def test_json_that_meets_a_full_disk_is_a_failure(start, tmp_path):
    start(prepare=[BROKEN_OUTPUTS["full_disk"]], steps=2, json=True).wait(1)
    assert (tmp_path / "run/model/model.safetensors").exists()


@pytest.mark.parametrize("then", [signal.SIGHUP, signal.SIGTERM])
def test_a_hangup_saves_and_is_never_one_of_two_signals(then, start):
    stopped = start(prepare=[signal_at(3, signal.SIGHUP, then, signal.SIGHUP)]).wait(129)
    assert "with step 3 saved" in stopped.errors


def test_a_hangup_of_the_process_group_saves_a_sharded_run(start, tmp_path):
    island = start(prepare=[os.setpgrp], layout="fsdp=2", steps=10**6, compile="never")
    until(lambda: lines(tmp_path / "run"))
    os.killpg(island.process.pid, signal.SIGHUP)
    assert " saved. " in island.wait(129).errors


def test_a_run_under_nohup_goes_on(start, tmp_path):
    start(prepare=[nohup, signal_at(3, signal.SIGHUP)]).wait()
    assert column(tmp_path / "run", "step")[-1] == 8


@pytest.mark.parametrize(
    ("cue", "options", "saved", "evaluated"),
    [
        (overdue_in("atoll.training.learner.Learner.evaluate", 1), {}, 0, []),
        (overdue_in("atoll.training.learner.Learner.evaluate", 2), {}, 2, [0]),
        (overdue_in("atoll.training.learner.Learner.evaluate", 3), {}, 4, [0, 2]),
        (overdue_in("atoll.training.learner.Learner.compute_gradients", 2), {}, 1, [0]),
        (overdue_in("atoll.training.learner.Learner.evaluate", 2), {"sweep": "lr=0.01,0.02", "lr": None}, 4, [0]),
        (overdue_in("atoll.training.learner.Learner.evaluate", 2), {"optimizer": "zo"}, 2, [0]),
        (
            overdue_in("atoll.methods.zeroth_order.layerwise.PerturbedLayerwiseExecutor.perturbed_losses", 2),
            {"optimizer": "zo", "zo_directions": 1},
            1,
            [0],
        ),
    ],
    ids=["first evaluation", "evaluation", "last evaluation", "step", "sweep", "zo evaluation", "zo step"],
)
def test_long_work_is_dropped_and_the_resumed_run_does_it(cue, options, saved, evaluated, start, train, tmp_path):
    options = EVALUATED | options
    stopped = start(prepare=[cue], **options).wait(143)
    assert (f"with step {saved} saved" if saved else "Stopped. Run") in stopped.errors
    assert evaluated_steps(tmp_path / "run") == evaluated
    run, clean = train(**options), train("clean", **options)
    assert results(run) == results(clean)
    assert_same_weights(run, clean)


@pytest.mark.parametrize(
    ("layout", "phase", "number", "saved"),
    [("fsdp=2", "learn", 2, 1), ("pp=2", "learn", 2, 1), ("tp=2", "evaluate", 2, 2)],
)
def test_all_ranks_drop_long_work_together(layout, phase, number, saved, start, train, tmp_path):
    # AdamW would amplify the rounding of gradients that are nearly zero.
    options = EVALUATED | {"batch": 6, "optimizer": "sgd", "lr": 0.5}
    sharded = options | {"layout": layout, "micro_batches": 3}
    # After the learner's own check, so that the ranks are at work.
    calls = number + (1 if phase == "learn" else 2)
    stopped = start(prepare=[overdue_in(f"{SHARDED}._compute", calls)], **sharded).wait(143)
    assert f"with step {saved} saved" in stopped.errors
    assert evaluated_steps(tmp_path / "run") == [0]
    start(**sharded).wait()
    assert_matches(tmp_path / "run", clean := train("clean", **options))
    assert_same_weights(tmp_path / "run", clean, 2e-5)


def test_an_island_does_not_wait_for_another_islands_long_step(fleet, train, tmp_path):
    first, second = fleet(
        2, cues={0: [signal_at(3, signal.SIGTERM)], 1: [hold_at(3, tmp_path / "go")]}, sync="exact", share="equal"
    )
    assert "with step 2 saved" in first.wait(143).errors
    (tmp_path / "go").touch()
    second.wait()
    assert_matches(tmp_path / "island1", train("clean"))


def test_a_stop_does_not_wait_for_the_compiler(start):
    stopped = start(
        prepare=[deaf_in("atoll.kernels.reference.backend.best_seconds")], compile="always", dtype="bfloat16"
    )
    assert "is dropped" in stopped.wait(143).errors


@pytest.mark.parametrize(
    "target",
    [
        "atoll.data.prepare.select_rows",
        "atoll.training.task.build_learner",
        "atoll.training.artifacts.export.write_model",
        "atoll.training.run.generate_sample",
    ],
)
def test_a_stop_outside_training_exits_cleanly(target, start, train, tmp_path):
    # Data that an earlier test has put in the token cache would not be read.
    environment = {"ATOLL_CACHE": str(tmp_path / "cache")} if target.startswith("atoll.data") else None
    stopped = start(prepare=[hanging_in(target)], environment=environment, steps=2, sample="Say").wait(143)
    assert "atoll: stopped." in stopped.errors
    assert not list(tmp_path.rglob(".partial-*"))
    assert results(train(steps=2)) == results(train("clean", steps=2))


@pytest.mark.slow
def test_a_library_call_that_cannot_be_interrupted_is_not_waited_for(start):
    start(prepare=[deaf_in("atoll.training.task.build_learner")]).wait(143)
