"""Stochastic gradient descent, without momentum."""

from collections.abc import Sequence

from torch import Tensor

from atoll.training.optim.base import Optimizer, PlannedUpdate


class Sgd(Optimizer):
    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        weights.add_(gradients, alpha=-step.lr * step.gradient_scale)
