"""The C matmuls on quantized weights: serving's layers and fused blocks, training's two matmuls, and experts."""

import ctypes
import mmap
import platform
import shutil
import sys

import block_checks
import pytest
import torch
from block_checks import assert_backward, assert_forward, inputs_with_outliers, served
from families import save_model
from hypothesis import given
from hypothesis import strategies as st
from quantized import random_blocks
from torch.nn import functional as F

from atoll.config.serve import GenerateConfig
from atoll.core.errors import UserError
from atoll.kernels.base import ExpertMlps, ExpertStack
from atoll.kernels.cpu import library
from atoll.kernels.quantized.block_types import BLOCK_TYPES, Q4_0, Q4_1, Q5_0, Q8_0, block_type_named
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.kernels.select import select_backend, select_training_backend
from atoll.models.loading import source
from atoll.quantization import weights_file
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.loading import load_shard
from atoll.serving.runner.parallel_plan import make_serving_plan
from atoll.serving.runner.stage import SingleRank, Stage

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="It needs a C compiler.")

CPU = torch.device("cpu")
NARROWER = ["-march=x86-64", "-mavx2 -mfma"] if platform.machine() == "x86_64" else []


@pytest.fixture(scope="module")
def backend():
    return select_backend(CPU, torch.float32, "native")


@pytest.fixture(scope="module", params=["", *NARROWER])
def any_backend(request):
    if "avx2" in request.param and not torch.cpu._is_avx2_supported():
        pytest.skip("It needs a CPU with these instructions.")
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setenv("CFLAGS", request.param)
        return select_backend(CPU, torch.float32, "native")


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_each_block_type(any_backend, name):
    block_checks.check_block_type(any_backend, name)


@pytest.mark.parametrize("name", block_checks.WIDTHS_OF_CODES)
def test_the_largest_sums_do_not_overflow(any_backend, name):
    block_checks.check_largest_sums(any_backend, name)


def test_bfloat16_is_float32_rounded_once(any_backend):
    block_checks.check_bfloat16(any_backend)


