"""Clipping and the update, each one pass over the flat weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from atoll.core import mapped
from atoll.core.layout import Layout
from atoll.sync.base import under
from atoll.training.config import TrainConfig

_BETAS, _EPSILON = (0.9, 0.95), 1e-8
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}


def norm(flat: Tensor) -> float:
    # In pieces: one fp32 sum of millions of squares loses its third digit.
    squares = [torch.dot(piece, piece) for whole in flat.split(2**20) for (piece,) in mapped.chunks(whole)]
    return torch.stack(squares).sum().sqrt().item()


def named_state(layout: Layout, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Live, and by the model's names."""
    named: dict[str, Tensor] = {}
    for kind, flat in state.items():
        named |= under(kind, layout.views(flat)) if flat.ndim else {kind: flat}
    return named


class Optimizer:
    """torch's fused AdamW, or plain SGD."""

    def __init__(
        self, layout: Layout, weights: Tensor, gradients: Tensor, kind: str, weight_decay: float, clip: float
    ) -> None:
        self.layout, self.weights, self.gradients = layout, weights, gradients
        self.kind, self.weight_decay, self.clip = kind, weight_decay, clip
        self.state = {name: torch.zeros_like(weights) for name in MOMENTS[kind]}
        self.state["num_updates"] = weights.new_zeros(())
        self.matrices = [view for view in layout.views(weights).values() if view.ndim > 1]
        """What weight decay applies to."""

    @classmethod
    def of(cls, config: TrainConfig, layout: Layout, weights: Tensor, gradients: Tensor) -> "Optimizer":
        return cls(layout, weights, gradients, config.optimizer, config.weight_decay, config.clip)

    def named_state(self) -> dict[str, Tensor]:
        return named_state(self.layout, self.state)

    @torch.no_grad()
    def step(self, lr: float, scale: float, whole_norm: float | None = None) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes.

        A shard of a model is clipped by the `whole_norm` of all shards' gradients.
        """
        weights, gradients = self.weights, self.gradients
        size = scale * (norm(gradients) if whole_norm is None else whole_norm)
        if not math.isfinite(size):
            return size
        if self.clip and size > self.clip:
            scale *= self.clip / (size + 1e-6)
        if self.weight_decay and self.matrices:
            torch._foreach_mul_(self.matrices, 1 - lr * self.weight_decay)
        if self.kind == "sgd":
            weights.add_(gradients, alpha=-lr * scale)
            return size
        adamw(
            [weights],
            [gradients],
            [self.state["exp_avg"]],
            [self.state["exp_avg_sq"]],
            [],
            [self.state["num_updates"]],
            fused=True,
            grad_scale=weights.new_tensor(1 / scale),
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=_EPSILON,
            maximize=False,
        )
        return size
