"""The checkpoint with the best held-out result is kept, wherever checkpoints are kept."""

import json
import signal

import pytest
from faults import hung_store, signal_at
from processes import events, lines, until
from results import wait
from safetensors.torch import load_file

from atoll.checkpoint.best import best_of, read_scores

OPTIONS = {"steps": 20, "eval_every": 2, "keep_checkpoints": 1, "schedule": "constant", "warmup": 0}


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory):
    """The held-out answers share some letters with the trained ones, so their loss falls and then rises."""
    folder = tmp_path_factory.mktemp("overfitting")
    for name, answer in ("data", "ab" * 20), ("eval_data", "ab" * 13 + "xyzuvw" * 2 + "ba" * 3):
        (folder / f"{name}.jsonl").write_text((json.dumps({"prompt": "Say", "completion": answer}) + "\n") * 4)
    return OPTIONS | {name: folder / f"{name}.jsonl" for name in ("data", "eval_data")} | {"lr": 0.03}


def best_step(run):
    losses = {line["step"]: line["eval_loss"] for line in lines(run, "eval_loss")}
    step = min(losses, key=losses.get)
    assert 0 < step <= 14, losses
    return step


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def test_it_is_kept_named_and_exported(overfitting, recipe, command, tmp_path):
    run = tmp_path / "run"
    options = recipe | overfitting | {"out": run}
    result = json.loads(command("train", json=True, **options))
    step = best_step(run)
    assert steps_in(run / "checkpoints") == [step, 20]
    assert result["best_step"] == step and result["best_eval_loss"] < result["eval_loss"]
    assert f"{result['best_eval_loss']:.4f}, at step {step}" in (summary := command("train", **options))
    assert result["best_checkpoint"] in summary

    command("export", result["best_checkpoint"], out=tmp_path / "best")
    evaluated = command("eval", model=tmp_path / "best", data=options["eval_data"], dtype="float32", json=True)
    assert json.loads(evaluated)["loss"] == pytest.approx(result["best_eval_loss"], rel=1e-4)


def test_a_run_without_evaluation_names_none(recipe, command, tmp_path):
    result = json.loads(command("train", json=True, out=tmp_path / "run", **recipe | {"steps": 1}))
    assert (result["best_step"], result["best_eval_loss"], result["best_checkpoint"]) == (None, None, None)


def test_it_outlasts_resumes_and_the_loss_of_the_disk(overfitting, start, train, tmp_path):
    store = tmp_path / "store"
    options = overfitting | {"store": store, "checkpoint_every": 3}
    for step in (15, 17):
        start(prepare=[signal_at(step, signal.SIGTERM)], **options).wait(143)
    step = best_step(tmp_path / "run")
    assert steps_in(tmp_path / "run/checkpoints") == steps_in(store) == [step, 17]
    elsewhere = train("elsewhere", **options)
    assert steps_in(elsewhere / "checkpoints") == steps_in(store) == [step, 20]
    path = f"checkpoints/step-{step:08d}/weights.safetensors"
    kept, downloaded = load_file(tmp_path / "run" / path), load_file(elsewhere / path)
    assert kept.keys() == downloaded.keys() and all(kept[name].equal(downloaded[name]) for name in kept)


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["exact", "delta"])
def test_it_reaches_a_store_that_was_busy_at_the_time(sync, overfitting, fleet, train, tmp_path):
    store = tmp_path / "store"
    cues = {index: [hung_store(tmp_path / "go")] for index in range(2)}
    islands = fleet(2, cues=cues, sync=sync, store=store, **overfitting)
    until(lambda: events(tmp_path / "island0", "finished") or not islands[0].process.is_alive())
    (tmp_path / "go").touch()
    wait(islands)
    step = best_step(tmp_path / "island0")
    assert step > 2
    for run in tmp_path / "island0", tmp_path / "island1", train("elsewhere", store=store, **overfitting):
        assert steps_in(run / "checkpoints") == [step, 20]


def test_rewards_rank_the_other_way_and_unknown_results_do_not_count(tmp_path):
    results = [(0, 0.9), (1, 0.2), (2, 0.7), (3, None), (4, 0.7), (5, 0.1)]
    text = "".join(json.dumps({"step": step, "eval_reward": reward}) + "\n" for step, reward in results)
    (tmp_path / "metrics.jsonl").write_text(text + '{"step": 6, "eval_reward": 1')
    scores = read_scores(tmp_path / "metrics.jsonl")
    assert (best_of(range(7), scores), best_of([3, 4, 5], scores), best_of([0, 3], scores)) == (2, 4, None)
