"""How fast a device runs the kernels that a training step is made of."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from atoll.core.device import hardware_name, synchronize
from atoll.diagnose.probe_results import KernelRates
from atoll.kernels.select import select_backend

_ROUNDS = 11
_CALLS = 100
_TOKENS = 512
_WIDTH = 512
_HEAD_SIZE = 64
_MOVED_VALUES = 2**23
_ACCELERATOR_SCALE = 8


class _Benchmark(NamedTuple):
    run: Callable[[], Any]
    amount: float
    """The FLOPs, bytes or calls of one run."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def measure_kernel_rates(device: torch.device, dtypes: list[torch.dtype]) -> KernelRates:
    scale = 1 if device.type == "cpu" else _ACCELERATOR_SCALE
    matmuls = [_linear_layer(device, dtype, scale) for dtype in dtypes]
    attentions = [_attention(device, dtype, scale) for dtype in dtypes]
    rates = _median_rates([*matmuls, *attentions, _additions(device, scale), _tiny_operations(device)], device)
    *flops, bytes_per_s, calls_per_s = rates
    names: list[Any] = [dtype_name(dtype) for dtype in dtypes]
    return KernelRates(
        product_flops=dict(zip(names, flops[: len(names)], strict=True)),
        attention_flops=dict(zip(names, flops[len(names) :], strict=True)),
        memory_bytes_per_s=bytes_per_s,
        call_s=1 / calls_per_s,
        model=hardware_name(device),
    )


def _median_rates(benchmarks: list[_Benchmark], device: torch.device) -> list[float]:
    """The benchmarks take turns, so that a slow moment spoils only one timing of each."""

    def run_round() -> list[float]:
        return [benchmark.amount / _seconds(benchmark.run, device) for benchmark in benchmarks]

    run_round()  # A warm-up.
    rounds = [run_round() for _ in range(_ROUNDS)]
    return [median(rates) for rates in zip(*rounds, strict=True)]


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _linear_layer(device: torch.device, dtype: torch.dtype, scale: int) -> _Benchmark:
    """The three matmuls of a linear layer's forward and backward pass."""
    tokens = _TOKENS * scale
    width = _WIDTH * scale
    kernels = select_backend(device, dtype)
    x = torch.randn(tokens, width, device=device, dtype=dtype)
    weight = torch.randn(2 * width, width, device=device)
    weight_grad = torch.zeros_like(weight)
    weight = weight.to(dtype)

    def work() -> None:
        y = kernels.linear(x, weight)
        kernels.input_gradient(y, weight)
        kernels.add_weight_gradient(weight_grad, y, x)

    return _Benchmark(work, 3 * 2 * tokens * weight.numel())


def _attention(device: torch.device, dtype: torch.dtype, scale: int) -> _Benchmark:
    """Forward and backward, without a causal mask. Backward recomputes the scores."""
    heads = 2 * scale
    tokens = _TOKENS * scale
    inputs: Any = [
        torch.randn(1, heads, tokens, _HEAD_SIZE, device=device, dtype=dtype).requires_grad_() for _ in range(3)
    ]

    def work() -> None:
        output = F.scaled_dot_product_attention(*inputs)
        torch.autograd.grad(output, inputs, output.detach())

    return _Benchmark(work, 3.5 * 4 * heads * tokens**2 * _HEAD_SIZE)


def _additions(device: torch.device, scale: int) -> _Benchmark:
    total, values = torch.ones(2, _MOVED_VALUES * scale, device=device)
    return _Benchmark(lambda: total.add_(values), 3 * total.nbytes)


def _tiny_operations(device: torch.device) -> _Benchmark:
    x = torch.ones(8, device=device, requires_grad=True)
    return _Benchmark(lambda: [x.view(2, 4).mul(2) for _ in range(_CALLS)], 2 * _CALLS)
