"""Commands on a GGUF file, against the same commands on a transformers folder with its values."""

import json

import pytest
import torch
from families import assert_same_weights
from gguf_models import save_gguf, sentencepiece_tokenizer, writable_model
from processes import column, events, free_address, lines
from quantized import random_blocks
from results import assert_matches
from tiers import force

from atoll.kernels.quantized.block_types import Q4_0
from atoll.kernels.quantized.tensor import dequantized
from atoll.models.loading.presets import byte_tokenizer

SHORT = {"steps": 2, "seq_len": 64, "kernels": "torch"}


def file_and_folder(place, model, tensors):
    path = save_gguf(place / "model.gguf", model, tensors)
    model.load_state_dict({name: dequantized(tensor) for name, tensor in tensors.items()})
    model.save_pretrained(place / "folder")
    byte_tokenizer().save_pretrained(place / "folder")
    return path, place / "folder"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    model = writable_model()
    tensors = model.state_dict()
    for seed, (name, tensor) in enumerate(tensors.items()):
        if tensor.ndim > 1:
            tensors[name] = random_blocks(Q4_0, *tensor.shape, seed=seed)
    return file_and_folder(tmp_path_factory.mktemp("gguf"), model, tensors)


def test_a_file_of_floats_is_fully_fine_tuned(train, tmp_path):
    model = writable_model("mixtral")
    path, folder = file_and_folder(tmp_path, model, model.state_dict())
    assert_same_weights(train("file", model=path, **SHORT), train("expected", model=folder, **SHORT))


def test_an_adapter_is_trained_on_a_file_and_names_it(quantized, train, command, chats):
    path, folder = quantized
    run = train("file", model=path, lora=2, **SHORT)
    assert_matches(run, train("expected", model=folder, lora=2, **SHORT))
    assert json.loads((run / "adapter" / "adapter_config.json").read_bytes())["base_model_name_or_path"] == str(path)
    moved = path.with_name("moved")
    moved.write_bytes(path.read_bytes())
    options = {"model": run / "adapter", "data": chats, "threads": 1, "dtype": "float32", "kernels": "torch"}
    results = [command("eval", "--json", **options, **base) for base in ({}, {"base": moved}, {"base": folder})]
    losses = [json.loads(result)["loss"] for result in results]
    torch.testing.assert_close(losses, losses[-1:] * 3, rtol=1e-4, atol=0)


def test_a_run_in_int8_and_bfloat16_resumes_offloaded_on_a_moved_file(quantized, train, command, tmp_path, monkeypatch):
    options = {"lora": 2, "seq_len": 64, "schedule": "constant", "warmup": 0}
    exact = train("exact", model=quantized[1], steps=2, **options)
    path = tmp_path / "model.gguf"
    path.write_bytes(quantized[0].read_bytes())
    run = train(model=path, steps=1, dtype="bfloat16", **options)
    moved = path.rename(tmp_path / "moved.gguf")
    assert f"{path} is gone" in command("export", run, format="gguf", out=tmp_path / "out.gguf", code=2)
    force(monkeypatch.setattr)
    train(model=moved, steps=2, dtype="bfloat16", memory="100GB", **options)
    assert events(run, "resumed")
    assert column(run, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.05)


def test_data_and_plan_need_no_adapter_options(quantized, command, chats):
    path, folder = quantized
    described = json.loads(command("data", "--json", model=path, data=chats))
    assert described["tokens"] == json.loads(command("data", "--json", model=folder, data=chats))["tokens"]
    assert "--lora 16" in described["notes"][-1]
    assert json.loads(command("plan", "--json", model=path, data=chats, lora=4))


def test_a_sentencepiece_model_is_exported_although_llama_cpp_adds_other_spaces(command, tmp_path):
    tokenizer = sentencepiece_tokenizer("first")
    writable_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    command("export", tmp_path / "model", format="gguf", out=tmp_path / "model.gguf", check_tokens=0)
    assert (tmp_path / "model.gguf").exists()


def test_a_joiner_fetches_the_file(quantized, start, tmp_path):
    address = free_address()
    first = start(model=quantized[0], lora=2, listen=address, min_islands=2, **SHORT)
    start("joiner", join=address).wait()
    first.wait()
    assert lines(tmp_path / "joiner")[-1]["loss"] == lines(tmp_path / "run")[-1]["loss"]
