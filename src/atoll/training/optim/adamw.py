"""AdamW, through torch's fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor
from torch.optim.adamw import adamw

from atoll.config.sections import OPTIMIZER_DEFAULTS
from atoll.config.train import TrainConfig
from atoll.core.device import device_kind
from atoll.training.optim.base import Optimizer, PlannedUpdate

_MPS_CHUNK_VALUES = 2**23


@dataclass(frozen=True)
class AdamW(Optimizer):
    state_names: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    beta1: float = OPTIMIZER_DEFAULTS["adam_beta1"]
    beta2: float = OPTIMIZER_DEFAULTS["adam_beta2"]
    epsilon: float = OPTIMIZER_DEFAULTS["adam_epsilon"]

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        options = {"beta1": config.adam_beta1, "beta2": config.adam_beta2, "epsilon": config.adam_epsilon}
        given = {name: value for name, value in options.items() if value is not None}
        return replace(super().from_config(config), **given)

    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        if device_kind(weights.device) != "mps":
            self._fused_update(weights, gradients, state, step, weights.new_full((), 1 / step.gradient_scale))
            return
        # torch 2.11's kernel for MPS ignores `grad_scale`, so the gradients are scaled first, a chunk at a time.
        for start in range(0, len(weights), _MPS_CHUNK_VALUES):
            span = slice(start, start + _MPS_CHUNK_VALUES)
            scaled = gradients[span] * step.gradient_scale
            self._fused_update(weights[span], scaled, [moment[span] for moment in state], step, None)

    def _fused_update(
        self,
        weights: Tensor,
        gradients: Tensor,
        state: Sequence[Tensor],
        step: PlannedUpdate,
        gradient_divisor: Tensor | None,
    ) -> None:
        exp_avg, exp_avg_sq = state
        adamw(
            [weights],
            [gradients],
            [exp_avg],
            [exp_avg_sq],
            [],
            [step.num_updates.clone()],
            fused=True,
            grad_scale=gradient_divisor,
            amsgrad=False,
            beta1=self.beta1,
            beta2=self.beta2,
            lr=step.lr,
            weight_decay=0.0,
            eps=self.epsilon,
            maximize=False,
        )