@given(
    st.sampled_from([1, 2, 7, 20]),
    st.integers(1, 18),
    st.lists(st.tuples(st.sampled_from(sorted(BLOCK_TYPES)), st.integers(1, 300)), min_size=1, max_size=3),
    st.integers(1, 3),
)
def test_matrices_of_any_shapes_and_types_side_by_side(backend, rows, num_groups, matrices, threads):
    torch.manual_seed(rows)
    torch.set_num_threads(threads)
    size = max(BLOCK_TYPES[name].size for name, _ in matrices)
    width = -(-32 * num_groups // size) * size
    weights = [random_blocks(BLOCK_TYPES[name], outputs, width, seed=outputs) for name, outputs in matrices]
    widths = [len(weight) for weight in weights]
    x = inputs_with_outliers(rows, width)
    bias = torch.randn(sum(widths))
    y = backend.quantized_linear(x, weights, bias)
    for weight, part, own_bias in zip(weights, y.split(widths, 1), bias.split(widths), strict=True):
        assert_forward(part, x, weight, own_bias)
    dy = torch.randn(rows, sum(widths))
    assert_backward(backend.quantized_input_gradient(dy, weights), dy, weights)


@pytest.mark.parametrize("threads", [2, 9], ids=["threads-have-their-own-rows", "threads-share-rows"])
def test_more_rows_than_one_block_give_what_each_gives_alone(backend, threads):
    torch.set_num_threads(threads)
    weight = random_blocks(Q4_0, 70, 288)
    for multiply, width in ((backend.quantized_linear, 288), (backend.quantized_input_gradient, 70)):
        x = torch.randn(2, 530, width)
        result = multiply(x, [weight])
        assert torch.equal(result[1, -1:], multiply(x[1, -1:], [weight]))
        assert torch.equal(result.flatten(0, 1), torch.cat([multiply(x, [weight]) for x in x.view(10, -1, width)]))
        assert multiply(x[:0], [weight]).shape == (0, *result.shape[1:])


def test_one_row_of_a_long_matrix_is_the_same_on_any_threads(backend):
    weights = [random_blocks(Q4_0, 9001, 256), random_blocks(Q8_0, 2000, 256)]
    x = torch.randn(2, 256)
    wanted = backend.quantized_linear(x, weights)[:1]
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        assert torch.equal(backend.quantized_linear(x[:1], weights), wanted)


def test_slices_of_weights_and_inputs_and_float16(backend):
    weight = random_blocks(Q4_0, 40, 128)[::2, 32:96]
    x = torch.randn(64, 5).half().T
    assert_forward(backend.quantized_linear(x, [weight]), x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block_type", [Q4_0, Q4_1])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(backend, block_type, dtype):
    weight = random_blocks(block_type, 64, 64)
    x = torch.randn(7, 64).to(dtype)
    x[0] = 0
    x[1] *= 1e-30
    x[2] *= 1e30
    x[4, 3], x[5, 40], x[6, 63] = torch.nan, torch.inf, -torch.inf
    y = backend.quantized_linear(x, [weight])
    dx = backend.quantized_input_gradient(x, [weight])
    for row in range(1, 4):
        assert_forward(y[row, None], x[row, None], weight)
        assert_backward(dx[row, None], x[row, None], [weight])
    for result in (y, dx):
        assert not result[0].any()
        assert result[:4].isfinite().all()
        assert result[4:].isnan().all()


def test_scales_that_are_zero_tiny_or_not_finite(any_backend):
    weight = random_blocks(Q4_0, 4, 32)
    weight.blocks[:, :2] = torch.tensor([[0], [-3e-7], [torch.inf], [torch.nan]]).half().view(torch.uint8)
    x = torch.randn(3, 32)
    y = any_backend.quantized_linear(x, [weight])
    assert_forward(y[:, :2], x, weight[:2])
    assert not y[:, 2:].isfinite().any()
    assert any_backend.quantized_input_gradient(y[:, :3].nan_to_num(1, 1, 1), [weight[:3]]).isnan().all()


@pytest.mark.skipif(sys.platform != "linux", reason="It protects pages through libc.")
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_nothing_outside_a_mapped_tensor_is_read(backend, name):
    block_type = BLOCK_TYPES[name]
    size = 8 * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    inside = memory[mmap.PAGESIZE :][:size]
    for guard in (memory.data_ptr(), inside.data_ptr() + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for outputs in (1, 16, 32, 33):
        weight = random_blocks(block_type, outputs, block_type.size)
        for place in (inside[: weight.nbytes], inside[-weight.nbytes :]):
            guarded = weight.with_blocks(place.view(outputs, -1).copy_(weight.blocks))
            for rows in (1, 2):
                x = torch.randn(rows, block_type.size)
                y = served(backend, guarded)(x)
                assert torch.equal(y, served(backend, weight)(x))
            dx = backend.quantized_input_gradient(y, [guarded])
            assert torch.equal(dx, backend.quantized_input_gradient(y, [weight]))


def test_serving_reads_the_blocks_where_they_are(backend):
    weight = random_blocks(Q4_0, 8, 64)
    assert served(backend, weight).weight.data_ptr() == weight.blocks.data_ptr()
    assert backend.quantized_bytes(weight) == weight.blocks.nbytes


def test_a_rare_type_is_served_in_eight_bits_and_trained_exactly(backend):
    weight = random_blocks(block_type_named("IQ2_XXS"), 20, 256)
    x = torch.randn(3, 256)
    wanted = x @ weight.dequantize().T
    linear = served(backend, weight)
    assert (linear(x) - wanted).norm() < 0.015 * wanted.norm()
    assert backend.quantized_bytes(weight) == linear.weight.nbytes
    torch.testing.assert_close(backend.quantized_linear(x, [weight]), wanted)


def test_training_gets_the_arithmetic_that_it_asks_for(monkeypatch):
    weight = random_blocks(Q4_0, 8, 64)
    x = torch.randn(3, 64).bfloat16()
    exact = select_training_backend(CPU, torch.bfloat16, "torch").linear(x, weight)
    assert torch.equal(exact, F.linear(x, weight.dequantize(torch.bfloat16)))
    for kernels in ("auto", "native"):
        backend = select_training_backend(CPU, torch.bfloat16, kernels)
        assert backend.dtype == torch.bfloat16
        assert_forward(backend.linear(x, weight), x, weight)
    monkeypatch.setenv("CC", "false")
    said = []
    backend = select_training_backend(CPU, torch.bfloat16, "auto", said.append)
    backend.linear(x, weight.dequantize())
    assert not said
    for _ in range(2):
        assert torch.equal(backend.linear(x, weight), exact)
    assert len(said) == 1
    with pytest.raises(UserError, match="the compiler failed"):
        select_training_backend(CPU, torch.bfloat16, "native")


def test_fused_blocks_take_a_different_type_for_each_matrix(backend, tmp_path):
    plain = save_model(tmp_path / "plain", "qwen2", intermediate_size=96)
    tensors = {name: each.detach().clone() for name, each in source.load_model(plain).named_parameters()}
    for name, block_type in {"q_proj": Q4_0, "v_proj": Q8_0, "o_proj": Q5_0, "up_proj": Q4_1}.items():
        for key in [key for key in tensors if key.endswith(f"{name}.weight")]:
            tensors[key] = random_blocks(block_type, *tensors[key].shape)
    folder = shutil.copytree(plain, tmp_path / "packed", ignore=shutil.ignore_patterns("*.safetensors*"))
    weights_file.write_quantized(folder / weights_file.NAME, tensors)
    config = GenerateConfig(model=str(folder), prompts="unused")
    plan = make_serving_plan(config, source.load_config(folder))

    @torch.no_grad()
    def hidden_states(backend, *counts):
        shard = load_shard(config, folder, plan, 0, backend, 1)
        assert shard.can_fuse
        stage = Stage(config, shard, plan, backend)
        stage.open(num_pages=4)
        parts = []
        for count in counts:
            positions = list(range(start := sum(part.shape[1] for part in parts), start + count))
            span = SequenceSpan(start, count, [2, 1])
            parts.append(stage.run([span], shard.ends.embed(positions, positions), SingleRank()))
        return torch.cat(parts, 1)

    wanted = hidden_states(ReferenceBackend(CPU, torch.float32), 21)
    for counts in ([21], [17, 3, 1]):
        assert (hidden_states(backend, *counts) - wanted).norm() < 0.02 * wanted.norm()


def experts_of(ids, is_transposed=False, has_biases=False, has_lora=False, expand=False):
    """Five experts with a width of 64, of which this rank has those with `ids`."""
    generator = torch.Generator().manual_seed(0)
    values = {}
    lora_factors = {}
    for name, block_type, outputs, inputs in (("gate_up_proj", Q4_0, 192, 64), ("down_proj", Q5_0, 64, 96)):
        stacked = random_blocks(block_type, len(ids), outputs, inputs)
        if is_transposed:
            stacked = QuantizedTensor(stacked.blocks, block_type.transposed())
        values[name] = dequantized(stacked) if expand else stacked
        if has_biases:
            values[f"{name}_bias"] = 0.1 * torch.randn(len(ids), outputs, generator=generator)
        if has_lora:
            factors = [0.05 * torch.randn(5, *shape, generator=generator) for shape in ((inputs, 4), (4, outputs))]
            lora_factors[name] = tuple(factor.requires_grad_() for factor in factors)

    def activation(gate_up):
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    return ExpertMlps(5, [ExpertStack(ids, values)], "gate_up_proj", activation, is_transposed, lora_factors)


@pytest.mark.parametrize("ids", [range(5), [3, 1]])
@pytest.mark.parametrize(("is_transposed", "has_biases"), [(False, False), (True, True)])
def test_served_experts_take_one_call_for_each_matrix(backend, ids, is_transposed, has_biases, monkeypatch):
    x = torch.randn(9, 64)
    weights, chosen = torch.rand(9, 5).topk(2)
    chosen[~torch.isin(chosen, torch.tensor(ids))] = 5
    expanded = experts_of(ids, is_transposed, has_biases, expand=True)
    wanted = ReferenceBackend(CPU, torch.float32).mix_experts(x, chosen, weights, expanded)
    called = []
    call = library.NativeLibrary.call
    monkeypatch.setattr(library.NativeLibrary, "call", lambda *given: (called.append(given[1]), call(*given)))
    experts = experts_of(ids, is_transposed, has_biases)
    result = backend.mix_experts(x, chosen, weights, experts)
    assert called == ["experts_linear"] * 2
    assert (result - wanted).norm() < 0.03 * wanted.norm()
    for rows in [*(slice(row, row + 1) for row in range(9)), slice(0)]:
        assert torch.equal(backend.mix_experts(x[rows], chosen[rows], weights[rows], experts), result[rows])


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("kernels", "tolerance"), [("torch", 1e-5), ("native", 0.03)])
def test_quantized_experts_train_their_adapters(kernels, tolerance, is_transposed):
    x = torch.randn(20, 64, requires_grad=True)
    weights, chosen = torch.rand(20, 5).topk(2)
    dy = torch.randn(20, 64)

    def output_and_gradients(backend, expand):
        experts = experts_of(range(5), is_transposed, has_biases=True, has_lora=True, expand=expand)
        y = backend.mix_experts(x, chosen, weights.requires_grad_(), experts)
        factors = [factor for pair in experts.lora_factors.values() for factor in pair]
        return y, *torch.autograd.grad(y, [x, weights, *factors], dy)

    ours = output_and_gradients(select_training_backend(CPU, torch.float32, kernels), expand=False)
    for result, wanted in zip(ours, output_and_gradients(ReferenceBackend(CPU, torch.float32), True), strict=True):
        assert (result - wanted).norm() < tolerance * wanted.norm()
