"""Clipping and the update, each one pass over the flat weights."""

import math

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from atoll.models.arena import Arena

_BETAS, _EPSILON = (0.9, 0.95), 1e-8
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}


def norm(flat: Tensor) -> float:
    # In pieces: one fp32 sum of millions of squares loses its third digit.
    return torch.stack([torch.dot(piece, piece) for piece in flat.split(2**20)]).sum().sqrt().item()


class Optimizer:
    """torch's fused AdamW, or plain SGD."""

    def __init__(self, arena: Arena, kind: str, weight_decay: float, clip: float) -> None:
        self.arena, self.kind, self.weight_decay, self.clip = arena, kind, weight_decay, clip
        self.state = {name: torch.zeros_like(arena.weights) for name in MOMENTS[kind]}
        self.state["num_updates"] = arena.weights.new_zeros(())

    @torch.no_grad()
    def step(self, lr: float, scale: float) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes."""
        weights, gradients = self.arena.weights, self.arena.gradients
        size = scale * norm(gradients)
        if not math.isfinite(size):
            return size
        if self.clip and size > self.clip:
            scale *= self.clip / (size + 1e-6)
        if self.weight_decay:
            torch._foreach_mul_([p for p in self.arena.parameters.values() if p.ndim > 1], 1 - lr * self.weight_decay)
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
