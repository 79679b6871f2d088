"""A training step on packed weights, against stock peft on the same values in fp32."""

import copy

import pytest
import torch
from families import ROW_BY_ROW, make_rows, stock_loss, tiny_model, with_lora

from atoll.kernels.quantized.block_types import Q4_0, Q8_0
from atoll.kernels.quantized.tensor import QuantizedTensor, quantized_parameters, set_data
from atoll.kernels.select import select_training_backend
from atoll.models.flat_params import FlatParams
from atoll.models.fused import Fuse
from atoll.models.loss_model import LossModel
from atoll.models.transforms import Recompute, blocks
from atoll.quantization.rounding import quantize

CPU = torch.device("cpu")
WIDTHS = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}


def twins(family, block_type_of=lambda name: Q4_0, **options):
    """The packed model and the expanded one, with equal adapters."""
    expanded = tiny_model(family, **{} if family in ("gpt2", "mamba") else WIDTHS)
    packed = copy.deepcopy(expanded)
    for name, parameter in packed.named_parameters():
        is_matrix = parameter.ndim > 1 and parameter.shape[-1] % 32 == 0 and not name.endswith("gate.weight")
        if is_matrix and block_type_of(name):
            set_data(parameter.requires_grad_(False), quantize(parameter, block_type_of(name)))
            expanded.get_parameter(name).data = parameter.dequantize()
    return with_lora(packed, **options), with_lora(expanded, **options)


def assert_stock_result(packed, expanded, kernels="torch", tolerance=2e-5, transforms=()):
    rows = make_rows()
    expected = stock_loss(expanded, rows)
    expected.backward()
    loss_model = LossModel(packed, select_training_backend(CPU, torch.float32, kernels))
    for transform in (Fuse(loss_model.backend, loss_model.packed), *transforms):
        transform(packed)
    flat = FlatParams(packed)
    loss = sum(loss_model.loss(batch, 1.0) for batch in ([rows] if loss_model.packed else [[row] for row in rows]))
    assert float(loss) == pytest.approx(expected.item(), rel=tolerance / 10 + 1e-5)
    assert list(flat.parameters) and quantized_parameters(packed)
    for name, parameter in flat.parameters.items():
        wanted = expanded.get_parameter(name).grad
        assert (parameter.grad - wanted).norm() <= tolerance * (wanted.norm() + 1e-2 * flat.gradients.norm()), name
    return loss_model


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "phi3", "mixtral", "gpt2", "mamba"])
def test_loss_and_gradients_equal_stock(family):
    loss_model = assert_stock_result(*twins(family))
    assert loss_model.packed == (family not in ROW_BY_ROW)
    assert isinstance(loss_model.head.weight, QuantizedTensor)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_integer_matmuls_are_close_to_stock(family):
    loss_model = assert_stock_result(*twins(family), kernels="auto", tolerance=0.08)
    assert loss_model.packed and loss_model.head


def test_packing_is_refused_for_an_error_that_is_smaller_than_that_of_integer_matmuls(monkeypatch):
    backend = select_training_backend(CPU, torch.float32, "auto")
    attend = backend.packed_attention
    monkeypatch.setattr(backend, "packed_attention", lambda *arguments: [1.005 * out for out in attend(*arguments)])
    assert not LossModel(twins("llama")[0], backend).packed


@pytest.mark.parametrize("other", [Q8_0, None], ids=["another type", "unquantized"])
def test_layers_that_are_fused_may_differ_in_type(other):
    assert_stock_result(*twins("qwen2", lambda name: other if "v_proj" in name or "up_proj" in name else Q4_0))


def test_trained_embeddings_are_expanded_and_stay_tied():
    loss_model = assert_stock_result(*twins("llama", train_embeddings=True))
    assert loss_model.head.weight.requires_grad
    assert loss_model.head.weight is loss_model.model.get_input_embeddings().weight


def test_trained_rows_leave_the_embedding_packed():
    loss_model = assert_stock_result(*twins("llama", embedding_ids=(5, 257), head_ids=(5, 257)))
    assert isinstance(loss_model.head.weight, QuantizedTensor)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_no_matrix_is_expanded_whole(family, monkeypatch):
    expand = QuantizedTensor.dequantize

    def only_rows(weight, dtype=None):
        assert weight.ndim == 2 and len(weight) < 64  # Those of a micro-batch's tokens.
        return expand(weight, dtype)

    models = twins(family)
    monkeypatch.setattr(QuantizedTensor, "dequantize", only_rows)
    assert assert_stock_result(*models).packed


@pytest.mark.parametrize(("kept_tokens", "expected"), [(0, [2, 2]), (30, [2, 1]), (50, [1, 1])])
def test_only_the_blocks_beyond_the_kept_tokens_run_again(kept_tokens, expected):
    packed, expanded = twins("llama")
    calls = [0, 0]

    def count_calls(model):
        for index, block in enumerate(blocks(model)):
            block.mlp.register_forward_pre_hook(lambda *_, index=index: calls.__setitem__(index, calls[index] + 1))

    assert_stock_result(packed, expanded, transforms=[Recompute(kept_tokens), count_calls])
    assert calls == expected
