"""Whole training steps on the GPU: their results, what they launch, and what a faulty kernel does to them."""

import gc
import sys
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import strict
import torch
from families import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.core.device import pick_dtype
from atoll.kernels.cuda import trials
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.select import select_backend
from atoll.models.fused import Fuse, fuse_model
from atoll.models.loss_model import LossModel
from atoll.models.transforms import AddLora, Recompute
from atoll.training.batch import Batch
from atoll.training.executors.base import GradientRequest, ignore
from atoll.training.executors.local import LocalExecutor
from atoll.training.memory.sizing import Sizing, plan_sizes
from atoll.training.objectives.sft import CrossEntropy
from atoll.training.optim.adamw import AdamW

CPU = torch.device("cpu")
SIZING = Sizing(0, 0, micro_tokens=16384, recompute=False, memory_bytes=0, checkpoint_bytes=0, state_bytes=0, fits=True)
REQUEST = GradientRequest(CrossEntropy(), 1.0)
# Of the whole gradient's norm. In 16 bits that is the rounding of some tens of matmuls, against the CPU's fp32.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
LENGTHS_OF_2963_TOKENS = (121, 702, 333, 96, 515, 260, 614, 330)


def make_batch(lengths=(9, 23, 14), prefix=0):
    random = np.random.default_rng(0)
    opening = random.integers(0, 258, prefix)
    sequences = [np.concatenate([opening, random.integers(0, 258, length)]) for length in lengths]
    return Batch.of([(ids, np.ones(len(ids), bool)) for ids in sequences])


def make_executor(device, dtype, family="llama", lora=False, recompute=False, say=None, **changes):
    model = tiny_model(family, **changes)
    if lora:
        model = AddLora(4)(model.to(dtype))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = 0.1 * torch.randn(parameter.shape)
    backend = select_backend(device, dtype, say=say)
    loss_model = LossModel(model.to(device), backend)
    assert loss_model.packed
    Fuse(backend, loss_model.packed)(model)
    if recompute:
        Recompute()(model)
    executor = LocalExecutor(loss_model, SIZING, balances=False)
    return executor, executor.new_params(AdamW())


def assert_as_on_the_cpu(device, dtype, batch, **options):
    """Returns what the backend has said."""
    said = []
    results = []
    for where, compute_dtype in ((device, dtype), (CPU, torch.float32)):
        executor, params = make_executor(where, compute_dtype, say=said.append, **options)
        ready = []
        loss = executor.forward_backward([batch], GradientRequest(CrossEntropy(), 1.0, on_ready=ready.append)).loss
        assert Counter(ready) == Counter(list(params.replica.layout.shapes))
        results.append((loss, params.replica.layout.views(params.replica.gradients.cpu())))
    (loss, gradients), (expected_loss, expected) = results
    assert loss == pytest.approx(expected_loss, rel=TOLERANCES[dtype] / 10)
    whole = torch.cat([each.flatten() for each in expected.values()]).norm()
    for name, wanted in expected.items():
        assert (gradients[name] - wanted).norm() <= TOLERANCES[dtype] * (wanted.norm() + 0.05 * whole), name
    return said


@pytest.mark.parametrize(
    "family, dtype, options",
    [
        ("llama", torch.float32, {}),
        ("llama", torch.bfloat16, {"lora": True}),
        ("qwen2", torch.float16, {"recompute": True}),
        ("qwen3", torch.bfloat16, {}),
        ("mistral", torch.float32, {"lora": True}),
        ("gemma2", torch.float32, {}),
        ("qwen3_moe", torch.float32, {}),
        ("gpt_neox", torch.bfloat16, {}),
    ],
)
def test_a_step_equals_the_cpus(device, family, dtype, options):
    if dtype == torch.bfloat16 and pick_dtype("auto", device) != dtype:
        pytest.skip("It needs bfloat16.")
    batch = make_batch(prefix=7 if "lora" in options else 0)
    assert not assert_as_on_the_cpu(device, dtype, batch, family=family, **options)


@pytest.mark.strict_only
def test_a_card_before_sm_80_has_no_triton_kernel_and_still_one_attention_call(device):
    with strict.configured(capability=(7, 5)), strict.triton_launches() as launches:
        assert not assert_as_on_the_cpu(device, torch.float16, make_batch(), family="mistral")
        executor, _ = make_executor(device, torch.float16, "mistral")
        with strict.counting() as counts:
            executor.forward_backward([make_batch()], REQUEST)
    assert not launches
    assert counts.kernels["_efficient_attention_forward"] == 2


