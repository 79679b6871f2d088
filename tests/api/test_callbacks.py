"""`on_step` and `on_eval` see what the log holds, and may end the run."""

import asyncio

import pytest
from families import assert_same_weights
from processes import column, lines

import atoll

pytestmark = pytest.mark.slow


def raising(error, step, seen):
    def callback(metrics):
        seen.append(metrics)
        if metrics["step"] == step:
            raise error

    return callback


def test_stopping_exports_that_step_and_the_next_call_goes_on(recipe, rows, tmp_path):
    run = recipe["out"]
    options = recipe | {"eval_data": rows[:3]}
    steps = []
    evaluations = []
    result = atoll.train(**options, on_step=raising(atoll.StopTraining, 3, steps), on_eval=evaluations.append)
    assert (result.steps, result.stopped_early) == (3, True)
    assert [line["loss"] for line in steps] == column(run)
    assert [line["step"] for line in evaluations] == [0, 3]
    exported = atoll.evaluate(model=run / "model", data=rows[:3], dtype="float32")
    assert result.eval_loss == evaluations[-1]["eval_loss"] == pytest.approx(exported["loss"], rel=1e-4)

    result = atoll.train(**options)
    assert (result.steps, result.stopped_early) == (8, False)
    atoll.train(**options | {"out": tmp_path / "whole"})
    assert_same_weights(run, tmp_path / "whole")


@pytest.mark.parametrize(("step", "last_step"), [(0, 1), (4, 4)])
def test_an_evaluation_may_stop_the_run(step, last_step, recipe):
    result = atoll.train(**recipe, holdout=2, eval_every=2, on_eval=raising(atoll.StopTraining, step, []))
    assert result.steps == last_step == len(column(recipe["out"]))


def test_the_runs_of_a_sweep_stop_with_equally_many_steps(recipe):
    result = atoll.train(**recipe | {"lr": None}, sweep="lr=0.01,0.02", on_step=raising(atoll.StopTraining, 3, []))
    assert [len(column(recipe["out"] / "sweep" / name)) for name in result.runs] == [2, 2]
    assert result.loss is not None


@pytest.mark.parametrize("islands", [1, 2])
def test_an_error_is_raised_once_the_run_is_saved(islands, recipe):
    seen = []
    with pytest.raises(KeyError, match="oops") as raised:
        atoll.train(**recipe | {"steps": 500}, islands=islands, on_step=raising(KeyError("oops"), 2, seen))
    assert len(seen) == 2
    assert f"step {len(column(recipe['out']))} saved" in raised.value.__notes__[0]
    assert not (recipe["out"] / "model").exists()


def test_islands_that_step_alone_stop_together_and_evaluate_their_average(recipe, rows):
    run = recipe["out"]
    seen = []
    options = recipe | {"steps": 500, "islands": 2, "sync": "diloco", "eval_data": rows[:3], "eval_every": 1}
    result = atoll.train(**options, on_step=raising(atoll.StopTraining, 3, seen))
    assert 3 < result.steps < 10
    assert column(run / "islands/1") == column(run) == [line["loss"] for line in seen]
    assert lines(run, "eval_loss")[-1]["step"] == result.steps
    exported = atoll.evaluate(model=run / "model", data=rows[:3], dtype="float32")
    assert result.eval_loss == pytest.approx(exported["loss"], rel=1e-4)


def test_a_callback_that_cannot_be_called_is_refused_at_once(recipe):
    for callback in (lambda: None, "print"):
        with pytest.raises(atoll.UserError, match="on_step must be a function"):
            atoll.train(**recipe, on_step=callback)
    with pytest.raises(atoll.UserError, match="on_eval cannot be async"):
        atoll.train(**recipe, on_eval=asyncio.sleep)
    assert not recipe["out"].exists()
