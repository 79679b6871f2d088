"""The LoRA adapters of a fused projection's layers, with their dropout and DoRA. It all runs outside autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import Backend
from atoll.models.adapters.dora import Dora, dora_of
from atoll.models.adapters.lora_dropout import KeyedDropout
from atoll.models.flat_params import joined, place_together, working_weights
from atoll.models.transforms import ADAPTER


@dataclass(frozen=True)
class AdapterPass:
    """What the adapters fix for one forward pass and its backward."""

    dropout_keys: Tensor | None = None
    inverse_norms: Sequence[Tensor] = ()
    gains: Sequence[Tensor] = ()
    """DoRA multiplies each adapted layer's outputs by 1 plus these, which keep their precision in 16 bits."""

    def of(self, tokens: slice) -> "AdapterPass":
        return self if self.dropout_keys is None else replace(self, dropout_keys=self.dropout_keys[tokens])


@dataclass(frozen=True)
class _AdaptedLayer:
    outputs: slice
    """Its columns of the projection's output."""
    hidden: slice
    """Its columns of the adapters' low-rank activations."""
    weight: Tensor
    lora_a: Any
    lora_b: Any
    dropout: KeyedDropout


class FusedAdapters:
    """Some of the layers may have no adapter. The others' are alike in rank, scale, dropout and DoRA."""

    def __init__(self, layers: Sequence[Any], backend: Backend) -> None:
        self._backend = backend
        adapted = [layer for layer in layers if hasattr(layer, "lora_A")]
        rank = adapted[0].r[ADAPTER]
        stops = list(accumulate(getattr(layer, "base_layer", layer).out_features for layer in layers))
        outputs = dict(zip(layers, map(slice, [0, *stops], stops), strict=True))
        self._layers = [
            _AdaptedLayer(
                outputs[layer],
                slice(index * rank, (index + 1) * rank),
                layer.base_layer.weight,
                layer.lora_A[ADAPTER].weight,
                layer.lora_B[ADAPTER].weight,
                layer.lora_dropout[ADAPTER],
            )
            for index, layer in enumerate(adapted)
        ]
        self._lora_as = [layer.lora_a for layer in self._layers]
        self._doras: list[Dora] = [dora for dora in map(dora_of, adapted) if dora]
        self._scale: float = adapted[0].scaling[ADAPTER]
        self._dropout: float = getattr(self._layers[0].dropout, "probability", 0.0)
        if len(adapted) > 1:
            place_together(self._lora_as)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [*self._lora_as, *(layer.lora_b for layer in self._layers), *(dora.magnitude for dora in self._doras)]

    @property
    def is_dora(self) -> bool:
        return bool(self._doras)

    def begin(self, num_tokens: int, base_output: Callable[[Tensor], Tensor]) -> AdapterPass:
        """`base_output` is the projection without its adapters and biases."""
        keys = self._layers[0].dropout.keys_for(num_tokens) if self._dropout else None
        if not self._doras:
            return AdapterPass(keys)
        dtype = self._backend.dtype
        a_outputs = base_output(working_weights(self._lora_as).to(dtype))
        inverse_norms = []
        gains = []
        for layer, dora in zip(self._layers, self._doras, strict=True):
            inverse_norms.append(dora.inverse_norms(a_outputs[layer.hidden, layer.outputs]))
            gains.append((dora.magnitude.detach() * inverse_norms[-1] - 1).to(dtype))
        return AdapterPass(keys, inverse_norms, gains)

    def add_output(self, state: AdapterPass, x: Tensor, y: Tensor) -> Tensor:
        """Adds to `y`, which under DoRA has no bias yet. Returns what `add_gradients` needs of each token.

        That is the scaled `x @ A.T`, and then under DoRA each layer's output before it is multiplied by the gain.
        """
        if state.dropout_keys is None:
            inputs = [x]
            matrices = [working_weights(self._lora_as).to(x.dtype).T]
        else:
            inputs = [layer.dropout.mask(state.dropout_keys, x).mul_(x) for layer in self._layers]
            matrices = [working_weights([lora_a]).to(x.dtype).T for lora_a in self._lora_as]
        hidden = self._backend.lora_matmuls(inputs, matrices, self._scale * self._kept_scale(state))
        lora_bs = [working_weights([layer.lora_b]).to(x.dtype).T for layer in self._layers]
        for layer, lora_b in zip(self._layers, lora_bs, strict=True):
            y[:, layer.outputs].addmm_(hidden[:, layer.hidden], lora_b)
        if not self._doras:
            return hidden

        if state.dropout_keys is None:
            unscaled = [y[:, layer.outputs] for layer in self._layers]
        else:
            # As in peft, the gain applies to the output for the dropped input, which takes a second matmul.
            unscaled = [
                self._backend.linear(dropped, layer.weight.detach()).addmm_(
                    hidden[:, layer.hidden], lora_b, beta=self._kept_scale(state)
                )
                for layer, dropped, lora_b in zip(self._layers, inputs, lora_bs, strict=True)
            ]
        saved = torch.cat([hidden, *unscaled], 1)
        for layer, output, gain in zip(self._layers, self._split(saved)[1], state.gains, strict=True):
            y[:, layer.outputs].addcmul_(output, gain)
        return saved

    def hidden_gradient(self, state: AdapterPass, dy: Tensor) -> Tensor:
        """The gradient of `x @ A.T`, for the input that dropout has masked and not yet scaled."""
        matrices = [working_weights([layer.lora_b]).to(dy.dtype) for layer in self._layers]
        if self._doras:
            matrices = [b.addcmul(b, gain[:, None]) for b, gain in zip(matrices, state.gains, strict=True)]
        parts = [dy[:, layer.outputs] for layer in self._layers]
        return self._backend.lora_matmuls(parts, matrices, self._scale * self._kept_scale(state))

    def base_output_gradient(self, state: AdapterPass, dy: Tensor) -> Tensor:
        """The gradient of `x @ W.T`."""
        if not self._doras or state.dropout_keys is not None:
            return dy
        factors = dy.new_zeros(dy.shape[1])
        for layer, gain in zip(self._layers, state.gains, strict=True):
            factors[layer.outputs] = gain
        return dy.addcmul(dy, factors)

    def add_input_gradient(self, state: AdapterPass, dx: Tensor, dy: Tensor, d_hidden: Tensor) -> Tensor:
        if state.dropout_keys is None:
            return dx.addmm_(d_hidden, working_weights(self._lora_as).to(dy.dtype))
        for index, layer in enumerate(self._layers):
            d_dropped = d_hidden[:, layer.hidden] @ working_weights([layer.lora_a]).to(dy.dtype)
            if self._doras:
                d_output = dy[:, layer.outputs] * state.gains[index]
                through_base = self._backend.input_gradient(d_output, layer.weight.detach())
                d_dropped.add_(through_base, alpha=self._kept_scale(state))
            dx.addcmul_(d_dropped, layer.dropout.mask(state.dropout_keys, dx))
        return dx

    def add_gradients(self, state: AdapterPass, dy: Tensor, x: Tensor, saved: Tensor, d_hidden: Tensor) -> None:
        add_gradient = self._backend.add_lora_gradient
        if state.dropout_keys is None:
            add_gradient(joined([lora_a.grad for lora_a in self._lora_as]), d_hidden, x)
        else:
            for layer in self._layers:
                dropped = layer.dropout.mask(state.dropout_keys, x).mul_(x)
                add_gradient(layer.lora_a.grad, d_hidden[:, layer.hidden], dropped)
        if not self._doras:
            for layer in self._layers:
                add_gradient(layer.lora_b.grad.T, saved[:, layer.hidden], dy[:, layer.outputs])
            return

        hidden, unscaled = self._split(saved)
        for index, layer in enumerate(self._layers):
            d_output = dy[:, layer.outputs]
            d_lora_b = torch.zeros_like(layer.lora_b.grad)
            add_gradient(d_lora_b.T, hidden[:, layer.hidden], d_output)
            layer.lora_b.grad.addcmul_(d_lora_b, state.gains[index][:, None].float() + 1)
            d_gain = (d_output * unscaled[index]).sum(0, dtype=torch.float32)
            d_magnitude: Any = self._doras[index].magnitude.grad
            d_magnitude.addcmul_(d_gain, state.inverse_norms[index])

    def _kept_scale(self, state: AdapterPass) -> float:
        """What dropout multiplies the values by that it keeps."""
        return 1.0 if state.dropout_keys is None else 1 / (1 - self._dropout)

    def _split(self, saved: Tensor) -> tuple[Tensor, list[Tensor]]:
        widths = [layer.outputs.stop - layer.outputs.start for layer in self._layers]
        hidden, *unscaled = saved.split([self._layers[-1].hidden.stop, *widths], 1)
        return hidden, unscaled
