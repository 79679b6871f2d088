"""Quantized weights on a GPU: the kernels against float64, their launches, and their fallbacks."""

import pytest
import strict
import torch
from gpu.test_decode import CPU, DECODE, DRAFTS, PREFILL, Model, assert_near
from quantized import quantized_twins, random_blocks

from atoll.core.device import device_kind
from atoll.kernels.base import ExpertMlps, ExpertStack
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.quantized import expanded
from atoll.kernels.quantized.block_types import BLOCK_TYPES, MXFP4, NF4, Q4_0, Q4_1, Q4_K, Q6_K, Q8_0
from atoll.kernels.quantized.int4 import Int4Linear
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.kernels.select import select_backend

BF16 = torch.bfloat16
WIDTHS = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}


def backend_on(device, dtype):
    return select_backend(device, dtype, "auto", pytest.fail)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.parametrize("block_type", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
def test_triton_expands_each_type_as_torch_does(cuda, block_type):
    weight = random_blocks(block_type, 6, 512)
    dequantizer = backend_on(cuda, torch.float32).dequantizer
    assert dequantizer.uses_triton(block_type, torch.float32)
    # Without the first row, the blocks of most types are not aligned.
    values = dequantizer.expand(weight.blocks.to(cuda)[1:], block_type, torch.float32)
    assert_near(values.cpu(), weight.dequantize()[1:], 1e-6)


@pytest.mark.strict_only
@pytest.mark.parametrize("capability", [(9, 0), (7, 5)])
@pytest.mark.parametrize("max_bytes", [1 << 20, 32 * 256 * 4])
def test_training_matmuls_take_any_mix_of_types(device, capability, max_bytes, monkeypatch):
    monkeypatch.setattr(expanded, "MAX_EXPANDED_BYTES", max_bytes)
    weights = [random_blocks(Q4_0, 40, 256), random_blocks(Q8_0, 7, 256), random_blocks(NF4, 24, 256)]
    values = torch.cat([weight.dequantize().double() for weight in weights])
    x = randn(5, 256)
    dy = randn(5, 71)
    bias = randn(71)
    with strict.configured(capability=capability):
        backend = select_backend(device, torch.float32, say=pytest.fail)
        packed = [weight.to(device) for weight in weights]
        inputs = [each.to(device) for each in (x, dy, bias)]
        y = backend.quantized_linear(inputs[0], packed, inputs[2])
        with strict.counting() as counts:
            dx = backend.quantized_input_gradient(inputs[1], packed)
    assert counts.syncs == 0
    if capability == (9, 0) and max_bytes > values.numel() * 4:
        assert counts.launches == len(weights) + 1
    assert_near(y.cpu(), x.double() @ values.T + bias, 1e-5)
    assert_near(dx.cpu(), dy.double() @ values, 1e-5)


def check_int4_linear(device, dtype, block_type, width):
    weight = random_blocks(block_type, 43, width)
    bias = 0.1 * randn(43)
    backend = backend_on(device, dtype)
    layer = backend.quantized_inference_linear(weight, bias, lambda tensor: tensor.to(device))
    assert isinstance(layer, Int4Linear) and layer.weight.nbytes == backend.quantized_bytes(weight)
    for num_tokens in (1, 17, 130):
        x = randn(num_tokens, width).to(dtype)
        expected = x.double() @ weight.dequantize().double().T + bias
        assert_near(layer(x.to(device)).cpu(), expected, 2e-2 if dtype == BF16 else 1e-5)
    assert layer.matmul(torch.empty(0, width, device=device)).shape == (0, 43)
    return layer


@pytest.mark.parametrize(("block_type", "width"), [(Q4_0, 96), (Q4_1, 64), (Q4_K, 256)])
def test_the_int4_matmul_takes_the_stored_codes(device, block_type, width, monkeypatch):
    if device_kind(device) == "cuda" and torch.get_device_module(device.type).get_device_capability() < (8, 0):
        pytest.skip("It needs bfloat16.")
    monkeypatch.setattr(expanded, "MAX_EXPANDED_BYTES", 16 * 256 * 2)
    check_int4_linear(device, BF16, block_type, width)


@pytest.mark.strict_only
def test_a_mac_has_the_int4_matmul_in_any_type_and_expands_for_many_tokens(device, no_verdicts):
    with strict.configured(kind="mps"):
        layer = check_int4_linear(device, torch.float32, Q4_K, 256)
        for num_tokens, calls in ((4, 1), (64, 0)):
            with strict.counting() as counts:
                layer(torch.ones(num_tokens, 256, device=device))
            assert (counts.kernels["_weight_int4pack_mm"], counts.syncs) == (calls, 0)


@pytest.mark.strict_only
def test_a_changed_layout_or_a_faulty_int4_matmul_changes_no_result(device, no_verdicts, monkeypatch):
    weight = random_blocks(Q4_0, 16, 64)
    x = randn(130, 64).to(BF16)
    said = []

    def check():
        backend = select_backend(device, BF16, "auto", said.append)
        layer = backend.quantized_inference_linear(weight, None, lambda tensor: tensor.to(device))
        assert_near(layer(x.to(device)).cpu(), x.float() @ weight.dequantize().T, 2e-2)
        return layer

    pack = torch._convert_weight_to_int4pack
    matmul = torch._weight_int4pack_mm
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda *given: ~pack(*given))
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda x, codes, *rest: matmul(x, ~codes, *rest))
    assert isinstance(check(), Int4Linear) and "int4_expansion" in said.pop()
    KernelChecks.verdicts.clear()
    monkeypatch.setattr(torch, "_weight_int4pack_mm", matmul)
    assert not isinstance(check(), Int4Linear) and "int4_matmul" in said.pop()


