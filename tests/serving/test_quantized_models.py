"""Serving weights that stay packed, against stock transformers on the same values."""

import json
import shutil
from functools import cache

import peft_adapters
import pytest
import torch
from engines import ForkedWorkers, leading
from quantized import quantized_twins
from served import PROMPTS, assert_greedy, stock_model

from atoll.config.serve import EngineConfig
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.kernels.quantized.block_types import Q8_0
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.adapters.folder import weights_id
from atoll.quantization import weights_file
from atoll.serving.adapters import open_adapter, require_same_base
from atoll.serving.runner import budget, loading, shard_memory
from atoll.serving.served_folder import resolve

# Under tp=2 the cut of o_proj falls between blocks, and that of down_proj inside one.
WIDTHS = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}


@pytest.fixture(scope="module")
def twins(family, tmp_path_factory):
    def make(name="llama"):
        widths = {} if name in ("gpt2", "mamba") else WIDTHS
        return quantized_twins(family(name, **widths), tmp_path_factory.mktemp("twins"))

    return cache(make)


def assert_all_greedy(reference, result):
    for prompt, output in zip(PROMPTS, result["outputs"], strict=True):
        assert_greedy(reference, prompt, output["token_ids"])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", None),
        ("gemma2", None),
        ("gpt2", None),
        ("mixtral", None),
        ("mamba", None),
        ("qwen2", "tp=2"),
        ("llama", "pp=2"),
        ("mixtral", "ep=2"),
    ],
)
def test_completions_are_those_of_the_expanded_model(generate, twins, name, layout, monkeypatch, tmp_path):
    ForkedWorkers(monkeypatch, tmp_path)
    packed, expanded = twins(name)
    assert_all_greedy(stock_model(expanded), generate(model=packed, layout=layout, kernels="torch", max_tokens=6))


def test_weights_are_used_where_they_lie_in_the_file(twins):
    with leading(twins("mixtral")[0], kernels="auto") as leader:
        shard = leader.replica.stage.loaded
        experts = shard.staged.blocks[0].mlp.experts
        weights = [linear.weight for linear in shard.linears.values()] + [experts.down_proj.blocks]
        assert all(weight.dtype == torch.uint8 and mapped.is_mapped(weight) for weight in weights)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_weights_that_do_not_fit_are_streamed_from_their_file(generate, twins, name, monkeypatch):
    monkeypatch.setattr(shard_memory, "plan_memory", lambda *given: budget.ServingBudget(list(given[4]), 1 << 20))
    packed, expanded = twins(name)
    assert_all_greedy(stock_model(expanded), generate(model=packed, kernels="torch", max_tokens=4))


def test_int8_quantizes_the_experts_too(family):
    folder = family("mixtral", **WIDTHS)
    with leading(folder, quantize="int8") as leader:
        served = leader.replica.stage.loaded.staged.blocks[1].mlp.experts.gate_up_proj
    assert isinstance(served, QuantizedTensor) and served.block_type == Q8_0
    stock = stock_model(folder).model.layers[1].mlp.experts.gate_up_proj
    assert (served.dequantize() - stock).abs().max() < stock.abs().max() / 200


@pytest.mark.parametrize("kind", ["patterns", "tokens", "dora"])
def test_an_adapter_runs_beside_its_packed_base_if_it_can(generate, twins, kind, tmp_path, monkeypatch):
    packed, expanded = twins()
    reference = peft_adapters.save_adapter(tmp_path / "adapter", expanded, kind)
    folders = []
    load_shard = loading.load_shard
    monkeypatch.setattr(
        "atoll.serving.replica.load_shard", lambda *given: folders.append(given[1]) or load_shard(*given)
    )
    result = generate(model=tmp_path / "adapter", base=packed, kernels="torch", max_tokens=6)
    assert_all_greedy(reference, result)
    assert (folders[0] / "quantized.safetensors").exists() == (kind != "dora")


def test_a_run_is_served_from_its_adapter_while_its_packed_base_is_there(generate, twins, tmp_path):
    packed, expanded = twins()
    base = shutil.copytree(packed, tmp_path / "base")
    reference = peft_adapters.save_adapter(tmp_path / "run" / "adapter", expanded)
    reference.peft_config["default"].base_model_name_or_path = str(base)
    reference.save_pretrained(tmp_path / "run" / "adapter")
    shutil.copytree(expanded, tmp_path / "run" / "model")
    (tmp_path / "run" / "run.json").write_text(json.dumps({"identity": {"model": weights_id(base)}}))
    assert_all_greedy(reference, generate(model=tmp_path / "run", kernels="torch", max_tokens=6))
    with pytest.raises(UserError, match="Leave out --base"):
        generate(model=tmp_path / "run", base=packed)
    requantized, _ = quantized_twins(expanded, tmp_path / "requantized", Q8_0)
    (requantized / "quantized.safetensors").replace(base / "quantized.safetensors")
    assert resolve(EngineConfig(model=str(tmp_path / "run"))) == tmp_path / "run" / "model"
    shutil.rmtree(base)
    assert_all_greedy(stock_model(expanded), generate(model=tmp_path / "run", max_tokens=6))


def test_an_adapter_fits_any_quantization_of_its_base_and_no_other_model(family, twins, tmp_path):
    original = family("llama", **WIDTHS)
    peft_adapters.save_adapter(tmp_path / "adapter", original)
    adapter = open_adapter(str(tmp_path / "adapter"))
    require_same_base(adapter, "served", twins()[0])
    other = shutil.copytree(twins()[0], tmp_path / "other") / weights_file.NAME
    tensors = weights_file.open_quantized(twins()[0] / weights_file.NAME)
    first, second = (f"model.layers.{index}.mlp.up_proj.weight" for index in (0, 1))
    weights_file.write_quantized(other, tensors | {first: tensors[second], second: tensors[first]})
    with pytest.raises(UserError, match="another model"):
        require_same_base(adapter, "served", other.parent)
