"""Linear layers that read the same input, run as one matmul together with their LoRA adapters."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.flat_params import joined, place_together, working_weights
from atoll.models.rematerialize import Recipe, recipe_of
from atoll.models.transforms import ADAPTER, is_plain_lora_layer


def can_fuse_linears(layers: Sequence[nn.Module]) -> bool:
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


def _joined_gradients(parameters: Sequence[Any]) -> Tensor:
    return joined([parameter.grad for parameter in parameters])


def _keep_in_bf16_if_exact(weights: Sequence[Tensor]) -> None:
    """Most models are published in bf16. Frozen, they can stay so, and be widened for each matmul."""
    narrow = joined(weights).bfloat16()
    if torch.equal(narrow.to(weights[0].dtype), joined(weights)):
        for weight, part in zip(weights, narrow.split([len(weight) for weight in weights]), strict=True):
            weight.data = part


class Projection:
    """The layers keep their parameters. Backward adds straight into `.grad`, which `FlatParams` must have set."""

    def __init__(self, layers: Sequence[Any], backend: Backend) -> None:
        self.backend = backend
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        adapted = [layer for layer in layers if hasattr(layer, "lora_A")]
        self.widths = [base.out_features for base in bases]
        self.weights = [base.weight for base in bases]
        self.biases = [base.bias for base in bases if base.bias is not None]
        self.lora_as = [layer.lora_A[ADAPTER].weight for layer in adapted]
        self.lora_bs = [layer.lora_B[ADAPTER].weight for layer in adapted]
        self.scale = adapted[0].scaling[ADAPTER] if adapted else 0.0
        for group in (self.biases, self.lora_as):
            if len(group) > 1:
                place_together(group)
        # Quantized weights stay where they lie in their file, and may each have another block type.
        if not self._num_quantized():
            if len(self.weights) > 1:
                place_together(self.weights)
            weight = self.weights[0]
            if adapted and weight.dtype == torch.float32 and not (weight.requires_grad or weight.is_meta):
                _keep_in_bf16_if_exact(self.weights)
        self.trainable = [p for p in (*self.weights, *self.biases, *self.lora_as, *self.lora_bs) if p.requires_grad]

    def __call__(self, x: Tensor) -> Tensor:
        return _Project.apply(self, recipe_of(x), self.flat(x), *self.trainable).view(*x.shape[:-1], -1)

    def gated(self, gate_up: Tensor) -> Tensor:
        """The projection of SwiGLU's output, which is recomputed during backward."""
        return _GatedProject.apply(self, gate_up.flatten(0, -2), *self.trainable)

    def flat(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.backend.dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Outside autograd: the output, and the adapters' scaled x @ A.T, which `add_gradients` needs."""
        y = self._base_output(x)
        if not self.lora_bs:
            return y, None
        lora_hidden = self.backend.lora_matmuls([x], [working_weights(self.lora_as).to(x.dtype).T], self.scale)
        for part, hidden_part, lora_b in self._by_layer(y, lora_hidden):
            part.addmm_(hidden_part, working_weights([lora_b]).to(x.dtype).T)
        return y, lora_hidden

    def lora_hidden_gradient(self, dy: Tensor) -> Tensor | None:
        if not self.lora_bs:
            return None
        matrices = [working_weights([lora_b]).to(dy.dtype) for lora_b in self.lora_bs]
        return self.backend.lora_matmuls(dy.split(self.widths, 1), matrices, self.scale)

    def input_gradient(self, dy: Tensor, d_lora_hidden: Tensor | None) -> Tensor:
        dx = self._base_input_gradient(dy)
        return dx if d_lora_hidden is None else dx.addmm_(d_lora_hidden, working_weights(self.lora_as).to(dy.dtype))

    def add_gradients(self, dy: Tensor, x: Tensor, lora_hidden: Tensor | None, d_lora_hidden: Tensor | None) -> None:
        self.backend.schedule_weight_gradient(partial(self._add_gradients, dy, x, lora_hidden, d_lora_hidden))

    def _num_quantized(self) -> int:
        return sum(isinstance(weight, QuantizedTensor) for weight in self.weights)

    def _base_output(self, x: Tensor) -> Tensor:
        biases = working_weights(self.biases) if self.biases else None
        num_quantized = self._num_quantized()
        if not num_quantized:
            return self.backend.linear(x, working_weights(self.weights), biases)
        if num_quantized == len(self.weights):
            return self.backend.quantized_linear(x, self.weights, biases)
        y = torch.cat([self.backend.linear(x, weight.detach()) for weight in self.weights], dim=1)
        return y if biases is None else y.add_(biases)

    def _base_input_gradient(self, dy: Tensor) -> Tensor:
        num_quantized = self._num_quantized()
        if not num_quantized:
            return self.backend.input_gradient(dy, working_weights(self.weights))
        if num_quantized == len(self.weights):
            return self.backend.quantized_input_gradient(dy, self.weights)
        parts = zip(dy.split(self.widths, 1), self.weights, strict=True)
        terms = [self.backend.input_gradient(part.contiguous(), weight.detach()) for part, weight in parts]
        return reduce(Tensor.add_, terms)

    def _add_gradients(self, dy: Tensor, x: Tensor, lora_hidden: Tensor | None, d_lora_hidden: Tensor | None) -> None:
        if self.weights[0].requires_grad:
            self.backend.add_weight_gradient(_joined_gradients(self.weights), dy, x)
        if self.biases and self.biases[0].requires_grad:
            _joined_gradients(self.biases).add_(dy.sum(0, dtype=torch.float32))
        if lora_hidden is not None and d_lora_hidden is not None:
            self.backend.add_lora_gradient(_joined_gradients(self.lora_as), d_lora_hidden, x)
            for part, hidden_part, lora_b in self._by_layer(dy, lora_hidden):
                self.backend.add_lora_gradient(lora_b.grad.T, hidden_part, part)

    def _by_layer(self, y: Tensor, lora_hidden: Tensor) -> Iterator[tuple[Tensor, Tensor, Any]]:
        return zip(y.split(self.widths, 1), lora_hidden.chunk(len(self.lora_bs), 1), self.lora_bs, strict=True)


class _Project(torch.autograd.Function):
    # The parameters are inputs only so that autograd knows when their gradients are complete.
    @staticmethod
    def forward(ctx: Any, projection: Projection, recipe: Recipe | None, x: Tensor, *parameters: Tensor) -> Tensor:
        y, lora_hidden = projection.forward(x)
        ctx.projection = projection
        ctx.make_input, saved = recipe or (Tensor.detach, (x,))
        ctx.save_for_backward(lora_hidden, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projection = ctx.projection
        lora_hidden, *saved = ctx.saved_tensors
        d_lora_hidden = projection.lora_hidden_gradient(dy)
        projection.add_gradients(dy, projection.flat(ctx.make_input(*saved)), lora_hidden, d_lora_hidden)
        dx = projection.input_gradient(dy, d_lora_hidden) if ctx.needs_input_grad[2] else None
        return None, None, dx, *[None] * len(projection.trainable)


class _GatedProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, down: Projection, gate_up: Tensor, *parameters: Tensor) -> Tensor:
        y, lora_hidden = down.forward(down.backend.swiglu(gate_up))
        ctx.down = down
        ctx.save_for_backward(gate_up, lora_hidden)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        down = ctx.down
        gate_up, lora_hidden = ctx.saved_tensors
        d_lora_hidden = down.lora_hidden_gradient(dy)
        d_gate_up, x = down.backend.swiglu_backward(down.input_gradient(dy, d_lora_hidden), gate_up)
        down.add_gradients(dy, x, lora_hidden, d_lora_hidden)
        return None, d_gate_up, *[None] * len(down.trainable)
