"""`--metric` hands the trained weights to an engine on the trainer's device."""

import json

import pytest
from families import save_model
from processes import events

import atoll
from atoll.scoring.stored import read_completions

STEPS = 4


@pytest.mark.parametrize("recipe", [{}, {"lora": 4}], ids=["full", "lora"])
def test_completions_are_those_of_the_exported_model_on_a_cpu(recipe, device, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt, "completion": "abab"}) + "\n" for prompt in ("x", "yz")))
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    scoring = {"data": data, "metric": "chrf", "metric_tokens": 3, "dtype": "float32"}
    run = tmp_path / "run"
    atoll.train(model=model, eval_data=data, steps=STEPS, lr=0.05, out=run, **scoring, **recipe)
    assert f"on {device.type}" in events(run, "loaded")[0]["message"]
    before, after = ([each.completion for each in read_completions(run, step)] for step in (0, STEPS))
    on_cpu = atoll.evaluate(model=run / "model", device="cpu", **scoring)["completions"]
    assert before != after == [each["completion"] for each in on_cpu]
