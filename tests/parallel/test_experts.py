"""atoll's way to run experts against the stock modules, and the choices of chunks and copies."""

import pytest
import torch
from families import FAMILIES, tiny_model
from hypothesis import given
from hypothesis import strategies as st

from atoll.kernels.select import select_backend
from atoll.models.experts import ExpertLayer, find_experts
from atoll.models.flat_params import FlatParams
from atoll.models.transforms import AddLora
from atoll.parallel.expert.tuning import LoadForecast, best_chunks, hottest
from atoll.parallel.transfer_cost import TransferCost


@pytest.mark.parametrize("family, lora", [("mixtral", 0), ("mixtral", 2), ("gpt_oss", 0)])
def test_experts_give_the_stock_output_and_gradients(monkeypatch, family, lora):
    """gpt-oss has biases, transposed weights and a gate of its own."""
    monkeypatch.setitem(FAMILIES, "gpt_oss", FAMILIES["mixtral"])
    model = AddLora(lora)(tiny_model(family)) if lora else tiny_model(family)
    module = find_experts(model)[1]
    params, experts = FlatParams(module), ExpertLayer(module, select_backend(torch.device("cpu"), torch.float32))
    params.weights.normal_(std=0.2)
    x, weights = torch.randn(9, 32, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    chosen, results = torch.rand(9, 3).argsort()[:, :2], []
    for run in (module, experts.run_all):
        (y := run(x, chosen, weights)).square().sum().backward()
        results.append([y, x.grad, weights.grad, params.gradients.clone()])
        x.grad, weights.grad = None, None
        params.gradients.zero_()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_chunks_pay_only_where_each_costs_little_to_start():
    link, compute = TransferCost(1e-4, 1e-8), TransferCost(1e-4, 1e-5)
    assert best_chunks(link, compute, 4000, 1000) == 8 > best_chunks(link, compute, 100, 1000) > 1
    assert (
        best_chunks(TransferCost(0.1, 1e-8), compute, 4000, 1000)
        == best_chunks(link, TransferCost(0.1, 1e-5), 4000, 1000)
        == 1
    )


@given(st.lists(st.integers(0, 100), min_size=1, max_size=9), st.integers(0, 100), st.integers(0, 9))
def test_the_copied_experts_are_the_busiest_that_pay(loads, break_even, most):
    copied = sorted(loads[number] for number in hottest(loads, break_even, most))
    assert copied[::-1] == sorted((load for load in loads if load > break_even), reverse=True)[:most]


def test_a_forecast_forgets():
    forecast = LoadForecast()
    assert forecast.loads(10) == []
    for loads in ([[100.0, 0.0]], *[[[10.0, 30.0]]] * 5):
        forecast.add(torch.tensor(loads), 20)
    assert forecast.loads(10) == [[5.0, 15.0]]
