"""--lora-targets, --lora-dropout, --rslora and --dora through the commands, on every executor."""

import json

import pytest
import tiers
from alike import STEPS
from families import assert_same_weights, save_model
from peft_adapters import assert_same_logits, save_adapter, stock_peft
from processes import column
from results import assert_matches, wait
from transformers import AutoModelForCausalLM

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
    [("tp=2", {"overlap": "tiles"}), ("tp=2,pp=2", {"overlap": "halves"}), ("cp=2", {"split_rows": "all"})],
)
def test_the_result_does_not_depend_on_the_layout(layout, options, compare):
    compare("llama", layout, shared=EVERYTHING, **options)


@pytest.mark.slow
def test_a_joiner_takes_the_options_from_the_run(reference, fleet, tmp_path):
    model, alone = reference("llama", 2, {}, **EVERYTHING)
    wait(fleet(2, model=model, sync="exact", **STEPS, **EVERYTHING))
    assert_matches(tmp_path / "island0", alone)
    assert_same_weights(tmp_path / "island1", alone, 2e-5)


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
