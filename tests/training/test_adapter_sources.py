"""Adapters from the hub, and adapters of multimodal models."""

import json

import peft
import pytest
import torch
from families import save_model
from hub_cache import use_hub_cache
from multimodal_models import load_whole, save_multimodal
from peft_adapters import assert_same_logits, save_adapter
from processes import column
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
FIRST, SECOND = "a" * 40, "b" * 40


def test_a_run_stays_on_the_commits_of_a_hub_adapter_and_its_base(train, tmp_path, monkeypatch):
    use_hub_cache(tmp_path / "hub", monkeypatch.setattr)

    def push(name, commit):
        repository = tmp_path / f"hub/models--owner--{name}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return repository / "snapshots" / commit

    def push_both(commit, kind, **changes):
        base = save_model(push("base", commit), **changes)
        folder = push("adapter", commit)
        save_adapter(folder, base, kind)
        settings = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "owner/base"}))

    push_both(FIRST, "lora")
    train(model="owner/adapter", steps=1)
    push_both(SECOND, "patterns", initializer_range=0.5)
    run = train(model="owner/adapter", steps=2)
    assert column(run, "step") == [1, 2]
    settings = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/base", FIRST)


def test_export_merges_an_adapter_of_the_hub(model, command, tmp_path, monkeypatch):
    use_hub_cache(tmp_path / "hub", monkeypatch.setattr)
    repository = tmp_path / "hub/models--owner--adapter"
    expected = save_adapter(repository / "snapshots" / FIRST, model)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(FIRST)
    command("export", "owner/adapter", out=tmp_path / "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), expected)
    assert "the hub did not give it" in command("export", "owner/typo", out=tmp_path / "none", code=2)


def save_random_lora(folder, model):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted.eval()


def test_an_adapter_of_the_language_model_alone_fits_the_multimodal_model(train, tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    expected = save_random_lora(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32))
    run = train(model=tmp_path / "adapter", steps=1, lr=0)
    assert_same_logits(load_whole(run / "model"), expected)
    assert_same_logits(peft.PeftModel.from_pretrained(load_whole(base), run / "adapter"), expected)


def test_an_adapter_of_a_tower_is_merged_whole_and_not_trained(command, chats, tmp_path):
    expected = save_random_lora(tmp_path / "adapter", load_whole(save_multimodal(tmp_path / "base", "gemma3")))
    command("export", tmp_path / "adapter", out=tmp_path / "merged")
    torch.testing.assert_close(load_whole(tmp_path / "merged").state_dict(), expected.merge_and_unload().state_dict())
    assert "tower" in command("train", code=2, model=tmp_path / "adapter", data=chats, out=tmp_path / "run")
