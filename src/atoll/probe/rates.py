"""How fast a device runs the kernels that a training step is made of."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch.nn import functional as F

from atoll.core.device import hardware_name, synchronize
from atoll.diagnose.probe_results import KernelRates
from atoll.models.kernels import Kernels

_ROUNDS = 11
_CALLS = 100
_TOKENS = 512
_WIDTH = 512
_HEAD_SIZE = 64
_MOVED_VALUES = 2**23
_ACCELERATOR_SCALE = 8
Work = tuple[Callable[[], Any], float]
"""With its amount."""


def measure_rates(device: torch.device, dtypes: list[torch.dtype]) -> KernelRates:
    """The kernels take turns, so that a slow moment spoils one timing of each."""
    scale = 1 if device.type == "cpu" else _ACCELERATOR_SCALE
    names: list[Any] = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    works = [make(device, dtype, scale) for make in (_products, _attention) for dtype in dtypes]
    works += [_additions(device, scale), _calls(device)]
    rounds = [[amount / _seconds(work, device) for work, amount in works] for _ in range(_ROUNDS + 1)]
    *flops, bytes_per_s, calls_per_s = map(median, zip(*rounds[1:], strict=True))
    products, attention = (dict(zip(names, flops[at:], strict=False)) for at in (0, len(names)))
    return KernelRates(products, attention, bytes_per_s, 1 / calls_per_s, hardware_name(device))


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _products(device: torch.device, dtype: torch.dtype, scale: int) -> Work:
    """The three of a linear layer."""
    tokens = _TOKENS * scale
    width = _WIDTH * scale
    kernels = Kernels(device, dtype)
    x = torch.randn(tokens, width, device=device, dtype=dtype)
    weight = torch.randn(2 * width, width, device=device)
    total = torch.zeros_like(weight)
    weight = weight.to(dtype)

    def work() -> None:
        kernels.input_gradient(y := kernels.linear(x, weight), weight)
        kernels.add_weight_gradient(total, y, x)

    return work, 3 * 2 * tokens * weight.numel()


def _attention(device: torch.device, dtype: torch.dtype, scale: int) -> Work:
    """Forward and backward, over all pairs. Backward makes the scores again."""
    heads = 2 * scale
    tokens = _TOKENS * scale
    inputs: Any = [
        torch.randn(1, heads, tokens, _HEAD_SIZE, device=device, dtype=dtype).requires_grad_() for _ in range(3)
    ]

    def work() -> None:
        torch.autograd.grad(output := F.scaled_dot_product_attention(*inputs), inputs, output.detach())

    return work, 3.5 * 4 * heads * tokens**2 * _HEAD_SIZE


def _additions(device: torch.device, scale: int) -> Work:
    total, values = torch.ones(2, _MOVED_VALUES * scale, device=device)
    return lambda: total.add_(values), 3 * total.nbytes


def _calls(device: torch.device) -> Work:
    x = torch.ones(8, device=device, requires_grad=True)
    return lambda: [x.view(2, 4).mul(2) for _ in range(_CALLS)], 2 * _CALLS
