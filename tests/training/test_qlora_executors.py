"""On a quantized base, every executor trains as one process does on the expanded weights, and holds packed bytes."""

import json

import pytest
import torch
from families import assert_same_weights
from processes import column, events, free_address
from quantized_runs import QLORA, assert_same_adapters, assert_same_training, never_quantize
from results import wait
from tiers import force

from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.loading.weights import stored_tensors
from atoll.parallel.offload.weights import OffloadedWeights

ROOMY = "100GB"
TOKEN_ROWS = {"train_tokens": "97,257"}


def stored_bytes(folder):
    """Of the quantized weights, and of the others."""
    tensors = stored_tensors(folder).values()
    packed = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, QuantizedTensor))
    return packed, sum(tensor.nbytes for tensor in tensors) - packed


@pytest.mark.parametrize(
    "family, tiers, shared",
    [
        ("llama", {}, TOKEN_ROWS),
        ("llama", {"frozen": "device", "slots": 1}, {"train_embeddings": True}),
        ("mixtral", {"activations": "recomputed"}, {}),
        ("gpt2", {}, {}),
    ],
    ids=str,
)
def test_offloading_moves_packed_bytes(family, tiers, shared, twins, expanded_run, train, monkeypatch):
    alone = expanded_run(family, **shared)
    packed, _ = twins(family)
    loaded = {}
    values = OffloadedWeights.values

    def recording(self, span):
        loaded[span] = values(self, span)
        return loaded[span]

    monkeypatch.setattr(OffloadedWeights, "values", recording)
    force(monkeypatch.setattr, **tiers)
    assert_same_training(train(**QLORA | shared, model=packed, memory=ROOMY), alone)
    blocks = [tensor for tensor in loaded.values() if tensor.dtype == torch.uint8]
    embedding_bytes = 258 * 64 // 32 * 18 if "train_embeddings" in shared else 0
    assert sum(tensor.nbytes for tensor in blocks) == stored_bytes(packed)[0] - embedding_bytes
    if "frozen" not in tiers:
        # A scratch file has a descriptor, and the model's own file has none.
        assert all(mapped._mapping_of(tensor).descriptor is None for tensor in blocks)


@pytest.mark.parametrize(
    "family, layout, share, options",
    [
        ("llama", "fsdp=2,tp=2", 0.3, {"overlap": "tiles", "zeropp": "weights,secondary"}),
        ("llama", "pp=2,cp=2", 0.51, {"spread_vocabulary": True, "split_rows": "all"}),
        ("mixtral", "ep=2,tp=2", 0.4, {"hot_experts": 2}),
        ("mixtral", "fsdp=2", 0.5, {"recompute": "all"}),
    ],
    ids=str,
)
def test_ranks_hold_their_share_of_the_packed_bytes(
    family, layout, share, options, twins, expanded_run, start, tmp_path
):
    packed, _ = twins(family)
    shared = TOKEN_ROWS if family == "llama" else {}
    island = start(**QLORA | shared | options, model=packed, layout=layout)
    alone = expanded_run(family, **shared)
    island.wait()
    run = tmp_path / "run"
    assert_same_training(run, alone)
    loaded = events(run, "loaded")[0]
    packed_bytes, plain_bytes = stored_bytes(packed)
    # An adapter's weight and gradient, each whole and as a shard.
    assert loaded["state_bytes"] <= share * packed_bytes + plain_bytes + 12 * loaded["trainable"]
    assert "expanded" not in loaded["message"]
    if "hot_experts" in options:
        assert column(run, "copied_experts")[-1]


def test_tp_expands_only_the_matrices_whose_blocks_it_must_cut(twins, expanded_run, start, tmp_path):
    island = start(**QLORA, model=twins("phi")[0], layout="tp=2")
    alone = expanded_run("phi")
    island.wait()
    assert_same_training(tmp_path / "run", alone)
    assert "blocks of 7% of the weights" in events(tmp_path / "run", "loaded")[0]["message"]


def test_a_joiner_trains_on_the_first_islands_bits(twins, expanded_run, fleet, tmp_path):
    packed, _ = twins("llama")
    wait(fleet(2, **QLORA | TOKEN_ROWS, model=packed))
    assert_same_training(tmp_path / "island0", expanded_run("llama", **TOKEN_ROWS))
    name = "quantized.safetensors"
    assert (tmp_path / "island1/base" / name).read_bytes() == (packed / name).read_bytes()


def test_a_site_with_its_own_copy_of_the_model_takes_the_runs_quantized_weights(twins, start, chats, tmp_path):
    """One that trusts code takes nothing else of the model from the run."""
    _, model = twins("llama")
    address = free_address()
    options = {"quantize": "int4", "calibrate": "none", "lora": 2, "steps": 1, "seq_len": 64, "sync_every": 1}
    first = start(model=model, listen=address, min_islands=2, sync="fedavg", **options)
    wait([start("site", [never_quantize], join=address, data=chats, model=model, trust_remote_code=True), first])
    assert_same_adapters(tmp_path / "run", tmp_path / "site")
    assert "quantized weights take" in events(tmp_path / "site", "loaded")[0]["message"]
    assert_same_weights(tmp_path / "run", tmp_path / "site")


def test_a_checkpoint_resumes_under_another_executor(twins, expanded_run, train, monkeypatch):
    options = {"schedule": "constant", "warmup": 0}
    alone = expanded_run("llama", **options)
    options = QLORA | options | {"model": twins("llama")[0]}
    train(**options | {"steps": 1})
    force(monkeypatch.setattr)
    run = train(**options, memory=ROOMY)
    assert events(run, "resumed") and column(run) == pytest.approx(column(alone), rel=1e-4)
    assert_same_adapters(run, alone)


def test_offloaded_evaluation_applies_the_adapter_to_packed_weights(twins, expanded_run, chats, command):
    options = {"model": expanded_run("llama", **TOKEN_ROWS) / "adapter", "data": chats, "seq_len": 64}
    options |= {"dtype": "float32", "kernels": "torch", "threads": 1}
    offloaded = json.loads(command("eval", "--json", **options, base=twins("llama")[0], memory=ROOMY))
    merged = json.loads(command("eval", "--json", **options))
    assert offloaded["loss"] == pytest.approx(merged["loss"], rel=1e-5)


def test_zeroth_order_perturbs_the_adapter_alone(twins, expanded_run, train):
    options = {"optimizer": "zo", "lr": 0.01, "clip": 0}
    alone = expanded_run("llama", **options)
    run = train(**QLORA | options, model=twins("llama")[0])
    assert column(run) == pytest.approx(column(alone), rel=1e-4)
    assert_same_adapters(run, alone)
