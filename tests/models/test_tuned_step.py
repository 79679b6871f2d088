"""The tuned forward and backward pass against stock transformers."""

import copy

import numpy as np
import pytest
import torch
from families import FAMILIES, ROW_BY_ROW, make_rows, stock_loss, tiny_model, with_lora
from hypothesis import given
from hypothesis import strategies as st

from atoll.kernels.select import select_backend
from atoll.models import head
from atoll.models.flat_params import FlatParams
from atoll.models.fused import Fuse
from atoll.models.loss_model import LossModel
from atoll.models.packing import pack, packed
from atoll.models.transforms import Recompute

CPU = torch.device("cpu")


def tuned(model, backend=None, recompute=False):
    loss_model = LossModel(model, backend or select_backend(CPU, torch.float32))
    Fuse(loss_model.backend, loss_model.packed)(model)
    if recompute:
        Recompute()(model)
    return loss_model, FlatParams(model)


def assert_stock_result(model, rows, tolerance=2e-5, **options):
    """Sums in another order differ by rounding, relative to the size of the whole gradient."""
    stock = copy.deepcopy(model)
    expected = stock_loss(stock, rows)
    (0.5 * expected).backward()
    loss_model, arena = tuned(model, **options)
    loss = sum(loss_model.loss(batch, 0.5) for batch in ([rows] if loss_model.packed else [[row] for row in rows]))
    assert float(loss) == pytest.approx(expected.item(), rel=tolerance)
    for name, parameter in arena.parameters.items():
        wanted = stock.get_parameter(name).grad
        assert (parameter.grad - wanted).norm() <= tolerance * (wanted.norm() + 1e-2 * arena.gradients.norm()), name
    return loss_model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lora", [False, True])
def test_loss_and_gradients_equal_stock(family, lora):
    model = with_lora(tiny_model(family)) if lora else tiny_model(family)
    loss_model = assert_stock_result(model, make_rows(prefix=7 * lora))
    assert loss_model.packed == (family not in ROW_BY_ROW)
    assert loss_model.head is not None


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("lengths", [(12, 12, 12), (5, 17)])
def test_a_shared_prefix_is_computed_once_with_the_same_result(family, lengths):
    rows = make_rows(lengths, prefix=8)
    assert len(pack(rows, CPU).ids) == 8 + sum(lengths) - len(lengths)
    assert_stock_result(tiny_model(family), rows)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])
def test_recomputing_changes_nothing(family):
    assert_stock_result(tiny_model(family), make_rows(), recompute=True)


@pytest.mark.slow
@pytest.mark.parametrize("family, changes", [("mistral", {"sliding_window": 300}), ("gemma2", {}), ("minimax", {})])
@pytest.mark.parametrize("lengths", [(700, 700), (900, 30)])
def test_long_rows_go_in_tiles_with_the_same_result(family, changes, lengths):
    assert_stock_result(tiny_model(family, **changes), make_rows(lengths))


def test_adapters_with_trained_tied_embeddings():
    loss_model = assert_stock_result(with_lora(tiny_model(), train_embeddings=True), make_rows())
    assert loss_model.head.weight.requires_grad
    assert loss_model.head.weight is loss_model.model.get_input_embeddings().weight


def test_frozen_weights_that_came_in_bfloat16_stay_so_with_the_same_result():
    model = tiny_model("qwen2")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    layer = assert_stock_result(with_lora(model), make_rows()).model.model.layers[0]
    assert layer.self_attn.k_proj.weight.dtype == layer.mlp.down_proj.weight.dtype == torch.bfloat16


def test_the_head_in_several_chunks(monkeypatch):
    monkeypatch.setattr(head, "chunk_tokens", lambda *_: 4)
    assert_stock_result(tiny_model("gemma2"), make_rows())


def test_an_unknown_head_takes_the_models_own_logits():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 3)
    assert assert_stock_result(model, make_rows()).head is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_products():
    backend = select_backend(CPU, torch.float32)
    backend.onednn = frozenset({"output", "input", "weight"})
    assert_stock_result(tiny_model("qwen2"), make_rows(), backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("lora", [False, True])
def test_bfloat16_is_close_to_float32(family, lora):
    model = with_lora(tiny_model(family)) if lora else tiny_model(family)
    assert assert_stock_result(model, make_rows(), tolerance=0.06, backend=select_backend(CPU, torch.bfloat16)).packed


@pytest.mark.slow
def test_traced_kernels_equal_stock(monkeypatch):
    """Traces as the compiler does, but generates no C++, which would take a minute."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda kernel, **options: real(kernel, backend="eager", fullgraph=True))
    monkeypatch.setattr("atoll.kernels.reference.backend.MIN_SPEEDUP", 0)
    backend = select_backend(CPU, torch.float32)
    backend.try_compiling()
    assert_stock_result(tiny_model(), make_rows(), backend=backend)
    assert len(backend.compiled) == 5


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_packed_row_never_sees_its_neighbour(family):
    first, second = make_rows((11, 13))
    alone = tiny_model(family)(input_ids=torch.from_numpy(second[0][:-1])[None]).logits[0]
    loss_model, _ = tuned(tiny_model(family))
    results = []
    for ids in (first[0], (first[0] + 1) % 258):
        packing = pack([(ids, first[1]), second], CPU)
        with packed(packing):
            output = loss_model.model(
                input_ids=packing.ids[None], position_ids=packing.positions[None], use_cache=False
            )
        results.append(output.logits[0, 10:])
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], alone)


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=1, max_size=8), min_size=1, max_size=5))
def test_every_target_is_predicted_from_its_own_rows_history(drawn):
    rows = [
        (np.array([1, *(token for token, _ in row)]), np.array([False, *(flag for _, flag in row[:-1]), True]))
        for row in drawn
    ]
    packing = pack(rows, CPU)
    spread = torch.arange(len(packing.ids)) if packing.spread is None else packing.spread
    histories = {}
    for indices in spread.split(packing.lengths):
        for position, index in enumerate(indices.tolist()):
            assert packing.positions[index] == position
            history = packing.ids[indices[: position + 1]].tolist()
            assert histories.setdefault(index, history) == history
    found = [[*histories[i], t] for i, t in zip(packing.predictors.tolist(), packing.targets.tolist(), strict=True)]
    assert found == [ids[: i + 1].tolist() for ids, scored in rows for i in np.flatnonzero(scored)]
    if packing.collect is not None:
        assert spread[packing.collect].tolist() == list(range(len(packing.ids)))
