"""Serving's forward pass on a GPU: its results beside the CPU's, its launches and syncs, and its fallbacks."""

import sys
from contextlib import contextmanager

import pytest
import strict
import torch
from families import tiny_model
from safetensors.torch import save
from served import write_prompts

from atoll.config.serve import GenerateConfig, RolloutEngineConfig
from atoll.core.errors import UserError
from atoll.kernels.cuda.backend import CudaBackend
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.select import select_backend
from atoll.models.loading import source
from atoll.serving.kv_cache.block_pool import blocks_for
from atoll.serving.messages import Lora
from atoll.serving.runner import loading, shard_memory
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.budget import ServingBudget
from atoll.serving.runner.parallel_plan import make_serving_plan
from atoll.serving.runner.stage import SingleRank, Stage

CPU = torch.device("cpu")
NUM_PAGES = 12
TABLES = [[5, 1, 7], [5, 1, 3], [9, 2]]
"""The first two share two pages. Page 0 is unused, so that it shows a store by a padding token."""
PREFILL = [(0, 0, 33), (1, 32, 2), (2, 0, 15)]
DECODE = [(0, 33, 1), (1, 34, 1), (2, 15, 1)]
DRAFTS = [(2, 16, 3), (0, 34, 1)]
"""Each span as its sequence, its start and its number of tokens. The last two are padded to one size."""


class Model:
    """A stage, run as `PagedRunner` runs it. A token's id depends on its position alone, so prefixes are alike."""

    def __init__(self, folder, device, dtype=torch.float32, config_type=GenerateConfig, say=pytest.fail, **options):
        config = config_type(model=str(folder), **options)
        plan = make_serving_plan(config, source.load_config(folder))
        backend = select_backend(device, dtype, "torch" if device == CPU else config.kernels, say)
        self.stage = Stage(config, loading.load_shard(config, folder, plan, 0, backend, 1), plan, backend)
        self.stage.open(NUM_PAGES)

    @torch.no_grad()
    def logits(self, batch, adapter=0):
        spans = [
            SequenceSpan(start, count, TABLES[sequence][: blocks_for(start + count)], count == 1, adapter)
            for sequence, start, count in batch
        ]
        positions = [position for _, start, count in batch for position in range(start, start + count)]
        ends = self.stage.loaded.ends
        hidden = self.stage.run(spans, ends.embed([7 * each % 250 for each in positions], positions), SingleRank())
        return ends.logits(hidden, positions, list(range(len(positions)))[-4:])

    def all_logits(self, batches=(PREFILL, DECODE, DRAFTS)):
        return torch.cat([self.logits(batch) for batch in batches]).cpu()


def assert_near(ours, reference, tolerance=1e-4):
    assert (ours - reference).abs().max() < tolerance * reference.abs().max()


@pytest.fixture
def without_graphs(monkeypatch):
    @contextmanager
    def without_graphs():
        with monkeypatch.context() as patch:
            patch.setattr("atoll.kernels.cuda.serving.graphs.MAX_TOKENS", 0)
            yield

    return without_graphs


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "granite", "gemma2"])
def test_greedy_tokens_equal_the_cpus_with_and_without_graphs(cuda, generate, family, without_graphs, tmp_path, name):
    options = {"model": family(name), "max_tokens": 3, "prompts": write_prompts(tmp_path / "p.jsonl", ["klmnop " * 3])}
    wanted = generate(device="cpu", kernels="torch", **options)["outputs"]
    assert generate(**options)["outputs"] == wanted
    if name != "gemma2":  # It runs its own code, and has no graphs.
        with without_graphs():
            assert generate(**options)["outputs"] == wanted
    serving_kernels = {"paged_attention", "rotate_and_store", "decode_graph"}
    assert not any(fault for (kernel, _), fault in KernelChecks.verdicts.items() if kernel in serving_kernels)


