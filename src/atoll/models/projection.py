"""Linear layers that read one input, run as one product, with their LoRA adapters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atoll.models.flat_params import joined, place_together
from atoll.models.kernels import Kernels
from atoll.models.rematerialize import Recipe, recipe_of
from atoll.models.transforms import ADAPTER, is_plain_lora_layer


def can_merge(layers: Sequence[nn.Module]) -> bool:
    """Whether all are plain linear layers, alike in having a bias and in their adapter's rank and scale."""
    bases: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
    if any(type(base) is not nn.Linear for base in bases):
        return False
    adapted: list[Any] = [layer for base, layer in zip(bases, layers, strict=True) if layer is not base]
    if len(adapted) not in (0, len(layers)) or not all(map(is_plain_lora_layer, adapted)):
        return False
    if any(hasattr(layer, "parameter_name") for layer in adapted):
        return False  # peft applies an adapter of a bare parameter in its own way.
    adapters = {(layer.r[ADAPTER], layer.scaling[ADAPTER]) for layer in adapted}
    return len(adapters) <= 1 and len({base.bias is None for base in bases}) == 1


def _gradient(parameters: Sequence[Any]) -> Tensor:
    return joined([parameter.grad for parameter in parameters])


def _narrow_without_loss(weights: Sequence[Tensor]) -> None:
    """Most models are published in bf16. Frozen, they can stay so, and be widened for each product."""
    narrow = joined(weights).bfloat16()
    if torch.equal(narrow.to(weights[0].dtype), joined(weights)):
        for weight, part in zip(weights, narrow.split([len(weight) for weight in weights]), strict=True):
            weight.data = part


class Projection:
    """The layers keep their parameters. `backward` adds straight into `.grad`, which an `FlatParams` must have set."""

    def __init__(self, layers: Sequence[Any], kernels: Kernels) -> None:
        self.kernels = kernels
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        adapted = [layer for layer in layers if hasattr(layer, "lora_A")]
        self.widths = [base.out_features for base in bases]
        self.weights = [base.weight for base in bases]
        self.biases = [base.bias for base in bases if base.bias is not None]
        self.downs = [layer.lora_A[ADAPTER].weight for layer in adapted]
        self.ups = [layer.lora_B[ADAPTER].weight for layer in adapted]
        self.scale = adapted[0].scaling[ADAPTER] if adapted else 0.0
        for group in (self.weights, self.biases, self.downs):
            if len(group) > 1:
                place_together(group)
        if adapted and not (self.weights[0].requires_grad or self.weights[0].is_meta):
            _narrow_without_loss(self.weights)
        self.trainable = [p for p in (*self.weights, *self.biases, *self.downs, *self.ups) if p.requires_grad]

    def __call__(self, x: Tensor) -> Tensor:
        return _Project.apply(self, recipe_of(x), self.flat(x), *self.trainable).view(*x.shape[:-1], -1)

    def gated(self, gate_up: Tensor) -> Tensor:
        """Of SwiGLU's output, which is made again during backward."""
        return _Gated.apply(self, gate_up.flatten(0, -2), *self.trainable)

    def flat(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.kernels.dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapters' inner activations, which `add_gradients` needs."""
        y = self.kernels.linear(x, joined(self.weights), joined(self.biases) if self.biases else None)
        if not self.ups:
            return y, None
        low = (x @ joined(self.downs).to(x.dtype).T).mul_(self.scale)
        for part, low_part, up in zip(y.split(self.widths, 1), low.chunk(len(self.ups), 1), self.ups, strict=True):
            part.addmm_(low_part, up.to(x.dtype).T)
        return y, low

    def low_gradient(self, dy: Tensor) -> Tensor | None:
        if not self.ups:
            return None
        parts = [part @ up.to(dy.dtype) for part, up in zip(dy.split(self.widths, 1), self.ups, strict=True)]
        return torch.cat(parts, dim=1).mul_(self.scale)

    def input_gradient(self, dy: Tensor, d_low: Tensor | None) -> Tensor:
        dx = self.kernels.input_gradient(dy, joined(self.weights))
        return dx if d_low is None else dx.addmm_(d_low, joined(self.downs).to(dy.dtype))

    def add_gradients(self, dy: Tensor, x: Tensor, low: Tensor | None, d_low: Tensor | None) -> None:
        self.kernels.weights_pass(partial(self._add_gradients, dy, x, low, d_low))

    def _add_gradients(self, dy: Tensor, x: Tensor, low: Tensor | None, d_low: Tensor | None) -> None:
        if self.weights[0].requires_grad:
            self.kernels.add_weight_gradient(_gradient(self.weights), dy, x)
        if self.biases and self.biases[0].requires_grad:
            _gradient(self.biases).add_(dy.sum(0, dtype=torch.float32))
        if low is not None and d_low is not None:
            _gradient(self.downs).add_(d_low.T @ x)
            for part, low_part, up in zip(dy.split(self.widths, 1), low.chunk(len(self.ups), 1), self.ups, strict=True):
                up.grad.add_((low_part.T @ part).T)


class _Project(torch.autograd.Function):
    # The parameters are inputs only so that autograd knows when their gradients are complete.
    @staticmethod
    def forward(ctx: Any, projection: Projection, recipe: Recipe | None, x: Tensor, *parameters: Tensor) -> Tensor:
        y, low = projection.forward(x)
        ctx.projection, (ctx.remake, parts) = projection, recipe or (Tensor.detach, (x,))
        ctx.save_for_backward(low, *parts)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projection, (low, *parts) = ctx.projection, ctx.saved_tensors
        d_low = projection.low_gradient(dy)
        projection.add_gradients(dy, projection.flat(ctx.remake(*parts)), low, d_low)
        dx = projection.input_gradient(dy, d_low) if ctx.needs_input_grad[2] else None
        return None, None, dx, *[None] * len(projection.trainable)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, down: Projection, gate_up: Tensor, *parameters: Tensor) -> Tensor:
        y, low = down.forward(down.kernels.swiglu(gate_up))
        ctx.down = down
        ctx.save_for_backward(gate_up, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        down, (gate_up, low) = ctx.down, ctx.saved_tensors
        d_low = down.low_gradient(dy)
        gradient, x = down.kernels.swiglu_backward(down.input_gradient(dy, d_low), gate_up)
        down.add_gradients(dy, x, low, d_low)
        return None, gradient, *[None] * len(down.trainable)
