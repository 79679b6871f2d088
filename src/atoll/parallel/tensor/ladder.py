"""Ladder Residual blocks under tensor parallelism: a sublayer's all-reduce overlaps the next sublayer's compute."""

from collections import defaultdict, deque
from functools import partial

import torch
from torch import Tensor

from atoll.models.ladder import sublayer
from atoll.models.packing import packed
from atoll.parallel.decoder_stack import BlockHooks, DecoderStack, StageActivations
from atoll.parallel.group import PendingTensor
from atoll.parallel.tensor.region import current_comm

_SUBLAYERS = range(2)
"""Of a block: the attention and the MLP."""


class LadderStack(DecoderStack):
    """Sublayer n of a stage adds its output to residual n + 1, which gives residual n + 2.

    An ordinary sublayer reads residual n + 1. A ladder sublayer reads residual n, so it need not wait for the
    all-reduce before it. Between ladder blocks, stages pass the last two residuals, concatenated.
    """

    def forward(self, hooks: BlockHooks, activations: StageActivations) -> None:
        takes_pair, gives_pair = self._pairs(activations)
        if takes_pair:
            older, newer = (half.contiguous() for half in activations.value.chunk(2, -1))
        else:
            older = newer = activations.value
        pending: deque[PendingTensor] = deque()

        def add_pending(leaving: int) -> None:
            nonlocal older, newer
            while len(pending) > leaving:
                total = newer + pending.popleft()()
                older = newer
                newer = total

        for index in activations.blocks:
            hooks.enter(index)
            is_ladder = self._is_ladder(index)
            for position in _SUBLAYERS:
                add_pending(leaving=1 if is_ladder else 0)
                x = older if is_ladder and not pending else newer
                layer = partial(self._sublayer, activations, index, position)
                pending.append(_start_sum(activations, self._forward_layer(activations, layer, x)))
            hooks.leave(index)
        add_pending(leaving=0)
        activations.value = torch.cat([older, newer], -1) if gives_pair else newer

    def backward(self, hooks: BlockHooks, activations: StageActivations) -> None:
        takes_pair, gives_pair = self._pairs(activations)
        gradient = activations.value
        residual = len(_SUBLAYERS) * len(activations.blocks) + 1
        pending = defaultdict[int, list[PendingTensor]](list)  # The terms of each residual's gradient.
        if gives_pair:
            d_older, gradient = (half.contiguous() for half in gradient.chunk(2, -1))
            pending[residual - 1].append(lambda: d_older)

        def add_pending(residual: int, start: Tensor) -> Tensor:
            return sum((wait() for wait in pending.pop(residual, ())), start)

        for index in reversed(activations.blocks):
            hooks.enter(index)
            for position in reversed(_SUBLAYERS):
                gradient = add_pending(residual, gradient)
                residual -= 1
                layer = partial(self._sublayer, activations, index, position)
                with self._collecting_weight_gradients(activations, index):
                    dx = self._backward_layer(activations, layer, gradient)
                input_residual = residual - 1 if self._is_ladder(index) else residual
                pending[input_residual].append(_start_sum(activations, dx))
            hooks.leave(index)
        d_first = add_pending(0, torch.zeros_like(gradient))
        d_second = add_pending(1, gradient)
        activations.value = torch.cat([d_first, d_second], -1) if takes_pair else d_first + d_second

    def _sublayer(self, activations: StageActivations, index: int, position: int, x: Tensor) -> Tensor:
        current_comm.set(activations.comm)
        with packed(activations.calls[index].packing), self._staged.backend.autocast():
            return sublayer(self._staged.blocks[index], position, x, **activations.calls[index].options).float()

    def _is_ladder(self, index: int) -> bool:
        return getattr(self._staged.blocks[index], "is_ladder", False)

    def _pairs(self, activations: StageActivations) -> tuple[bool, bool]:
        """Whether the stage's input is two residuals, and whether its output is."""
        first = self._staged.blocks[activations.blocks[0]]
        last = self._staged.blocks[activations.blocks[-1]]
        return getattr(first, "takes_pair", False), getattr(last, "gives_pair", False)


def _start_sum(activations: StageActivations, term: Tensor) -> PendingTensor:
    return activations.comm.start_sum(term.to(activations.comm.dtype))
