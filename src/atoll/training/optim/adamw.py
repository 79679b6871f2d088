"""AdamW, through torch's fused kernel."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.adamw import adamw

from atoll.training.optim.base import Optimizer, PlannedUpdate

_BETAS = (0.9, 0.95)
_EPSILON = 1e-8


class AdamW(Optimizer):
    state_names = ("exp_avg", "exp_avg_sq")

    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        exp_avg, exp_avg_sq = state
        adamw(
            [weights],
            [gradients],
            [exp_avg],
            [exp_avg_sq],
            [],
            [step.num_updates.clone()],
            fused=True,
            grad_scale=weights.new_tensor(1 / step.gradient_scale),
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=step.lr,
            weight_decay=0.0,
            eps=_EPSILON,
            maximize=False,
        )
