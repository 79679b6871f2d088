"""Exports carry the keys that Ollama's converter reads, and folders without weights are only for training."""

import json

import pytest
import torch
from families import save_model, tiny_model
from processes import free_address
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.models.loading.portable import add_legacy_keys
from atoll.models.loading.presets import byte_tokenizer

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def read(path):
    return json.loads(path.read_text())


@pytest.mark.filterwarnings("error:Input and output embeddings are no longer tied")
@pytest.mark.parametrize("lora", [None, 2])
def test_the_export_has_what_ollama_reads(lora, train, tmp_path):
    base = save_model(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 123456.0})
    (base / "tokenizer.model").write_bytes(b"SentencePiece's own file")
    exported = train(model=base, steps=1, lora=lora) / "model"
    config = read(exported / "config.json")
    assert (config["rope_theta"], config["torch_dtype"]) == (123456.0, "float32")
    assert "rope_scaling" not in config
    assert config["tie_word_embeddings"]
    template = read(exported / "tokenizer_config.json")["chat_template"]
    assert template == byte_tokenizer().chat_template == AutoTokenizer.from_pretrained(exported).chat_template
    assert (exported / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()


@pytest.mark.parametrize(
    ("family", "rope", "expected"),
    [
        (
            "llama",
            {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
            {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "type": "llama3", **LLAMA3}},
        ),
        (
            "phi",
            {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
            {"rope_theta": 300.0, "partial_rotary_factor": 0.25},
        ),
        (
            "gemma3_text",
            {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            },
            {
                "rope_theta": 2e6,
                "rope_local_base_freq": 300.0,
                "rope_scaling": {"rope_type": "linear", "type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_legacy_rope_keys_describe_the_same_model(family, rope, expected, tmp_path):
    model = tiny_model(family, rope_parameters=rope)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    add_legacy_keys(tmp_path, model.config, byte_tokenizer())
    config = read(tmp_path / "config.json")
    assert {key: config[key] for key in expected} == expected
    ids = torch.arange(40)[None]
    for settings in (config, {key: config[key] for key in config if key != "rope_parameters"}):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=0, atol=0)


def test_named_templates_and_the_bos_are_written(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.add_bos_token = True
    model = tiny_model()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    add_legacy_keys(tmp_path, model.config, tokenizer)
    settings = read(tmp_path / "tokenizer_config.json")
    assert settings["add_bos_token"] is True
    assert settings["chat_template"][0] == {"name": "default", "template": "a"}
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (loaded.chat_template, loaded.encode("hi")) == (tokenizer.chat_template, tokenizer.encode("hi"))


def test_a_folder_without_weights_is_only_for_training(model, train, command, chats, tmp_path):
    folder = save_model(tmp_path / "config only")
    (folder / "model.safetensors").unlink()
    generating = {"prompts": chats, "max_tokens": 1, "kernels": "torch"}
    assert "has a config but no weights" in command("eval", model=folder, data=chats, code=2)
    assert "has a config but no weights" in command("generate", model=folder, code=2, **generating)
    assert "has a config but no weights" in command("generate", model=model, draft_model=folder, code=2, **generating)
    assert "has a config but no weights" in command("serve", model=folder, listen=free_address(), code=2)
    command("eval", model=train(model=folder, steps=1) / "model", data=chats)
    command("eval", model="tiny", data=chats)
    command("generate", model="tiny", **generating)
