"""A mixture of experts, one expert at a time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from atoll.kernels.base import Backend, ExpertMlps, ExpertStack
from atoll.kernels.quantized.tensor import QuantizedTensor


def mix_experts(backend: Backend, x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertMlps) -> Tensor:
    counts = chosen.flatten().bincount(minlength=experts.count)[: experts.count].tolist()
    if not sum(counts):
        return torch.zeros_like(x)
    order = chosen.flatten().argsort(stable=True)[: sum(counts)]
    tokens = order // chosen.shape[1]
    terms = _run_each(backend, x.index_select(0, tokens), counts, experts) * weights.flatten()[order, None]
    return terms.new_zeros(x.shape).index_add_(0, tokens, terms).to(x.dtype)


def _run_each(backend: Backend, x: Tensor, counts: list[int], experts: ExpertMlps) -> Tensor:
    """`x` has `counts[i]` tokens for expert i."""
    places = {expert: (stack, slot) for stack in experts.stacks for slot, expert in enumerate(stack.ids)}
    lora_factors = {name: (first.unbind(), second.unbind()) for name, (first, second) in experts.lora_factors.items()}

    def linear(name: str, expert: int, tokens: Tensor) -> Tensor:
        y = _ExpertLinear.apply(tokens.to(backend.dtype), backend, *places[expert], name, experts.is_transposed)
        if name not in lora_factors:
            return y
        first, second = lora_factors[name]
        return y + tokens @ first[expert] @ second[expert]

    outputs = []
    for expert, tokens in enumerate(x.split(counts)):
        if len(tokens):
            inner = linear(experts.up_name, expert, tokens)
            outputs.append(linear("down_proj", expert, experts.activation(inner)))
    return torch.cat(outputs)


class _ExpertLinear(torch.autograd.Function):
    """It adds to one expert's gradient, where autograd would build a gradient the size of all experts."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, backend: Backend, stack: ExpertStack, slot: int, name: str, is_transposed: bool
    ) -> Tensor:
        weight = stack.values[name][slot]
        biases = stack.values.get(f"{name}_bias")
        ctx.arguments = backend, stack, slot, name, is_transposed
        ctx.save_for_backward(x if stack.gradient else None)
        if is_transposed and isinstance(weight, QuantizedTensor):
            # Transposing would expand it, so the forward and the backward matmul change places.
            ctx.input_gradient = partial(backend.linear, weight=weight)
            y = backend.input_gradient(x, weight)
            return y if biases is None else y.add_(biases[slot])
        weight = weight.T if is_transposed else weight
        ctx.input_gradient = partial(backend.input_gradient, weight=weight)
        return backend.linear(x, weight, None if biases is None else biases[slot])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        backend, stack, slot, name, is_transposed = ctx.arguments

        def add_gradients() -> None:
            if is_transposed:
                backend.add_weight_gradient(stack.gradient(name)[slot], x, dy)
            else:
                backend.add_weight_gradient(stack.gradient(name)[slot], dy, x)
            if f"{name}_bias" in stack.values:
                stack.gradient(f"{name}_bias")[slot].add_(dy.sum(0, dtype=torch.float32))

        if stack.gradient:
            backend.schedule_weight_gradient(add_gradients)
        return ctx.input_gradient(dy), None, None, None, None, None
