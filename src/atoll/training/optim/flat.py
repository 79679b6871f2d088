"""Applies an `Optimizer` to flat tensors, with gradient clipping and weight decay."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.staging import Staging
from atoll.training.optim.base import Optimizer, PlannedUpdate

_NORM_ROW_VALUES = 4096


def norm(flat: Tensor) -> float:
    # In pieces: one fp32 sum of millions of squares loses its third digit. A GPU takes all pieces in one launch.
    if not flat.is_cpu:
        split = len(flat) - len(flat) % _NORM_ROW_VALUES
        row_norms = torch.linalg.vector_norm(flat[:split].view(-1, _NORM_ROW_VALUES), dim=1)
        return torch.cat([row_norms, flat[split:]]).square_().sum().sqrt().item()
    squares = [torch.dot(piece, piece) for whole in flat.split(2**20) for (piece,) in mapped.chunks(whole)]
    return torch.stack(squares).sum().sqrt().item()


def squared_norm_of_parts(parts: list[Tensor]) -> float:
    """Of several flat tensors together."""
    if parts[0].is_cpu:
        return torch.stack([torch.dot(part, part) for part in parts]).sum().item()
    return torch.stack(torch._foreach_norm(parts)).square_().sum().item()


class FlatOptimizer:
    """An optimizer with its state for one flat tensor of weights. Any of the tensors may lie in a file."""

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Tensor,
        gradients: Tensor,
        matrices: Sequence[Tensor],
        make_state: Callable[[], Tensor] | None = None,
    ) -> None:
        """`matrices` are the views of `weights` that `step` decays. `make_state` gives zeros for each state tensor."""
        self.optimizer = optimizer
        self.weights = weights
        self.gradients = gradients
        self._matrices = list(matrices)
        self.state = {name: make_state() if make_state else torch.zeros_like(weights) for name in optimizer.state_names}
        self.updated_tensors = [weights, *self.state.values()]
        self.state["num_updates"] = weights.new_zeros(())
        self._staging = Staging(weights.device)

    @torch.no_grad()
    def step(self, lr: float, scale: float, global_norm: float | None = None) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes.

        A shard of a model is clipped by the `global_norm` of all shards' gradients.
        """
        grad_norm = scale * (norm(self.gradients) if global_norm is None else global_norm)
        if math.isfinite(grad_norm):
            if self.optimizer.weight_decay and self._matrices:
                torch._foreach_mul_(self._matrices, 1 - lr * self.optimizer.weight_decay)
            self.apply(self.plan(lr, scale, grad_norm), slice(None), decays=False)
            self.count_update()
        return grad_norm

    def plan(self, lr: float, scale: float, grad_norm: float) -> PlannedUpdate:
        """The next update, to `apply` span by span and then count once. `grad_norm` is that of the scaled gradients."""
        clip = self.optimizer.clip
        clipping = clip / (grad_norm + 1e-6) if clip and grad_norm > clip else 1.0
        return PlannedUpdate(lr, scale * clipping, self.state["num_updates"].clone())

    def count_update(self) -> None:
        self.state["num_updates"] += 1

    @torch.no_grad()
    def apply(
        self,
        update: PlannedUpdate,
        span: slice,
        decays: bool,
        gradient: Tensor | None = None,
        into: Sequence[Tensor] = (),
    ) -> None:
        """Update one span. Given flat tensors to write `into`, it leaves `updated_tensors` as they are."""
        sources = [flat[span] for flat in self.updated_tensors]
        sources.append(self.gradients[span] if gradient is None else gradient)
        targets = [flat[span] for flat in into or self.updated_tensors]
        for _, (weights, *state, gradients) in self._staging.through(sources, targets):
            if decays and self.optimizer.weight_decay:
                weights.mul_(1 - update.lr * self.optimizer.weight_decay)
            self.optimizer.update(weights, gradients, state, update)
