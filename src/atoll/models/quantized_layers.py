"""Runs a stock model's quantized linear layers and experts on the backend's kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import QuantizedTensor, quantized_parameters
from atoll.models.experts import ExpertLayer, can_run_experts


def use_quantized_kernels(module: nn.Module, backend: Backend) -> None:
    """Without it, each call would dequantize the weights, and peft would expand a whole stack of experts."""
    if has_quantized_experts(module):
        module.forward = ExpertLayer(module, backend).run_all
    elif type(module).forward is nn.Linear.forward and isinstance(module.weight, QuantizedTensor):
        module.forward = partial(_linear_forward, module, backend)
    else:
        for child in module.children():
            use_quantized_kernels(child, backend)


def has_quantized_experts(module: nn.Module) -> bool:
    return can_run_experts(module) and bool(quantized_parameters(module))


def _linear_forward(layer: Any, backend: Backend, x: Tensor) -> Tensor:
    y = _FrozenLinear.apply(x.reshape(-1, x.shape[-1]).to(backend.dtype), layer, backend)
    y = y.view(*x.shape[:-1], layer.out_features)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, backend: Backend) -> Tensor:
        ctx.layer = layer
        ctx.backend = backend
        return backend.linear(x, layer.weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backend.input_gradient(dy, ctx.layer.weight), None, None
