"""Each backend against the reference on the same device, and the choice among them."""

import shutil

import numpy as np
import pytest
import torch
from families import save_model, tiny_model

from atoll import UserError
from atoll.config.serve import GenerateConfig
from atoll.kernels.cpu.backend import CpuBackend, NativeCpuBackend
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.kernels.select import select_backend
from atoll.models.flat_params import FlatParams
from atoll.models.fused import Fuse
from atoll.models.loading import source
from atoll.models.loss_model import LossModel
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.loading import load_shard
from atoll.serving.runner.parallel_plan import make_serving_plan
from atoll.serving.runner.stage import SingleRank, Stage

CPU = torch.device("cpu")


@pytest.fixture(params=["blas", "onednn", "native"])
def backend(request, monkeypatch):
    monkeypatch.setattr("atoll.kernels.cpu.backend._GRADIENT_TILE_VALUES", 256)
    if request.param == "native":
        if not shutil.which("cc"):
            pytest.skip("It needs a C compiler.")
        return select_backend(CPU, torch.float32, "native")
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("It needs torch with oneDNN.")
    backend = select_backend(CPU, torch.float32)
    backend.onednn = frozenset({"output", "input", "weight"} if request.param == "onednn" else ())
    return backend


def assert_as_reference(compute, backend):
    """Sums in another order differ by rounding."""
    expected = compute(ReferenceBackend(backend.device, backend.dtype))
    for ours, reference in zip(compute(backend), expected, strict=True):
        assert (ours - reference).norm() < 2e-5 * reference.norm()


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2"])
def test_a_training_step_equals_the_reference(backend, family):
    random = np.random.default_rng(0)
    samples = [(random.integers(0, 258, length), np.ones(length, bool)) for length in (9, 23, 14)]

    def loss_and_gradients(backend):
        model = tiny_model(family).to(backend.device)
        loss_model = LossModel(model, backend)
        Fuse(backend, loss_model.packed)(model)
        params = FlatParams(model)
        return loss_model.loss(samples, 1.0), params.gradients

    assert_as_reference(loss_and_gradients, backend)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2"])
def test_prefill_and_decode_equal_the_reference(backend, family, tmp_path):
    save_model(tmp_path, family)
    config = GenerateConfig(model=str(tmp_path), prompts="unused")
    plan = make_serving_plan(config, source.load_config(tmp_path))

    @torch.no_grad()
    def hidden_states(backend):
        stage = Stage(config, load_shard(config, tmp_path, plan, 0, backend, 1), plan, backend)
        stage.open(num_pages=4)
        for span in (SequenceSpan(0, 20, [2, 1]), SequenceSpan(20, 1, [2, 1], is_decode=True)):
            positions = list(range(span.start, span.start + span.count))
            yield stage.run([span], stage.loaded.ends.embed(positions, positions), SingleRank())

    assert_as_reference(hidden_states, backend)


def test_other_devices_get_the_reference_and_refuse_the_native_kernels():
    other = torch.device("meta")
    assert type(select_backend(other, torch.float32, "auto")) is ReferenceBackend
    with pytest.raises(UserError, match="they are for CPUs"):
        select_backend(other, torch.float32, "native")


def test_without_a_compiler_auto_falls_back_and_says_why(monkeypatch):
    monkeypatch.setenv("CC", "false")
    said = []
    assert type(select_backend(CPU, torch.bfloat16, "auto", said.append)) is CpuBackend
    assert "the compiler failed" in said[0]


@pytest.mark.skipif(not shutil.which("cc"), reason="It needs a C compiler.")
def test_the_native_kernels_compute_in_float32_whatever_holds_the_weights():
    backend = select_backend(CPU, torch.bfloat16, "auto")
    assert type(backend) is NativeCpuBackend
    assert (backend.dtype, backend.weight_dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("error", ["TritonMissing", "GPUTooOldForTriton"])
def test_compiling_survives_a_machine_that_cannot_run_triton(monkeypatch, error):
    def compiled(*_):
        from torch._inductor import exc

        kind = getattr(exc, error)
        raise kind.__new__(kind)  # Their constructors differ between torch's releases.

    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    backend = ReferenceBackend(CPU, torch.float32)
    gate_up = torch.randn(3, 8)
    expected = backend.swiglu(gate_up)
    backend.try_compiling()
    assert torch.equal(backend.swiglu(gate_up), expected)
    assert not backend.compiled
