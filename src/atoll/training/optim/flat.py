"""Clipping and the update, each one pass over the flat weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.core.staging import Staging
from atoll.sync.base import under

_BETAS, _EPSILON = (0.9, 0.95), 1e-8
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": (), "zo": ()}


def norm(flat: Tensor) -> float:
    # In pieces: one fp32 sum of millions of squares loses its third digit.
    squares = [torch.dot(piece, piece) for whole in flat.split(2**20) for (piece,) in mapped.chunks(whole)]
    return torch.stack(squares).sum().sqrt().item()


def named_state(layout: FlatIndex, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Live, and by the model's names."""
    named: dict[str, Tensor] = {}
    for kind, flat in state.items():
        named |= under(kind, layout.views(flat)) if flat.ndim else {kind: flat}
    return named


@dataclass(frozen=True)
class PlannedUpdate:
    lr: float
    scale: float
    """Of the gradients, with clipping."""
    num_before: Tensor


class FlatOptimizer:
    """torch's fused AdamW, or plain SGD. Any of its flat tensors may lie in a file."""

    def __init__(
        self,
        layout: FlatIndex,
        weights: Tensor,
        gradients: Tensor,
        kind: str,
        weight_decay: float,
        clip: float,
        zeros: Callable[[], Tensor] | None = None,
    ) -> None:
        """`zeros` makes a moment, if that is not to lie with the weights."""
        self.layout, self.weights, self.gradients = layout, weights, gradients
        self.kind, self.weight_decay, self.clip = kind, weight_decay, clip
        self.state = {name: zeros() if zeros else torch.zeros_like(weights) for name in MOMENTS[kind]}
        self.flats = [weights, *self.state.values()]
        """All that an update changes."""
        self.state["num_updates"] = weights.new_zeros(())
        self.matrices = [view for view in layout.views(weights).values() if view.ndim > 1]
        """What the weight decay of `step` applies to."""
        self._staging = Staging(weights.device)

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        layout: FlatIndex,
        weights: Tensor,
        gradients: Tensor,
        zeros: Callable[[], Tensor] | None = None,
    ) -> "FlatOptimizer":
        return cls(layout, weights, gradients, config.optimizer, config.weight_decay, config.clip, zeros)

    def named_state(self) -> dict[str, Tensor]:
        return named_state(self.layout, self.state)

    @torch.no_grad()
    def step(self, lr: float, scale: float, whole_norm: float | None = None) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes.

        A shard of a model is clipped by the `whole_norm` of all shards' gradients.
        """
        size = scale * (norm(self.gradients) if whole_norm is None else whole_norm)
        if math.isfinite(size):
            if self.weight_decay and self.matrices:
                torch._foreach_mul_(self.matrices, 1 - lr * self.weight_decay)
            self.apply(self.plan(lr, scale, size), slice(None), decays=False)
            self.count()
        return size

    def plan(self, lr: float, scale: float, size: float) -> PlannedUpdate:
        """The next update, to `apply` run by run and to `count` once. `size` is the scaled gradients' norm."""
        clipping = self.clip / (size + 1e-6) if self.clip and size > self.clip else 1.0
        return PlannedUpdate(lr, scale * clipping, self.state["num_updates"].clone())

    def count(self) -> None:
        self.state["num_updates"] += 1

    @torch.no_grad()
    def apply(
        self,
        update: PlannedUpdate,
        run: slice,
        decays: bool,
        gradient: Tensor | None = None,
        into: Sequence[Tensor] = (),
    ) -> None:
        """Given flat tensors to write `into`, it leaves `flats` as they are."""
        sources = [*(flat[run] for flat in self.flats), self.gradients[run] if gradient is None else gradient]
        targets = [flat[run] for flat in into or self.flats]
        for _, (weights, *moments, gradients) in self._staging.through(sources, targets):
            if decays and self.weight_decay:
                weights.mul_(1 - update.lr * self.weight_decay)
            if self.kind == "sgd":
                weights.add_(gradients, alpha=-update.lr * update.scale)
                continue
            adamw(
                [weights],
                [gradients],
                moments[:1],
                moments[1:],
                [],
                [update.num_before.clone()],
                fused=True,
                grad_scale=weights.new_tensor(1 / update.scale),
                amsgrad=False,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                lr=update.lr,
                weight_decay=0.0,
                eps=_EPSILON,
                maximize=False,
            )
