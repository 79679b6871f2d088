"""Linear layers that read the same input, run as one matmul together with their LoRA adapters."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.adapters.dora import dora_of
from atoll.models.flat_params import joined, place_together, working_weights
from atoll.models.fused_adapters import AdapterPass, FusedAdapters
from atoll.models.rematerialize import Recipe, recipe_of
from atoll.models.transforms import ADAPTER, is_plain_lora_layer


def can_fuse_linears(layers: Sequence[nn.Module]) -> bool:
    """Whether all are plain linear layers, alike in their bias, and in their adapter where they have one."""
    bases: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
    if any(type(base) is not nn.Linear for base in bases):
        return False
    adapted: list[Any] = [layer for base, layer in zip(bases, layers, strict=True) if layer is not base]
    if not all(is_plain_lora_layer(layer) or dora_of(layer) for layer in adapted):
        return False
    if any(hasattr(layer, "parameter_name") for layer in adapted):
        return False  # peft applies an adapter of a bare parameter in its own way.
    adapters = {(layer.r[ADAPTER], layer.scaling[ADAPTER]) for layer in adapted}
    biases = {None if base.bias is None else base.bias.requires_grad for base in bases}
    return len(adapters) <= 1 and len(biases) == 1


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
        self.widths = [base.out_features for base in bases]
        self.weights = [base.weight for base in bases]
        self.biases = [base.bias for base in bases if base.bias is not None]
        if len(self.biases) > 1:
            place_together(self.biases)
        # Quantized weights stay where they lie in their file, and may each have another block type.
        if len(self.weights) > 1 and not self._num_quantized():
            place_together(self.weights)
        self._adapters: FusedAdapters | None = None
        parameters = [*self.weights, *self.biases]
        if any(hasattr(layer, "lora_A") for layer in layers):
            self._adapters = FusedAdapters(layers, backend)
            parameters += self._adapters.parameters
            self.narrow_frozen_weights()
        self.trainable = [parameter for parameter in parameters if parameter.requires_grad]

    def narrow_frozen_weights(self) -> None:
        """Only for weights that nothing but this projection reads."""
        weight = self.weights[0]
        if weight.dtype == torch.float32 and not (weight.requires_grad or weight.is_meta or self._num_quantized()):
            _keep_in_bf16_if_exact(self.weights)

    def __call__(self, x: Tensor) -> Tensor:
        return _Project.apply(self, recipe_of(x), self.flat(x), *self.trainable).view(*x.shape[:-1], -1)

    def gated(self, gate_up: Tensor) -> Tensor:
        """The projection of SwiGLU's output, which is recomputed during backward."""
        return _GatedProject.apply(self, gate_up.flatten(0, -2), *self.trainable)

    def flat(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.backend.dtype)

    def begin(self, num_tokens: int) -> AdapterPass:
        """Once for each forward pass. Under tensor parallelism it may be a collective."""
        return self._adapters.begin(num_tokens, self._base_output) if self._adapters else AdapterPass()

    def forward(self, state: AdapterPass, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Outside autograd: the output, and the adapters' activations, which `add_gradients` needs."""
        biases = working_weights(self.biases) if self.biases else None
        if self._adapters and self._adapters.is_dora and biases is not None:
            y = self._base_output(x)
            lora_hidden = self._adapters.add_output(state, x, y)
            return y.add_(biases), lora_hidden
        y = self._base_output(x, biases)
        return y, self._adapters.add_output(state, x, y) if self._adapters else None

    def lora_hidden_gradient(self, state: AdapterPass, dy: Tensor) -> Tensor | None:
        return self._adapters.hidden_gradient(state, dy) if self._adapters else None

    def input_gradient(self, state: AdapterPass, dy: Tensor, d_lora_hidden: Tensor | None) -> Tensor:
        if not self._adapters or d_lora_hidden is None:
            return self._base_input_gradient(dy)
        dx = self._base_input_gradient(self._adapters.base_output_gradient(state, dy))
        return self._adapters.add_input_gradient(state, dx, dy, d_lora_hidden)

    def add_gradients(
        self, state: AdapterPass, dy: Tensor, x: Tensor, lora_hidden: Tensor | None, d_lora_hidden: Tensor | None
    ) -> None:
        if self.trainable:
            add = partial(self._add_gradients, state, dy, x, lora_hidden, d_lora_hidden)
            self.backend.schedule_weight_gradient(add)

    def _num_quantized(self) -> int:
        return sum(isinstance(weight, QuantizedTensor) for weight in self.weights)

    def _base_output(self, x: Tensor, biases: Tensor | None = None) -> Tensor:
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

    def _add_gradients(
        self, state: AdapterPass, dy: Tensor, x: Tensor, lora_hidden: Tensor | None, d_lora_hidden: Tensor | None
    ) -> None:
        if self.weights[0].requires_grad:
            self.backend.add_weight_gradient(_joined_gradients(self.weights), dy, x)
        if self.biases and self.biases[0].requires_grad:
            _joined_gradients(self.biases).add_(dy.sum(0, dtype=torch.float32))
        if self._adapters and lora_hidden is not None and d_lora_hidden is not None:
            self._adapters.add_gradients(state, dy, x, lora_hidden, d_lora_hidden)


class _Project(torch.autograd.Function):
    # The parameters are inputs only so that autograd knows when their gradients are complete.
    @staticmethod
    def forward(ctx: Any, projection: Projection, recipe: Recipe | None, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.state = projection.begin(len(x))
        y, lora_hidden = projection.forward(ctx.state, x)
        ctx.projection = projection
        ctx.make_input, saved = recipe or (Tensor.detach, (x,))
        ctx.save_for_backward(lora_hidden, *(saved if projection.trainable else ()))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projection = ctx.projection
        lora_hidden, *saved = ctx.saved_tensors
        d_lora_hidden = projection.lora_hidden_gradient(ctx.state, dy)
        if saved:
            projection.add_gradients(ctx.state, dy, projection.flat(ctx.make_input(*saved)), lora_hidden, d_lora_hidden)
        dx = projection.input_gradient(ctx.state, dy, d_lora_hidden) if ctx.needs_input_grad[2] else None
        return None, None, dx, *[None] * len(projection.trainable)


class _GatedProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, down: Projection, gate_up: Tensor, *parameters: Tensor) -> Tensor:
        ctx.state = down.begin(len(gate_up))
        y, lora_hidden = down.forward(ctx.state, down.backend.swiglu(gate_up))
        ctx.down = down
        ctx.save_for_backward(gate_up, lora_hidden)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        down = ctx.down
        gate_up, lora_hidden = ctx.saved_tensors
        d_lora_hidden = down.lora_hidden_gradient(ctx.state, dy)
        d_gate_up, x = down.backend.swiglu_backward(down.input_gradient(ctx.state, dy, d_lora_hidden), gate_up)
        down.add_gradients(ctx.state, dy, x, lora_hidden, d_lora_hidden)
        return None, d_gate_up, *[None] * len(down.trainable)
