"""The arithmetic of the tuned step. Where there are two ways to do something, the device is measured."""

import fcntl
import operator
import os
import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.device import best_seconds
from atoll.core.files import cache_dir
from atoll.core.seeds import derive
from atoll.core.signals import abortable

# The other way must win by more than a timing's noise.
_MARGIN = 1.25
_TILE_VALUES = 2**22
"""A larger weight's gradient is made in tiles on a CPU, where a temporary of its size would stay in the heap."""


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_wins() -> frozenset[str]:
    """Which of a linear layer's three fp32 products oneDNN does faster than the BLAS, as on recent AMD CPUs."""
    if not torch.backends.mkldnn.is_available():
        return frozenset()
    # Remembered, so that one machine always rounds the same way.
    machine = derive(platform.node(), torch.backends.cpu.get_cpu_capability(), torch.__version__)
    with (cache_dir("kernels") / f"{machine:x}").open("a+") as memo:
        fcntl.flock(memo, fcntl.LOCK_EX)
        if not memo.seek(0, os.SEEK_END):
            print(*_time_onednn(), file=memo)
        memo.seek(0)
        return frozenset(memo.read().split())


def _time_onednn() -> list[str]:
    x = torch.ones(384, 512)
    weight = torch.ones(768, 512)
    dy = torch.ones(384, 768)
    products = {"output": (x, weight), "input": (dy, weight.T), "weight": (dy.T, x.T)}
    # On one thread: on a busy machine, several mostly wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = {
        name: [best_seconds(partial(product, *pair), x.device, 5) for product in (_onednn, F.linear) * 3]
        for name, pair in products.items()
    }
    torch.set_num_threads(threads)
    return [name for name, times in seconds.items() if min(times[::2]) * _MARGIN < min(times[1::2])]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and one over each token's root mean square."""
    x = x.float()
    inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse).mul_(weight), inverse


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` (tokens, width) and of the weight."""
    dy = dy.float()
    weight = weight.float()
    product = dy * x
    along = (product @ weight)[:, None] * inverse.square() / x.shape[-1]
    return (dy * weight).addcmul_(x, along, value=-1).mul_(inverse), inverse[:, 0] @ product


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions for `x` (tokens, heads, size), whose two halves pair up. `sin` is half as wide as `cos`."""
    half = x.shape[-1] // 2
    y = x * cos
    y[..., :half].addcmul_(x[..., half:], sin, value=-1)
    y[..., half:].addcmul_(x[..., :half], sin)
    return y


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, and the output again, which is cheaper to redo than to keep."""
    gate, up = gate_up.chunk(2, dim=-1)
    active = F.silu(gate)
    if torch.compiler.is_compiling():
        return torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * active], dim=-1), active * up
    gradient = torch.empty_like(gate_up)
    d_gate, d_up = gradient.chunk(2, dim=-1)
    torch.mul(dy, active, out=d_up)
    torch.ops.aten.silu_backward.grad_input(torch.mul(dy, up, out=d_gate), gate, grad_input=d_gate)
    return gradient, active.mul_(up)


class Kernels:
    """What the fused modules compute with. Products run in `dtype`; gradients add up in fp32."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.onednn = _onednn_wins() if (device.type, dtype) == ("cpu", torch.float32) else frozenset()
        self.rms_norm = rms_norm
        self.rms_norm_backward = rms_norm_backward
        self.rotate = rotate
        self.swiglu = swiglu
        self.swiglu_backward = swiglu_backward
        self.compiled: list[str] = []
        self.weights_pass: Callable[[Callable[[], None]], None] = operator.call
        """It is handed the part of a projection's backward that nothing waits for, and may put it off."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = _onednn if "output" in self.onednn else F.linear
        return product(x, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        weight = weight.to(self.dtype)
        return _onednn(dy, weight.T) if "input" in self.onednn else dy @ weight

    def add_weight_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        if total.is_cpu and (count := total.numel() // _TILE_VALUES) > 1:
            for rows, columns in zip(total.tensor_split(count), dy.tensor_split(count, 1), strict=True):
                self._add_product(rows, columns, x)
        else:
            self._add_product(total, dy, x)

    def _add_product(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        if "weight" in self.onednn:
            total.add_(_onednn(dy.T, x.T))
        elif self.dtype == total.dtype:
            total.addmm_(dy.T, x)
        else:
            total.add_(dy.T @ x)

    def try_compiling(self) -> None:
        """At its next call, compile each pointwise kernel, and keep the compiled one if it is faster."""
        for kernel in (rms_norm, rms_norm_backward, rotate, swiglu, swiglu_backward):
            setattr(self, kernel.__name__, partial(self._race, kernel))

    def _race(self, eager: Callable[..., Any], *arguments: Any) -> Any:
        winner = eager
        try:
            with abortable():
                compiled = torch.compile(eager, dynamic=True)
                seconds = [best_seconds(partial(kernel, *arguments), self.device, 5) for kernel in (eager, compiled)]
        except torch._dynamo.exc.BackendCompilerFailed:
            pass  # The machine has no compiler.
        else:
            if seconds[1] * _MARGIN < seconds[0]:
                winner = compiled
                self.compiled.append(eager.__name__)
        setattr(self, eager.__name__, winner)
        return winner(*arguments)