@pytest.mark.strict_only
@pytest.mark.parametrize(
    ("name", "changes", "quantize", "per_layer"),
    [
        ("qwen3", {"attention_bias": True, "use_sliding_window": False}, None, 10),
        ("qwen2", {}, "int8", 10),
        ("granite", {"residual_multiplier": 0.5}, None, 12),
    ],
)
def test_a_pass_has_few_launches_no_sync_and_only_binaries_that_were_checked(
    device, family, without_graphs, no_verdicts, name, changes, quantize, per_layer
):
    folder = family(name, **changes)
    with strict.triton_launches() as checked:
        model = Model(folder, device, torch.bfloat16, quantize=quantize)
    layers = 2
    outside_blocks = 7 if name == "granite" else 5  # Granite scales its embeddings and its logits.

    with strict.counting() as counts:
        logits = [model.logits(PREFILL)]
    assert counts.syncs == 0 and counts.launches <= per_layer * layers + outside_blocks
    with without_graphs(), strict.triton_launches() as used, strict.counting() as counts:
        logits.append(model.logits(DECODE))
    assert counts.kernels["_attend"] == counts.kernels["_merge"] == layers  # The merge is for the shared prefix.
    assert counts.kernels["_int8_matmul"] == (4 * layers + 1 if quantize else 0)
    print(f"Without a graph: {counts.launches} launches for {layers} layers: {dict(counts.kernels)}")
    assert counts.syncs == 0 and counts.launches <= per_layer * layers + outside_blocks
    assert {each.binary for each in used} <= {each.binary for each in checked}

    model.logits(DECODE)
    with strict.counting() as counts:
        logits.append(model.logits(DRAFTS))
    print(f"With a graph: {counts.launches} other launches: {dict(counts.kernels)}")
    assert (counts.graph_launches, counts.syncs) == (1, 0) and counts.launches <= outside_blocks
    assert_near(torch.cat(logits).cpu(), Model(folder, CPU, quantize=quantize).all_logits(), 3e-2)


@pytest.mark.strict_only
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_a_model_that_runs_its_own_code_makes_no_sync(device, family, name):
    model = Model(family(name), device)
    with strict.counting() as counts:
        logits = [model.logits(batch) for batch in (PREFILL, DECODE)]
    assert counts.sync_sites == {} and counts.kernels["_attend"] == 4
    assert_near(torch.cat(logits).cpu(), Model(family(name), CPU).all_logits([PREFILL, DECODE]))


def test_graphs_follow_new_weights_and_a_new_cache_and_padding_stores_nothing(cuda, family):
    folder = family("qwen2")
    ours, reference = (Model(folder, each, config_type=RolloutEngineConfig) for each in (cuda, CPU))
    short = [[(2, 0, 3)], [(2, 3, 3)]]
    for tensor in ours.stage.cache.layers[0][:2]:
        tensor.fill_(torch.nan)
    first = ours.logits(short[0])
    assert ours.stage.cache.layers[0].keys.cpu().isfinite().sum() == 3 * 2 * 8
    assert_near(first.cpu(), reference.logits(short[0]))

    for name, weight in tiny_model("qwen2").state_dict().items():
        for model in (ours, reference):
            model.stage.loaded.update_weight(name, 1.5 * weight)
    assert_near(ours.logits(short[1]).cpu(), reference.logits(short[1]))

    moved = next(iter(ours.stage.loaded.linears.values())).weight
    old = moved.data
    moved.data = old.clone()
    old.zero_()
    assert_near(ours.logits(short[1]).cpu(), reference.logits(short[1]))

    for model in (ours, reference):
        model.stage.open(NUM_PAGES)
    assert_near(ours.all_logits(short), reference.all_logits(short))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_types_that_depend_on_the_length_work_in_one_graph(cuda, tmp_path, rope):
    rope = rope | {"rope_theta": 100.0} | ({"original_max_position_embeddings": 5} if "long_factor" in rope else {})
    tiny_model(rope_parameters=rope, max_position_embeddings=5, num_hidden_layers=1).save_pretrained(tmp_path)
    batches = [[(2, 0, 4)], [(2, 4, 4)]]
    assert_near(Model(tmp_path, cuda).all_logits(batches), Model(tmp_path, CPU).all_logits(batches))


@pytest.mark.parametrize(
    "options", [{"cache_dtype": "int4"}, {"cache_dtype": "bfloat16"}, {"cache_dtype": "int8", "top_pages": 1}], ids=str
)
def test_a_cache_dtype_gives_the_cpus_logits_in_prefill_and_in_graphs(device, family, options):
    folder = family("qwen2", num_hidden_layers=1)
    batches = [[(2, 0, 15)], [(2, 15, 1)], [(2, 16, 1)]]
    assert_near(*(Model(folder, each, **options).all_logits(batches) for each in (device, CPU)), 1e-3)


def test_streamed_weights_adapters_and_sparse_attention_equal_the_cpus(device, family, monkeypatch):
    batches = [[(2, 0, 18)], [(2, 18, 1)]]
    assert_near(*(Model(family(), each, top_pages=1).all_logits(batches) for each in (device, CPU)))

    monkeypatch.setattr(shard_memory, "plan_memory", lambda *_: ServingBudget([0, 1, 2], 1 << 20))
    models = [Model(family(), each) for each in (device, CPU)]
    assert_near(*(model.all_logits(batches) for model in models))
    name = "model.layers.0.self_attn.v_proj"
    lora = Lora({name: 1.0}, save({f"{name}.A": torch.randn(2, 32), f"{name}.B": torch.randn(16, 2)}))
    for model in models:
        model.stage.loaded.adapters.set(1, lora)
    assert_near(*(model.logits(batches[1], adapter=1).cpu() for model in models))


