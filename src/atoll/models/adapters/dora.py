"""DoRA: each row of `W + scale * B @ A` is normalized, and multiplied by a trained magnitude.

As in the paper and in peft, the norm is a constant to backward. Unlike in peft, the sum is never formed: its norm
follows from that of the frozen `W`, and from a matmul of `W` with as many tokens as the adapter's rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized


def row_norms(weight: Tensor, is_transposed: bool = False) -> Tensor:
    """For each output of a linear layer, in fp32."""
    if isinstance(weight, QuantizedTensor) and not is_transposed:
        return torch.cat([torch.linalg.vector_norm(rows, dim=1) for _, rows in weight.dequantized_rows()])
    return torch.linalg.vector_norm(dequantized(weight.detach(), torch.float32), dim=0 if is_transposed else 1)


class Dora:
    """Computes for one of peft's LoRA layers that has a magnitude vector."""

    def __init__(self, layer: Any, adapter: str) -> None:
        self._layer = layer
        self._adapter = adapter
        self._base_squares: Tensor | None = None
        self.sum_over_ranks: Callable[[Tensor], Tensor] | None = None
        """Set if tensor parallelism has split the layer's input, so that a rank holds a part of each row."""

    @property
    def magnitude(self) -> nn.Parameter:
        return self._layer.lora_magnitude_vector[self._adapter].weight

    def initial_magnitude(self, weight: Tensor) -> Tensor:
        """With it, a new adapter leaves the output of a layer with this `weight` as it is."""
        return row_norms(weight, self._layer.fan_in_fan_out)

    @torch.no_grad()
    def inverse_norms(self, a_outputs: Tensor) -> Tensor:
        """`a_outputs` is `A @ W.T`."""
        layer = self._layer
        if self._base_squares is None:
            self._base_squares = self.initial_magnitude(layer.base_layer.weight).square()
        a = layer.lora_A[self._adapter].weight.float()
        b = layer.lora_B[self._adapter].weight.float() * layer.scaling[self._adapter]
        squares = self._base_squares + (b * (2 * a_outputs.T.float() + b @ (a @ a.T))).sum(1)
        if self.sum_over_ranks:
            squares = self.sum_over_ranks(squares)
        # A row of zeros, as a pruned model has, stays zero.
        return torch.where(squares > 0, squares.rsqrt(), 0.0)

    def forward(self, x: Tensor) -> Tensor:
        """The layer's `forward`, where no fused projection runs it."""
        layer = self._layer
        lora_a = layer.lora_A[self._adapter]
        y = layer.base_layer(x)
        dropped = layer.lora_dropout[self._adapter](x)
        update = layer.lora_B[self._adapter](lora_a(dropped.to(lora_a.weight.dtype))) * layer.scaling[self._adapter]
        if dropped is not x:
            base_output = self._without_bias(dropped)
        else:
            base_output = y if layer.base_layer.bias is None else y - layer.base_layer.bias
        gain = self.magnitude * self.inverse_norms(self._without_bias(lora_a.weight.detach())) - 1
        return (y + update + gain * (base_output + update)).to(y.dtype)

    def _without_bias(self, x: Tensor) -> Tensor:
        weight = self._layer.base_layer.weight
        x = x.to(weight.dtype)
        return x @ weight if self._layer.fan_in_fan_out else F.linear(x, weight)


def dora_of(layer: nn.Module) -> Dora | None:
    return getattr(layer, "atoll_dora", None)


def initial_magnitudes(model: nn.Module, weight_of: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """By parameter name. `weight_of` gives a frozen weight by its name in the model without adapters."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    magnitudes = {}
    for path, layer in model.named_modules():
        dora = dora_of(layer)
        if dora:
            weight = weight_of(f"{path}.weight")
            magnitudes[names[dora.magnitude]] = dora.initial_magnitude(weight)
            mapped.release(weight)
    return magnitudes
