"""The grouped matmuls of a mixture of experts, one expert at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atoll.kernels.base import Backend, ExpertMlps, ExpertWeights


def grouped_mlp(backend: Backend, x: Tensor, counts: Sequence[int], experts: ExpertMlps) -> Tensor:
    def linear(name: str, expert: int, tokens: Tensor) -> Tensor:
        y = _ExpertLinear.apply(tokens.to(backend.dtype), backend, experts.fetch(expert), name, experts.is_transposed)
        if name not in experts.lora_factors:
            return y
        first, second = experts.lora_factors[name]
        return y + tokens @ first[expert] @ second[expert]

    outputs = []
    for expert, tokens in enumerate(x.split(list(counts))):
        if len(tokens):
            inner = linear(experts.up_name, expert, tokens)
            outputs.append(linear("down_proj", expert, experts.activation(inner)))
    return torch.cat(outputs)


class _ExpertLinear(torch.autograd.Function):
    """It adds to one expert's gradient, where autograd would build a gradient the size of all experts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: Backend, expert: ExpertWeights, name: str, is_transposed: bool) -> Tensor:
        ctx.weight = expert.values[name].T if is_transposed else expert.values[name]
        ctx.backend = backend
        ctx.expert = expert
        ctx.name = name
        ctx.is_transposed = is_transposed
        ctx.save_for_backward(x if expert.gradient else None)
        return backend.linear(x, ctx.weight, expert.values.get(f"{name}_bias"))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        backend = ctx.backend
        expert = ctx.expert
        name = ctx.name
        is_transposed = ctx.is_transposed

        def add_gradients() -> None:
            if is_transposed:
                backend.add_weight_gradient(expert.gradient(name), x, dy)
            else:
                backend.add_weight_gradient(expert.gradient(name), dy, x)
            if f"{name}_bias" in expert.values:
                expert.gradient(f"{name}_bias").add_(dy.sum(0, dtype=torch.float32))

        if expert.gradient:
            backend.schedule_weight_gradient(add_gradients)
        return backend.input_gradient(dy, ctx.weight), None, None, None, None