def test_the_working_weights_follow_every_change_of_the_master_weights(device):
    """Each result must be that of an executor which has never seen other weights."""
    batch = make_batch((9,))
    executor, first = make_executor(device, torch.float16, num_hidden_layers=1)
    second = executor.new_params(AdamW())
    starting_loss = executor.forward_backward([batch], REQUEST).loss

    def fresh_loss(params):
        fresh, own = make_executor(device, torch.float16, num_hidden_layers=1)
        own.replica.weights.copy_(params.replica.weights)
        return fresh.forward(batch, CrossEntropy(), ignore).loss

    first.step(1, lr=0.01, scale=1.0)
    assert executor.forward(batch, CrossEntropy(), ignore).loss == fresh_loss(first) != starting_loss

    first.replica.weights.data.mul_(0.5)  # As a merge or a resumed checkpoint does, with no notice.
    merged_loss = fresh_loss(first)
    assert executor.forward_backward([batch], REQUEST).loss == merged_loss

    def with_reference_model():
        executor.use(second)
        assert executor.forward(batch, CrossEntropy(), ignore).loss == starting_loss
        executor.use(first)
        yield batch

    assert executor.forward_backward(with_reference_model(), REQUEST).loss == merged_loss


@pytest.mark.strict_only
def test_the_memory_model_counts_the_state_that_a_step_keeps(device):
    gc.collect()  # Or the models of earlier tests could be freed between the two readings.
    before = torch.accelerator.memory_allocated(device)
    executor, _ = kept = make_executor(device, torch.bfloat16, vocab_size=20_000)
    used = torch.accelerator.memory_allocated(device) - before
    sizing = plan_sizes(executor.model.model, device, torch.bfloat16, free_bytes=2**30, longest_sample=8)
    assert sizing.state_bytes == 18 * sizing.trainable == pytest.approx(used, rel=0.02), kept


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(KernelChecks, "verdicts", {})


def off_by_a_tenth(function):
    def wrong(*arguments, **options):
        results = function(*arguments, **options)
        first = results
        while not isinstance(first, torch.Tensor):
            first = first[0]
        first.mul_(1.1)
        return results

    return wrong


@pytest.mark.strict_only
def test_wrong_kernels_are_named_once_and_change_no_result(device, unchecked, monkeypatch):
    from atoll.kernels.cuda.attention import FlashKernel

    kernels = trials.triton_kernels()
    planted = {
        "rms_norm_backward": (kernels.norm, "backward"),
        "rope": (kernels.rope, "rotate"),
        "swiglu": (kernels.swiglu, "forward"),
        "swiglu_backward": (kernels.swiglu, "backward"),
        "cross_entropy": (kernels.softmax.FusedSoftmax, "gradient"),
        "flash_attention": (FlashKernel, "backward"),
    }
    for owner, name in planted.values():
        monkeypatch.setattr(owner, name, off_by_a_tenth(getattr(owner, name)))

    class Uncompilable:
        def __getitem__(self, grid):
            raise RuntimeError("ptxas failed.\nA long log.")

    monkeypatch.setattr(kernels.norm, "_add_rms_norm", Uncompilable())
    said = assert_as_on_the_cpu(device, torch.float16, make_batch(), family="qwen3")
    assert sorted(message.partition("kernel ")[2].partition(",")[0] for message in said) == sorted(
        [*planted, "rms_norm"]
    )
    assert any(message.endswith("rms_norm, since it failed with RuntimeError: ptxas failed.") for message in said)


