"""--lora-targets, --lora-dropout, --rslora and --dora through the commands, on every executor."""

import json

import peft
import pytest
import tiers
from alike import STEPS
from families import assert_same_weights, save_model
from peft_adapters import assert_same_logits, save_adapter, stock_peft
from processes import column
from quantized import quantized_twins
from results import assert_matches, wait
from transformers import AutoModelForCausalLM

import atoll

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

BOTH_ENDS = "down_proj,o_proj,q_proj,up_proj,v_proj"
DORA = {"lora": 4, "lora_targets": BOTH_ENDS, "rslora": True, "dora": True}
EVERYTHING = DORA | {"lora_dropout": 0.2}


def test_stock_peft_loads_the_adapter_with_the_merged_models_logits(reference, chats, command):
    _, run = reference("llama", 2, {}, **EVERYTHING)
    settings = json.loads((run / "adapter/adapter_config.json").read_text())
    assert settings["target_modules"] == BOTH_ENDS.split(",")
    assert (settings["use_dora"], settings["use_rslora"], settings["lora_dropout"]) == (True, True, 0.2)
    assert_same_logits(stock_peft(run / "adapter"), AutoModelForCausalLM.from_pretrained(run / "model"))
    assert "packed micro-batches" in (run / "events.jsonl").read_text()


def test_dropout_acts_only_in_training(reference):
    _, dropped = reference("llama", 2, {}, **EVERYTHING)
    _, plain = reference("llama", 2, {}, **DORA)
    assert column(dropped, "eval_loss")[0] == column(plain, "eval_loss")[0]
    assert column(dropped, "grad_norm")[0] != pytest.approx(column(plain, "grad_norm")[0], rel=1e-3)


@pytest.mark.parametrize("how", ["micro-batches", "offloaded"])
def test_the_result_does_not_depend_on_the_micro_batches_or_on_offloading(how, reference, train, monkeypatch):
    model, alone = reference("llama", 2, {}, **EVERYTHING)
    tiers.force(monkeypatch.setattr)
    options = {"memory": "8GB"} if how == "offloaded" else {"micro_tokens": 16, "recompute": "all"}
    run = train(model=model, **STEPS, **EVERYTHING, **options)
    assert_matches(run, alone)
    assert_same_weights(run, alone, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2", {"overlap": "tiles"}),
        ("tp=2,pp=2", {"overlap": "halves"}),
        ("cp=2", {"split_rows": "all"}),
        ("fsdp=2", {}),
    ],
)
def test_the_result_does_not_depend_on_the_layout(layout, options, compare):
    compare("llama", layout, shared=EVERYTHING, **options)


@pytest.mark.slow
def test_a_joiner_takes_the_options_from_the_run(reference, fleet, tmp_path):
    model, alone = reference("llama", 2, {}, **EVERYTHING)
    wait(fleet(2, model=model, sync="exact", **STEPS, **EVERYTHING))
    assert_matches(tmp_path / "island0", alone)
    assert_same_weights(tmp_path / "island1", alone, 2e-5)


def test_dora_on_a_quantized_base_is_trained_evaluated_and_served_as_peft_does(train, chats, tmp_path):
    original = save_model(tmp_path / "original", hidden_size=64, head_dim=16, intermediate_size=96)
    packed, expanded = quantized_twins(original, tmp_path)
    options = EVERYTHING | {"steps": 2, "optimizer": "sgd", "lr": 0.5, "kernels": "torch"}
    run = train(model=packed, **options)
    expected = train("expected", model=expanded, **options)
    assert_matches(run, expected)
    in_peft = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(expanded), run / "adapter")
    assert_same_logits(in_peft, AutoModelForCausalLM.from_pretrained(expected / "model"))
    exact = {"dtype": "float32", "kernels": "torch", "threads": 1}
    losses = [atoll.evaluate(model=each, data=chats, **exact)["loss"] for each in (run, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    outputs = [
        atoll.generate(model=each, prompts=["Say 3"], max_tokens=8, temperature=0, **exact)["outputs"]
        for each in (run, expected)
    ]
    assert outputs[0] == outputs[1]


def test_a_runs_adapter_refuses_a_base_that_was_replaced(train, chats, command, tmp_path):
    base = save_model(tmp_path / "base")
    run = train(model=base, lora=2, steps=1)
    replaced = AutoModelForCausalLM.from_pretrained(base)
    replaced.model.norm.weight.data += 1
    replaced.save_pretrained(base)
    assert "no longer has the weights" in command("eval", code=2, model=run / "adapter", data=chats)
    command("eval", model=run / "adapter", base=base, data=chats, threads=1)


def test_a_run_resumes_only_with_the_same_options(train, command, recipe):
    options = EVERYTHING | {"schedule": "constant", "warmup": 0}
    whole = train("whole", steps=2, **options)
    train(steps=1, **options)
    run = train(steps=2, **options | {"lora_targets": BOTH_ENDS.split(",")[::-1]})
    assert_same_weights(run, whole)
    refusal = command("train", code=2, out=run, **recipe | options | {"lora_dropout": 0.1})
    assert "--lora-dropout is 0.1, not 0.2" in refusal


def test_what_cannot_work_is_refused_before_the_run_begins(recipe, model, command, tmp_path):
    def refusal(verb="train", *flags, **options):
        return command(verb, *flags, code=2, out=tmp_path / "run", **recipe | options)

    assert "Its layers are q_proj" in refusal(lora=4, lora_targets="query")
    assert "without --lora" in refusal(lora_dropout=0.1)
    assert "without --lora" in refusal(dora=True)
    assert "--no-dropout" in refusal("train", "--no-dropout", lora=4, lora_dropout=0.1)
    assert "another policy" in refusal("rl", lora=4, lora_dropout=0.1)
    assert "--lora-targets attention" in refusal(model=save_model(tmp_path / "moe", "mixtral"), lora=4, dora=True)
    save_adapter(tmp_path / "adapter", model)
    assert "is not DoRA" in refusal(model=tmp_path / "adapter", lora=4, dora=True)
    assert not (tmp_path / "run").exists()
