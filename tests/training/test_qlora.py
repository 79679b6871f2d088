"""Whole runs on a quantized base, against runs and stock peft on the same values in fp32."""

import json
import shutil
import sys
import tomllib
from types import SimpleNamespace

import peft
import pytest
import torch
from families import final_weights, save_model
from peft_adapters import assert_same_logits, save_adapter
from processes import column
from quantized import quantized_twins
from results import assert_matches
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import atoll
from atoll.config.train import EvalConfig, TrainConfig
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.adapters.starting_folder import starting_folder
from atoll.models.loading.weights import stored_tensors
from atoll.quantization.weights_file import NAME
from atoll.training.artifacts import quantized_base
from atoll.training.evaluate import evaluate
from atoll.training.job import prepare_job

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
WIDTHS = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}
EXACT = {"lora": 4, "steps": 2, "kernels": "torch"}
ROUNDED = {**EXACT, "quantize": "int4", "calibrate": "none", "schedule": "constant", "warmup": 0}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("original"), **WIDTHS)


@pytest.fixture(scope="module")
def twins(original, tmp_path_factory):
    return quantized_twins(original, tmp_path_factory.mktemp("twins"))


def exact_loss(model, data):
    return evaluate(EvalConfig(model=model, data=data, dtype="float32", kernels="torch", threads=1))["loss"]


def assert_merged_in_bfloat16(run, expected_run):
    merged = final_weights(run)
    expected = {name: tensor.bfloat16() for name, tensor in final_weights(expected_run).items()}
    torch.testing.assert_close(merged, expected, rtol=2**-7, atol=1e-4)
    # Rounding the base before the sum would get far more than these few wrong.
    assert sum((merged[name] != expected[name]).sum() for name in merged) < 0.02 * sum(
        map(torch.numel, merged.values())
    )
    assert AutoModelForCausalLM.from_pretrained(run / "model").dtype == torch.bfloat16


@pytest.mark.parametrize(
    "options", [{}, {"train_tokens": "97,257"}, {"train_embeddings": True}], ids=["plain", "rows", "embeddings"]
)
def test_a_run_equals_that_on_the_expanded_base(options, twins, train, chats):
    packed, expanded = twins
    run = train(model=packed, optimizer="sgd", lr=0.5, **EXACT, **options)
    expected = train("expected", model=expanded, optimizer="sgd", lr=0.5, **EXACT, **options)
    assert_matches(run, expected)
    assert_merged_in_bfloat16(run, expected)
    in_peft = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(expanded), run / "adapter")
    assert_same_logits(in_peft, AutoModelForCausalLM.from_pretrained(expected / "model"))
    assert exact_loss(run, chats) == pytest.approx(exact_loss(expected, chats), rel=1e-5)


def test_adapters_of_experts_are_trained_and_merged(train, tmp_path):
    packed, expanded = quantized_twins(save_model(tmp_path / "moe", "mixtral", **WIDTHS), tmp_path)
    run = train(model=packed, optimizer="sgd", lr=0.5, **EXACT)
    expected = train("expected", model=expanded, optimizer="sgd", lr=0.5, **EXACT)
    assert_matches(run, expected)
    assert_merged_in_bfloat16(run, expected)


@pytest.mark.parametrize("kind", ["tokens", "dora"])
def test_an_adapter_is_continued(kind, twins, train, tmp_path):
    packed, expanded = twins
    save_adapter(tmp_path / "adapter", expanded, kind)
    options = {"model": tmp_path / "adapter", "optimizer": "sgd", "lr": 0.1, **EXACT}
    run = train(base=packed, **options)
    expected = train("expected", **options)
    assert_matches(run, expected)
    assert_merged_in_bfloat16(run, expected)


def test_bitsandbytes_is_not_imported(twins, train, tmp_path, monkeypatch):
    """Its import would fetch code from the hub."""
    save_adapter(tmp_path / "adapter", twins[1], "dora")
    (tmp_path / "bitsandbytes.py").write_text("raise SystemExit('imported')")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.delitem(sys.modules, "bitsandbytes", raising=False)
        train(model=tmp_path / "adapter", base=twins[0], **EXACT)
        is_available_afterwards = peft.import_utils.is_bnb_available()
    peft.import_utils.is_bnb_available.cache_clear()
    assert is_available_afterwards


def test_added_tokens_leave_the_other_rows_packed_as_they_were(twins, train):
    packed, expanded = twins
    run = train(model=packed, add_tokens=["<tool>"], train_tokens="none", **EXACT)
    name = "model.embed_tokens.weight"
    grown = stored_tensors(starting_folder(str(packed), None, ["<tool>"]))[name]
    assert isinstance(grown, QuantizedTensor) and len(grown) == 259
    assert grown.blocks[:258].equal(stored_tensors(packed)[name].blocks)
    merged = final_weights(run)[name]
    assert merged[:258].equal(load_file(expanded / "model.safetensors")[name].bfloat16())
    assert merged[258].ne(grown[258].dequantize(torch.bfloat16)).any()


