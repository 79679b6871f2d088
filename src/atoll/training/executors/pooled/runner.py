"""Runs one micro-batch through the units that this island holds, forward and backward."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from atoll.models.dropout import OUTSIDE_BLOCKS, seed_dropout
from atoll.models.head import Head
from atoll.models.logits_loss import whole_head_loss
from atoll.models.packing import MaskedSample, pack
from atoll.models.staged import StagedModel
from atoll.models.token_loss import TokenLoss
from atoll.parallel.block_runner import Activations, BlockRunner, LayerGraph
from atoll.training.executors.pooled.base import PassKind, StagePass, StageTiers
from atoll.training.executors.pooled.units import ENDS, blocks_of_units


class _Weights(Protocol):
    held: range
    tiers: StageTiers

    def use_starting(self, is_on: bool) -> None: ...

    def release(self, index: int) -> None: ...


class StageRunner:
    """The `PassRunner` of one process."""

    def __init__(self, staged: StagedModel, weights: _Weights) -> None:
        self._weights = weights
        self._staged = staged
        self.device = staged.backend.device

    @property
    def blocks(self) -> range:
        return blocks_of_units(self._weights.held)

    def begin(
        self, kind: PassKind, samples: list[MaskedSample], dropout_key: int | None, lora_dropout_seed: int | None
    ) -> StagePass:
        self._prepare_for(kind)
        staged = self._staged
        packing = pack(samples, self.device, lora_dropout_seed=lora_dropout_seed)
        has_ends = ENDS in self._weights.held
        seed_dropout(dropout_key, OUTSIDE_BLOCKS)
        with torch.set_grad_enabled(kind == "train" and has_ends):
            hidden, calls = staged.enter(packing, self._look_up(packing.ids) if has_ends else None)
        if has_ends:
            self._weights.release(ENDS)
        first_input = get_gradient_edge(hidden) if hidden.requires_grad else None
        return StagePass(kind, packing, Activations(hidden.detach(), calls, dropout_key, kind == "train"), first_input)

    def forward(self, stage_pass: StagePass, check: Callable[[], None]) -> None:
        self._prepare_for(stage_pass.kind)
        runner = BlockRunner(self._staged, self._weights.tiers.recompute)
        for index in self.blocks:
            check()
            runner.forward_block(stage_pass.activations, index)
            self._weights.release(index + 1)

    def head(self, stage_pass: StagePass, token_loss: TokenLoss, factor: float | None) -> Tensor:
        self._prepare_for(stage_pass.kind)
        activations = stage_pass.activations
        packing = stage_pass.packing

        def head_input(hidden: Tensor) -> Tensor:
            return self._staged.leave(packing, hidden).float()

        seed_dropout(activations.dropout_key, OUTSIDE_BLOCKS)
        graph = LayerGraph()
        with torch.no_grad():
            hidden = head_input(activations.value) if factor is None else graph.forward(head_input, activations.value)
            loss, d_hidden = self._head_loss(hidden, packing.targets, token_loss, factor)
        if factor is not None:
            activations.value = graph.backward(d_hidden)
        self._weights.release(ENDS)
        return loss

    def backward(self, stage_pass: StagePass, check: Callable[[], None]) -> None:
        self._prepare_for(stage_pass.kind)
        runner = BlockRunner(self._staged, self._weights.tiers.recompute)
        for index in reversed(self.blocks):
            check()
            runner.backward_block(stage_pass.activations, index)
            self._weights.release(index + 1)
        if stage_pass.first_input is not None:
            torch.autograd.backward(stage_pass.first_input, stage_pass.activations.value)
            self._weights.release(ENDS)

    def _look_up(self, ids: Tensor) -> Tensor:
        return self._staged.look_up(ids[None]).float()

    def _head_loss(
        self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
    ) -> tuple[Tensor, Tensor]:
        return whole_head_loss(Head(self._staged.model, self._staged.backend), hidden, targets, token_loss, factor)

    def _prepare_for(self, kind: PassKind) -> None:
        """With several holders of the first stage, passes of different kinds may arrive in any order."""
        self._weights.use_starting(kind == "reference")
        has_dropout = self._staged.traits.random and kind in ("train", "count")
        if self._staged.model.training != has_dropout:
            self._staged.model.train(has_dropout)