@pytest.mark.strict_only
def test_without_triton_the_reference_runs(device, unchecked, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("atoll.kernels.cuda.triton_kernels")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("atoll.kernels.cuda.triton_kernels", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    said = assert_as_on_the_cpu(device, torch.bfloat16, make_batch())
    assert said == ["Using the slower reference in place of the Triton kernels, since Triton is not installed."]


@pytest.mark.strict_only
@pytest.mark.parametrize("family, lora", [("qwen3", False), ("llama", True)])
def test_a_step_runs_only_binaries_that_a_trial_has_run(device, unchecked, monkeypatch, family, lora):
    tried = set()
    passes = KernelChecks.passes

    def recording(*arguments):
        with strict.triton_launches() as launches:
            verdict = passes(*arguments)
        tried.update(launch.binary for launch in launches)
        return verdict

    monkeypatch.setattr(KernelChecks, "passes", recording)
    executor, _ = make_executor(device, torch.bfloat16, family, lora, num_hidden_layers=1)
    with strict.triton_launches() as launches:
        for lengths in ((17,), (2,), (4, 5)):  # Triton would tell apart 16 tokens, and one.
            executor.forward_backward([make_batch(lengths)], REQUEST)
    assert {launch.binary for launch in launches} == tried


def step_at_real_size(device, monkeypatch, shapes, lengths, lora=False, recording=nullcontext):
    """The counts of a bf16 step with its update. Nothing is computed, so all trials are left out."""
    monkeypatch.setattr(KernelChecks, "passes", lambda *_: True)
    monkeypatch.setattr(LossModel, "_try_packing", lambda *_: None)
    monkeypatch.setattr(LossModel, "_is_close", lambda *_: True)
    with torch.device("meta"):
        config = AutoConfig.for_model(**{"model_type": "llama", **shapes})
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if lora else torch.float32)
        if lora:
            model = AddLora(16)(model)
    with strict.shapes_only(min_elements=64):
        model.to_empty(device=device).tie_weights()
        backend = select_backend(device, torch.bfloat16)
        loss_model = LossModel(model, backend)
        loss_model.packed = True
        fuse_model(model, backend, packed=True)
        executor = LocalExecutor(loss_model, SIZING, balances=False)
        params = executor.new_params(AdamW(weight_decay=0.1, clip=1.0))
        with strict.counting() as counts, recording() as recorded:
            stats = executor.forward_backward([make_batch(lengths)], REQUEST)
            params.step(1, lr=1e-4, scale=1.0)
    print(f"\n{stats.num_tokens} tokens: {counts.launches} launches, {counts.syncs} syncs")
    return counts, recorded


@pytest.mark.strict_only
@pytest.mark.parametrize("lora, max_launches", [(False, 1200), (True, 1900)])
def test_launches_and_syncs_of_a_step_of_smollm2_135m(device, monkeypatch, lora, max_launches):
    counts, _ = step_at_real_size(device, monkeypatch, SMOLLM2_135M, LENGTHS_OF_2963_TOKENS, lora)
    assert counts.launches <= max_launches
    assert counts.syncs <= 3
    assert counts.kernels["_flash_attention_forward"] == counts.kernels["_flash_attention_backward"] == 30
    # It adds atomically, in any order. The one that is left has no index twice: that of the loss tokens' rows.
    assert counts.kernels["index_add_"] == 1


@pytest.mark.strict_only
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("dtype, kernel", [(torch.bfloat16, "flash"), (torch.float32, "efficient")])
def test_one_attention_call_for_each_layer_with_any_mix_of_lengths(device, family, dtype, kernel):
    executor, _ = make_executor(device, dtype, family)
    executor.forward_backward([make_batch((8, 2))], REQUEST)
    with strict.counting() as counts:
        executor.forward_backward([make_batch((2, 9, 3, 3, 17, 2, 6))], REQUEST)
    calls = {name: count for name, count in counts.kernels.items() if "attention" in name}
    assert calls == {f"_{kernel}_attention_forward": 2, f"_{kernel}_attention_backward": 2}


@pytest.mark.strict_only
def test_launches_and_syncs_do_not_grow_with_the_experts(device, monkeypatch):
    shapes = SMOLLM2_135M | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts_per_tok": 2}
    few, many = (
        step_at_real_size(device, monkeypatch, shapes | {"num_experts": count}, (300, 200))[0] for count in (4, 64)
    )
    assert many.kernels == few.kernels
    assert many.kernels["_grouped_mm"] == 2 * 6
    assert many.syncs <= 3


@pytest.mark.strict_only
@pytest.mark.parametrize(
    "family, lora, hidden_size, intermediate_size, num_heads, vocab_size",
    [
        ("llama", False, 8192, 28672, 64, 128256),  # Llama 3 70B, whose rows are the widest that the norm takes.
        ("llama", True, 576, 1536, 9, 49152),
        ("gemma2", True, 2304, 9216, 8, 256000),  # Only its cross-entropy is fused, with a soft cap.
    ],
)
def test_the_triton_kernels_compile_without_spills(
    device, monkeypatch, family, lora, hidden_size, intermediate_size, num_heads, vocab_size
):
    shapes = {
        "model_type": family,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": 1,
        "num_attention_heads": num_heads,
        "num_key_value_heads": 3 if num_heads == 9 else 8,
        "vocab_size": vocab_size,
    }
    _, launches = step_at_real_size(device, monkeypatch, shapes, (300,), lora, strict.triton_launches)
    reports = strict.compile_launches(launches)
    assert len({(report.name, report.architecture) for report in reports}) == 2 * (2 if family == "gemma2" else 6)
    assert [(report.name, report.architecture) for report in reports if report.spill_bytes] == []
