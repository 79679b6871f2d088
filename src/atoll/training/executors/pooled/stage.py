"""Runs one micro-batch through the units that this island holds, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from atoll.models.dropout import OUTSIDE_BLOCKS, seed_dropout
from atoll.models.head import Head
from atoll.models.logits_loss import whole_head_loss
from atoll.models.meta_model import MetaModel
from atoll.models.packing import MaskedSample, Packing, pack
from atoll.models.staged import StagedModel
from atoll.models.token_loss import TokenLoss
from atoll.parallel.block_runner import Activations, BlockRunner, LayerGraph
from atoll.training.executors.pooled.units import ENDS, blocks_of_units
from atoll.training.executors.pooled.weights import StageWeights

PassKind = Literal["train", "count", "loss", "reference"]
"""Forward and backward; forward as in training, for the routers to count; the loss without dropout; or that loss under
the starting weights."""


@dataclass
class StagePass:
    """A micro-batch that is under way."""

    kind: PassKind
    packing: Packing
    activations: Activations
    first_input: GradientEdge | None = None
    """The first block's input, if anything before it is trained."""

    @property
    def num_tokens(self) -> int:
        return len(self.packing.ids)


class StageRunner:
    def __init__(self, meta_model: MetaModel, weights: StageWeights) -> None:
        self._weights = weights
        self._staged = StagedModel(meta_model.model, meta_model.backend, meta_model.traits)
        self.traits = meta_model.traits
        self.device = meta_model.backend.device

    @property
    def blocks(self) -> range:
        return blocks_of_units(self._weights.held)

    def begin(
        self, kind: PassKind, samples: list[MaskedSample], dropout_key: int | None, lora_dropout_seed: int | None
    ) -> StagePass:
        """On the first stage its value is the first block's input. On a later one, the value has only that shape."""
        self._prepare_for(kind)
        staged = self._staged
        packing = pack(samples, self.device, lora_dropout_seed=lora_dropout_seed)
        has_ends = ENDS in self._weights.held
        seed_dropout(dropout_key, OUTSIDE_BLOCKS)
        with torch.set_grad_enabled(kind == "train" and has_ends):
            hidden, calls = staged.enter(packing, staged.look_up(packing.ids[None]).float() if has_ends else None)
        if has_ends:
            self._weights.release(ENDS)
        first_input = get_gradient_edge(hidden) if hidden.requires_grad else None
        return StagePass(kind, packing, Activations(hidden.detach(), calls, dropout_key, kind == "train"), first_input)

    def input_width(self, stage_pass: StagePass) -> int:
        """Of a pass that has just begun."""
        first = self.blocks.start
        return self.traits.widths[first - 1] if first else stage_pass.activations.value.shape[-1]

    def forward(self, stage_pass: StagePass, check: Callable[[], None]) -> None:
        self._prepare_for(stage_pass.kind)
        runner = BlockRunner(self._staged, self._weights.tiers.recompute)
        for index in self.blocks:
            check()
            runner.forward_block(stage_pass.activations, index)
            self._weights.release(index + 1)

    def head(self, stage_pass: StagePass, token_loss: TokenLoss, factor: float | None) -> Tensor:
        """The summed loss. With a `factor`, the last block's output is replaced with its gradient."""
        self._prepare_for(stage_pass.kind)
        activations = stage_pass.activations
        packing = stage_pass.packing

        def head_input(hidden: Tensor) -> Tensor:
            return self._staged.leave(packing, hidden).float()

        seed_dropout(activations.dropout_key, OUTSIDE_BLOCKS)
        graph = LayerGraph()
        with torch.no_grad():
            hidden = head_input(activations.value) if factor is None else graph.forward(head_input, activations.value)
            head = Head(self._staged.model, self._staged.backend)
            loss, d_hidden = whole_head_loss(head, hidden, packing.targets, token_loss, factor)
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

    def _prepare_for(self, kind: PassKind) -> None:
        """With several holders of the first stage, passes of different kinds may arrive in any order."""
        self._weights.use_starting(kind == "reference")
        has_dropout = self.traits.random and kind in ("train", "count")
        if self._staged.model.training != has_dropout:
            self._staged.model.train(has_dropout)