def test_a_sweep_and_its_sample(twins, recipe, tmp_path):
    options = {**recipe, **EXACT, "lr": None, "sweep": "lr=0.001,0.01", "sample": "Say 3"}
    results = [atoll.train(**options | {"model": model, "out": tmp_path / model.name}) for model in twins]
    assert results[0].runs == pytest.approx(results[1].runs, rel=1e-4)
    assert results[0].sample[:8] == results[1].sample[:8]


def test_a_run_that_quantized_resumes_on_its_own_weights(original, train, chats, tmp_path, monkeypatch):
    whole = train("whole", model=original, **ROUNDED | {"steps": 4})
    run = train(model=original, store=tmp_path / "store", eval_data=chats, **ROUNDED)
    assert json.loads((run / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(original)
    assert exact_loss(run / "adapter", chats) == pytest.approx(column(run, "eval_loss")[-1], rel=1e-5)

    monkeypatch.setattr(quantized_base, "quantized_folder", None)
    elsewhere = train("elsewhere", model=original, store=tmp_path / "store", **ROUNDED | {"steps": 4})
    train(model=original, **ROUNDED | {"steps": 4})
    for resumed in (run, elsewhere):
        assert (resumed / "base" / NAME).read_bytes() == (whole / "base" / NAME).read_bytes()
        torch.testing.assert_close(final_weights(resumed), final_weights(whole), rtol=0, atol=0)

    monkeypatch.undo()
    with pytest.raises(atoll.UserError, match="--quantize is int8, not int4"):
        train(model=original, **EXACT, quantize="int8")
    (run / "base" / NAME).unlink()
    with pytest.raises(atoll.UserError, match="were trained on those weights"):
        train(model=original, **ROUNDED | {"steps": 5})


def test_calibration_sees_only_training_samples(original, train, recipe, twins, monkeypatch):
    seen = []

    def record(folder, options, say, text, *_):
        seen.extend(ids.tolist() for ids in text)
        return twins[0]

    monkeypatch.setattr(quantized_base, "quantized_folder", record)
    options = {**EXACT, "model": original, "quantize": "int4", "holdout": 3}
    train(**options)
    corpus, held_out = prepare_job(TrainConfig(**recipe | options)).held_out
    assert seen == [corpus[row].ids.tolist() for row in range(len(corpus)) if row not in held_out]


def test_only_qlora_runs_store_the_new_options(original, train):
    run = train(model=original, lora=4, steps=1)
    stored = {
        *tomllib.loads((run / "config.toml").read_text()),
        *json.loads((run / "run.json").read_text())["identity"],
    }
    assert stored.isdisjoint({"kernels", "quantize", "calibrate", "calibrate_tokens", "quantize_size"})


def test_without_room_to_merge_the_adapter_is_kept(twins, recipe, command, tmp_path, monkeypatch):
    options = {**recipe, **EXACT, "model": twins[0], "out": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr("atoll.training.artifacts.export.shutil", SimpleNamespace(disk_usage=lambda _: full_disk))
        full_disk = shutil.disk_usage(tmp_path)._replace(free=1000)
        assert f"The adapter is in {tmp_path}/adapter" in command("train", **options)
    assert "only the adapter is written" in (tmp_path / "events.jsonl").read_text()
    assert not (tmp_path / "model").exists()
    assert f"The model is in {tmp_path}/model" in command("train", **options)


def test_what_cannot_work_is_refused_with_the_fix(original, twins, recipe, command, tmp_path):
    options = {**recipe, "out": tmp_path}
    assert "Add --lora" in command("train", code=2, **options | {"model": twins[0]})
    assert "Add --lora" in command("train", code=2, **options | {"model": original, "quantize": "int4"})
    assert "unquantized model first" in command("train", code=2, **options | {"model": twins[0]}, lora=4, ladder=1)


def test_the_plan_counts_packed_bytes(chats, command, tmp_path):
    """Half a billion weights, of which only the config exists."""
    folder = save_model(tmp_path)
    (folder / "model.safetensors").unlink()
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 10}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | widths))
    options = {"model": folder, "data": chats, "lora": 4, "dtype": "bfloat16", "recompute": "all", "json": True}
    plain = json.loads(command("data", **options))
    packed = json.loads(command("data", quantize="int4", **options))
    saved_bits = 8 * (plain["memory_bytes"] - packed["memory_bytes"]) / plain["parameters"]
    assert saved_bits == pytest.approx(16 - 5, rel=0.02)
