"""Serving weights that stay packed, against stock transformers on the same values."""

import shutil
from functools import cache

import peft_adapters
import pytest
import torch
from engines import ForkedWorkers, leading
from quantized import quantized_twins
from served import PROMPTS, assert_greedy, stock_model

from atoll.core import mapped
from atoll.kernels.quantized.block_types import Q8_0
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.serving.runner import budget, loading, shard_memory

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
    assert_all_greedy(reference, generate(model=tmp_path / "run", kernels="torch", max_tokens=6))
    shutil.rmtree(base)
    assert_all_greedy(stock_model(expanded), generate(model=tmp_path / "run", max_tokens=6))
