"""rl continues a peft adapter, and its engine runs the policy that the trainer has."""

import json

import pytest
from peft_adapters import assert_same_logits, save_adapter, stock_peft
from processes import column
from rollouts import sampled_logprobs
from transformers import AutoModelForCausalLM

from atoll.core.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.mark.parametrize("kind", ["pissa", "dora", "tokens", "ia3", "lokr"])
def test_rl_continues_an_adapter(kind, rl, recipe, trained_on, tmp_path):
    start = save_adapter(tmp_path / "adapter", recipe["model"], kind)
    run = rl(model=tmp_path / "adapter", steps=2)
    group = trained_on[0][0]
    rollout = group.rollouts[0]
    assert rollout.sampled_logprobs == pytest.approx(sampled_logprobs(start, group, rollout, 1.0).tolist(), abs=1e-4)
    assert column(run, "log_ratio") == pytest.approx([0, 0], abs=1e-4)
    assert_same_logits(stock_peft(run / "adapter"), AutoModelForCausalLM.from_pretrained(run / "model"))
    settings = json.loads((run / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(recipe["model"])


@pytest.mark.parametrize("islands", [1, 2], ids=["own engine", "worker"])
def test_rollouts_come_from_a_new_dora_adapter_as_it_is_trained(islands, rl):
    options = {"lora": 4, "lora_targets": "q_proj,mlp", "dora": True, "rslora": True, "weight_coding": "fp32"}
    run = rl(steps=3, islands=islands, staleness=0, **options)
    assert column(run, "log_ratio") == pytest.approx([0, 0, 0], abs=1e-4) and min(column(run, "grad_norm")) > 0
    assert_same_logits(stock_peft(run / "adapter"), AutoModelForCausalLM.from_pretrained(run / "model"))


def test_rl_refuses_an_adapter_that_its_engine_cannot_follow(rl, recipe, tmp_path):
    save_adapter(tmp_path / "adapter", recipe["model"], "saved head")
    with pytest.raises(UserError, match="unties the embedding"):
        rl(model=tmp_path / "adapter")