@pytest.mark.parametrize(
    ("module", "kernel"),
    [("attention_kernels", "paged_attention"), ("rope_and_store", "rotate_and_store"), ("int8_matmul", "int8_matmul")],
)
def test_a_wrong_kernel_is_replaced_and_named(cuda, family, monkeypatch, module, kernel):
    owner = pytest.importorskip(f"atoll.kernels.cuda.serving.{module}")
    right = getattr(owner, kernel)
    monkeypatch.setattr(owner, kernel, lambda *arguments, **options: 0.9 * right(*arguments, **options))
    monkeypatch.setattr(KernelChecks, "verdicts", {k: v for k, v in KernelChecks.verdicts.items() if k[0] != kernel})
    said = []
    options = {"quantize": "int8"} if kernel == "int8_matmul" else {}
    batches = [[(2, 0, 3)]]
    ours = Model(family(), cuda, say=said.append, **options).all_logits(batches)
    assert_near(ours, Model(family(), CPU, **options).all_logits(batches), 1e-3)
    assert len(said) == 1 and kernel in said[0]


@pytest.mark.strict_only
@pytest.mark.parametrize("fault", ["sync", "memory", "stale", "memory_in_check"])
def test_a_graph_that_fails_is_given_up_and_named(device, family, monkeypatch, fault):
    right = CudaBackend.swiglu

    def faulty(self, gate_up):
        out = right(self, gate_up)
        if fault == "memory_in_check" or not torch.strict.is_current_stream_capturing():
            return out
        if fault == "memory":
            raise torch.OutOfMemoryError
        return gate_up.sum().item() if fault == "sync" else out.zero_()

    def out_of_memory(_):
        raise torch.OutOfMemoryError

    if fault == "memory_in_check":
        monkeypatch.setattr(torch.strict.CUDAGraph, "replay", out_of_memory)
    monkeypatch.setattr(CudaBackend, "swiglu", faulty)
    monkeypatch.setattr(KernelChecks, "verdicts", dict(KernelChecks.verdicts))
    said = []
    model = Model(family(), device, say=said.append)
    stream = torch.strict.current_stream()
    batches = [[(2, 0, 3)], [(2, 3, 1)]]
    assert_near(model.all_logits(batches), Model(family(), CPU).all_logits(batches))
    assert len(said) == 1 and "decode_graph" in said[0]
    assert torch.strict.current_stream() == stream


@pytest.mark.strict_only
def test_opening_a_stage_again_does_not_hold_two_caches(device, family):
    stage = Model(family(), device).stage
    stage.open(2000)
    before = torch.accelerator.memory_allocated(device)
    torch.accelerator.reset_peak_memory_stats(device)
    held_by_a_traceback = stage.cache.layers
    stage.open(2000)
    assert torch.accelerator.max_memory_allocated(device) < 1.1 * before
    assert stage.cache.layers is not held_by_a_traceback


@pytest.mark.strict_only
def test_old_cards_and_a_missing_triton_get_torchs_kernels_and_large_cards_a_larger_batch(device, monkeypatch):
    assert select_backend(device, torch.bfloat16, "auto").default_batch_tokens == 512
    with strict.configured(memory_bytes=24 * 10**9):
        assert select_backend(device, torch.bfloat16, "auto").default_batch_tokens == 2048
    said = []
    with strict.configured(capability=(7, 5)):
        assert type(select_backend(device, torch.float32, "auto", said.append)) is CudaBackend
    monkeypatch.setitem(sys.modules, "triton", None)
    assert type(select_backend(device, torch.float32, "auto", said.append)) is CudaBackend
    assert "sm_80" in said[0] and "Triton" in said[1]
    with pytest.raises(UserError, match="Triton"):
        select_backend(device, torch.float32, "native")


@pytest.mark.strict_only
def test_mps_takes_int8_and_streamed_weights(device, family, monkeypatch):
    monkeypatch.setattr(shard_memory, "plan_memory", lambda *_: ServingBudget([0, 1, 2], 1 << 20))
    with strict.configured(kind="mps"):
        ours = Model(family("qwen2"), device, quantize="int8").all_logits()
    assert_near(ours, Model(family("qwen2"), CPU, quantize="int8").all_logits(), 1e-3)
