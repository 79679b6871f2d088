"""Runs a model one block at a time, forward and backward, so that a block's weights are needed only while it runs.

Sharded training, layer-wise offloading and serving all run their blocks through `BlockRunner`. They differ in how they
bring in the weights, and in the order of blocks and micro-batches.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from atoll.models.dropout import seed_dropout
from atoll.models.staged import BlockCall, StagedModel
from atoll.parallel.activation_offload import ActivationOffload

Layer = Callable[[Tensor], Tensor]


@dataclass
class Activations:
    """The state of one micro-batch between blocks."""

    value: Tensor
    """The hidden state during forward, and its gradient during backward."""
    calls: Sequence[BlockCall]
    """Each block's other arguments, by the block's index in the whole model."""
    dropout_key: int | None = None
    needs_backward: bool = False
    saved: list[Any] = field(default_factory=list)
    """A stack with an entry for each layer that awaits backward: its graph, or its input if it is recomputed."""


class LayerGraph:
    """The autograd graph of one layer, cut off from its neighbors so that its backward can run alone.

    The graph keeps alive only the tensors that the layer saves for backward. A leaf would also keep the layer's input
    in memory, even after offloading has written it to disk. The output is held by its gradient edge for that reason.
    """

    def forward(self, layer: Layer, x: Tensor) -> Tensor:
        self._input_gradients: list[Tensor] = []
        anchor = x.new_empty(0).requires_grad_()
        with torch.enable_grad():
            y = layer(_GraphInput.apply(anchor, x.detach(), self._input_gradients))
            self._output = get_gradient_edge(y)
        return y.detach()

    def backward(self, dy: Tensor) -> Tensor:
        torch.autograd.backward(self._output, dy)
        return self._input_gradients.pop()


class _GraphInput(torch.autograd.Function):
    """Starts a graph at `x`, and appends its gradient to a list. The empty `anchor` makes autograd record it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor, gradients: list[Tensor]) -> Tensor:
        ctx.gradients = gradients
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[None, None, None]:
        ctx.gradients.append(dx)
        return None, None, None


class BlockRunner:
    """Runs one block on one micro-batch. Each micro-batch must take its blocks backward in the reverse order.

    With `recompute`, only a block's input is saved, and backward runs the block again (activation checkpointing).
    With an `offload`, what is saved waits on disk. That is one stack, so the reverse order then spans micro-batches.
    """

    def __init__(self, staged: StagedModel, recompute: bool = False, offload: ActivationOffload | None = None) -> None:
        self._staged = staged
        self._recompute = recompute
        self._offload = offload

    def forward_block(self, activations: Activations, index: int) -> None:
        block = partial(self._block, activations, index)
        activations.value = self._forward_layer(activations, block, activations.value)

    def backward_block(self, activations: Activations, index: int) -> None:
        block = partial(self._block, activations, index)
        activations.value = self._backward_layer(activations, block, activations.value)

    def _block(self, activations: Activations, index: int, x: Tensor) -> Tensor:
        seed_dropout(activations.dropout_key, index)  # So that a recomputed block draws the same dropout.
        return self._staged.block(index, x, activations.calls[index]).float()

    def _forward_layer(self, activations: Activations, layer: Layer, x: Tensor) -> Tensor:
        """Run a block, or a part of one, and save what `_backward_layer` needs."""
        if not activations.needs_backward:
            with torch.no_grad():
                return layer(x)
        with self._offload.pushing() if self._offload else nullcontext() as frame:
            if self._recompute:
                activations.saved.append(frame.pack(x) if frame else x)
                with torch.no_grad():
                    return layer(x)
            graph = LayerGraph()
            activations.saved.append(graph)
            with saved_tensors_hooks(frame.pack, frame.unpack) if frame else nullcontext():
                return graph.forward(layer, x)

    def _backward_layer(self, activations: Activations, layer: Layer, dy: Tensor) -> Tensor:
        saved = activations.saved.pop()
        with self._offload.popping() if self._offload else nullcontext() as frame:
            if not self._recompute:
                return saved.backward(dy)
            graph = LayerGraph()
            graph.forward(layer, frame.unpack(saved) if frame else saved)
            return graph.backward(dy)