@pytest.mark.strict_only
def test_the_kernels_compile_without_spills(device):
    backend = backend_on(device, BF16)
    with strict.triton_launches() as launches:
        backend.dequantizer.expand(random_blocks(Q6_K, 1, 256).blocks.to(device), Q6_K, BF16)
        layer = backend.quantized_inference_linear(random_blocks(Q4_0, 8, 256), None, lambda tensor: tensor.to(device))
        layer(torch.ones(130, 256, device=device))
    reports = strict.compile_launches(launches, architectures=(80,))
    assert {report.name for report in reports} == {"_dequantize", "_expand_int4"}
    assert not any(report.spill_bytes for report in reports)


@pytest.mark.strict_only
@pytest.mark.parametrize(("block_type", "per_layer"), [(Q4_0, 15), (Q8_0, 22)])
def test_decoding_is_fused_and_takes_one_graph(device, family, block_type, per_layer, tmp_path, monkeypatch):
    packed, plain = quantized_twins(family("llama", **WIDTHS), tmp_path, block_type)
    model = Model(packed, device, BF16)
    logits = [model.logits(PREFILL)]
    with monkeypatch.context() as patch, strict.counting() as counts:
        patch.setattr("atoll.kernels.cuda.serving.graphs.MAX_TOKENS", 0)
        logits.append(model.logits(DECODE))
    print(f"Without a graph: {counts.launches} launches for 2 layers: {dict(counts.kernels)}")
    assert counts.syncs == 0 and counts.launches <= 2 * per_layer + 6
    assert counts.kernels["_weight_int4pack_mm" if block_type == Q4_0 else "_dequantize"] == 2 * 7 + 1
    model.logits(DECODE)
    with strict.counting() as counts:
        logits.append(model.logits(DRAFTS))
    assert (counts.graph_launches, counts.syncs) == (1, 0) and counts.launches <= 6
    assert_near(torch.cat(logits).cpu(), Model(plain, CPU).all_logits(), 3e-2)


@pytest.mark.strict_only
@pytest.mark.parametrize(("num_tokens", "is_transposed"), [(2, False), (9, False), (2, True), (9, True)])
def test_experts_are_expanded_in_bounded_parts_with_no_sync(device, num_tokens, is_transposed, monkeypatch):
    limit = 6 * 16 * 64 * 2
    monkeypatch.setattr(expanded, "MAX_EXPANDED_BYTES", limit)
    values = {"up_proj": random_blocks(MXFP4, 6, 64, 32), "down_proj": random_blocks(MXFP4, 6, 32, 64, seed=1)}
    if is_transposed:
        values = {name: QuantizedTensor(each.blocks, MXFP4.transposed()) for name, each in values.items()}
    values["up_proj_bias"] = 0.01 * randn(6, 64)
    routing, chosen = randn(num_tokens, 6).softmax(1).topk(2)

    def prepare(backend, values):
        mlps = ExpertMlps(6, [ExpertStack(range(6), values)], "up_proj", torch.tanh, is_transposed, {})
        x = randn(num_tokens, 32).to(backend.device).requires_grad_()
        inputs = chosen.to(backend.device), routing.to(backend.device)

        def run():
            y = backend.mix_experts(x, *inputs, mlps)
            return y, torch.autograd.grad(y, x, x.detach())[0]

        return run

    expected = prepare(
        ReferenceBackend(CPU, torch.float32), {name: dequantized(each) for name, each in values.items()}
    )()
    backend = backend_on(device, BF16)
    run = prepare(backend, {name: each.to(device) for name, each in values.items()})
    run()
    shapes = []
    expand = backend.dequantizer.expand
    monkeypatch.setattr(backend.dequantizer, "expand", lambda *given: shapes.append(expand(*given)) or shapes[-1])
    with strict.counting() as counts:
        results = run()
    assert counts.syncs == 0 and len(shapes) > 4
    assert all(len(each) == min(2 * num_tokens, 6) and each.nbytes <= limit for each in shapes)
    for ours, reference in zip(results, expected, strict=True):
        assert_near(ours.cpu(), reference, 3e-2)
