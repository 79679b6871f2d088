"""Functions and objectives that exist only in the calling process, as those of a notebook's cells do."""

import threading
from dataclasses import dataclass

import datasets
import pandas as pd
import pytest
from families import assert_same_weights, tiny_model
from processes import column
from rollouts import groups_of

import atoll
from atoll.config.parts import OBJECTIVES, PartSpec
from atoll.core import python_objects

pytestmark = pytest.mark.slow

SGD = {"optimizer": "sgd", "clip": 0, "weight_decay": 0, "steps": 2}


def scaled_class(default):
    @dataclass(frozen=True)
    class Scaled(atoll.Objective):
        factor: float = default

        def token_losses(self, logprobs, extras):
            return -self.factor * logprobs

    return Scaled


@pytest.mark.parametrize(
    ("objective", "options"),
    [(scaled_class(2.0), {}), (scaled_class(5.0)(factor=2.0), {"layout": "pp=2", "islands": 2})],
    ids=["class", "instance on the ranks of islands"],
)
def test_twice_the_loss_trains_as_twice_the_learning_rate_does(objective, options, recipe, rows, tmp_path):
    """These processes also call a metric that is a closure."""
    atoll.train(**recipe | SGD | {"lr": 0.2, "out": tmp_path / "plain"})
    offset = 10
    metric = {"length": lambda completion, row: offset + len(row["completion"])}
    evaluation = {"eval_data": rows[:2], "metric": metric, "metric_tokens": 2}
    result = atoll.train(**recipe | SGD | {"lr": 0.1}, objective=objective, **evaluation, **options)
    assert result.first_metrics == result.metrics == {"length": offset + (2 + 4) / 2}
    assert column(recipe["out"]) == pytest.approx([2 * loss for loss in column(tmp_path / "plain")], rel=1e-4)
    assert_same_weights(recipe["out"], tmp_path / "plain", 2e-5)


def test_another_rank_makes_a_class_with_the_same_settings():
    scaled = scaled_class(2.0)
    with python_objects.holding(scaled):
        assert OBJECTIVES.make(PartSpec.of(scaled(factor=3.0)), atoll.Objective) == scaled(factor=3.0)


def test_metrics_get_the_completions_that_generate_gives(model, rows):
    seen = []

    def record(completion, row):
        seen.append(completion)
        return len(row["completion"])

    options = {"model": model, "dtype": "float32"}
    metrics = ["exact", record, lambda completion, row: True]
    result = atoll.evaluate(data=pd.DataFrame(rows[:2]), metric=metrics, metric_tokens=3, **options)
    assert result["metrics"] == {"exact": 0, "record": 3, "lambda": 1}
    outputs = atoll.generate(prompts=rows[:2], max_tokens=3, temperature=0, **options)["outputs"]
    assert seen == [output["text"].strip() for output in outputs]


def test_a_loss_of_whole_pairs_trains_as_the_built_in_one_does(recipe, rows, tmp_path):
    class OwnSimpo(atoll.Objective):
        corpus_kind = "pairs"

        def row_losses(self, logprobs, extras, rows):
            chosen, rejected = rows.mean(logprobs).unbind(1)
            return (0.5 - 2 * (chosen - rejected)).exp().log1p()

    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in rows]
    options = recipe | SGD | {"data": pd.DataFrame(pairs)}
    atoll.train(**options, objective=OwnSimpo)
    atoll.train(**options | {"out": tmp_path / "built-in"}, objective="simpo")
    assert column(recipe["out"]) == pytest.approx(column(tmp_path / "built-in"), rel=1e-5)
    assert_same_weights(recipe["out"], tmp_path / "built-in", 1e-6)


@pytest.mark.parametrize(
    ("method", "losses", "message"),
    [
        ("token_losses", lambda self, logprobs, extras: -logprobs.mean(), "one loss for each of the .* tokens"),
        ("row_losses", lambda self, logprobs, extras, rows: -logprobs, "one loss for each of the .* rows"),
        ("token_losses", lambda self, logprobs, extras: -logprobs.detach(), "no gradient"),
    ],
    ids=["mean", "tokens for rows", "detached"],
)
def test_losses_that_would_train_wrongly_are_refused(method, losses, message, recipe):
    with pytest.raises(atoll.UserError, match=rf"Own\.{method} .*{message}"):
        atoll.train(**recipe, objective=type("Own", (atoll.Objective,), {method: losses}))


def test_a_run_exports_without_its_objective_but_resumes_only_with_it(recipe, tmp_path):
    run = recipe["out"]
    scaled = scaled_class(2.0)
    atoll.train(**recipe | SGD, objective=scaled())
    atoll.export(run, out=tmp_path / "exported/model")
    assert_same_weights(tmp_path / "exported", run)
    with pytest.raises(atoll.UserError, match="objective"):
        atoll.train(**recipe | SGD, objective=scaled(factor=3.0))
    with pytest.raises(atoll.UserError, match="Pass the object again"):
        atoll.train(run / "config.toml")
    with pytest.raises(atoll.UserError, match=r"subclass of atoll\.Objective"):
        atoll.train(**recipe, objective=len)
    with pytest.raises(atoll.UserError, match="beta sets only"):
        atoll.train(**recipe, objective=scaled(), beta=0.1)
    assert atoll.train(run / "config.toml", objective=scaled_class(2.0)(), steps=3).steps == 3


def test_what_a_trainer_of_trl_takes_is_refused_with_the_way_to_give_it(recipe):
    with pytest.raises(atoll.UserError, match=r"no option train_dataset\. Give data"):
        atoll.train(**recipe, train_dataset=[])
    with pytest.raises(atoll.UserError, match=r"model cannot be a LlamaForCausalLM\. Call its save_pretrained"):
        atoll.train(**recipe | {"model": tiny_model()})


@pytest.fixture
def rl_recipe(recipe):
    prompts = datasets.Dataset.from_list([{"prompt": f"Say {number}", "bonus": number} for number in range(6)])
    return recipe | {"data": prompts, "batch": 2, "group_size": 2, "max_tokens": 4}


def test_a_closure_is_a_reward_and_a_callback_stops_rl(rl_recipe):
    offset = 100

    def stop(metrics):
        if metrics["step"] == 2:
            raise atoll.StopTraining

    result = atoll.rl(
        **rl_recipe, holdout=2, reward=lambda completion, row: offset + row["bonus"] + len(completion), on_step=stop
    )
    assert result["steps"] == 2
    assert result["eval_reward"] >= offset
    groups = groups_of(rl_recipe["out"])
    assert groups
    for group in groups:
        assert group["rewards"] == [offset + group["row"] + len(text) for text in group["answers"]]


def test_a_reward_that_cannot_be_sent_to_its_process_is_refused(rl_recipe):
    lock = threading.Lock()
    with pytest.raises(atoll.UserError, match="cannot be sent"):
        atoll.rl(**rl_recipe, reward=lambda completion, row: lock.locked())
