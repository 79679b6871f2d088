"""Muon: Nesterov momentum, orthogonalized by Newton-Schulz iteration, for hidden matrices. AdamW takes the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from atoll.config.sections import OPTIMIZER_DEFAULTS
from atoll.config.train import TrainConfig
from atoll.training.optim.adamw import AdamW
from atoll.training.optim.base import MatrixOptimizer, PlannedUpdate
from atoll.training.sync_options import may_exchange, wanted_sync

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients. They bring the singular values to about 0.7 to 1.2 in few iterations."""
_NUM_ITERATIONS = 5
_MIN_NORM = 1e-7
_ADAMW_UPDATE_RMS = 0.2
"""Updates of this size let AdamW's learning rate and weight decay carry over (Moonlight)."""


@dataclass(frozen=True)
class Muon(AdamW, MatrixOptimizer):
    matrix_state_names: ClassVar[tuple[str, ...]] = ("momentum",)

    momentum: float = OPTIMIZER_DEFAULTS["muon_momentum"]
    is_replicated: bool = False
    """Whether other islands may compute the same update. In bf16, different machines' would differ by percents."""

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        sync = wanted_sync(config)
        steps_alone = config.is_federated or bool(sync and sync.steps_alone)
        momentum = cls.momentum if config.muon_momentum is None else config.muon_momentum
        is_replicated = may_exchange(config) and not steps_alone
        return replace(super().from_config(config), momentum=momentum, is_replicated=is_replicated)

    def direction(self, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> Tensor:
        (average,) = state
        gradients.mul_(step.gradient_scale)
        average.lerp_(gradients, 1 - self.momentum)
        return gradients.lerp_(average, self.momentum)

    def transform(self, directions: Tensor, compute_dtype: torch.dtype) -> Tensor:
        # float16 would lose the small entries of a Gram matrix.
        uses_bfloat16 = compute_dtype == torch.bfloat16 and not self.is_replicated
        norms = torch.linalg.vector_norm(torch.linalg.vector_norm(directions, dim=2), dim=1)
        directions.div_(norms.clamp_(min=_MIN_NORM)[:, None, None])
        orthogonal = _newton_schulz(directions.bfloat16() if uses_bfloat16 else directions)
        return directions.copy_(orthogonal).mul_(_ADAMW_UPDATE_RMS * math.sqrt(max(directions.shape[1:])))

    def transform_flops(self, rows: int, columns: int) -> int:
        short, long = sorted((rows, columns))
        return _NUM_ITERATIONS * 2 * short**2 * (2 * long + short)


def _newton_schulz(x: Tensor) -> Tensor:
    """For a batch of matrices whose singular values are at most 1. The Gram matrix is that of the shorter side."""
    linear, cubic, quintic = _QUINTIC
    is_tall = x.shape[1] > x.shape[2]
    for _ in range(_NUM_ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factors = (x, polynomial) if is_tall else (polynomial, x)
        x = torch.baddbmm(x, *factors, beta=linear)
    return x
