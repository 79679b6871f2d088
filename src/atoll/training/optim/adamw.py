"""AdamW, through torch's fused kernel."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.adamw import adamw

from atoll.core.device import device_kind
from atoll.training.optim.base import Optimizer, PlannedUpdate

_BETAS = (0.9, 0.95)
_EPSILON = 1e-8
_MPS_CHUNK_VALUES = 2**23


class AdamW(Optimizer):
    state_names = ("exp_avg", "exp_avg_sq")

    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        if device_kind(weights.device) != "mps":
            _fused_update(weights, gradients, state, step, weights.new_full((), 1 / step.gradient_scale))
            return
        # torch 2.11's kernel for MPS ignores `grad_scale`, so the gradients are scaled first, a chunk at a time.
        for start in range(0, len(weights), _MPS_CHUNK_VALUES):
            span = slice(start, start + _MPS_CHUNK_VALUES)
            scaled = gradients[span] * step.gradient_scale
            _fused_update(weights[span], scaled, [moment[span] for moment in state], step, None)


def _fused_update(
    weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate, gradient_divisor: Tensor | None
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
        beta1=_BETAS[0],
        beta2=_BETAS[1],
        lr=step.lr,
        weight_decay=0.0,
        eps=_EPSILON,
        maximize=False,
    )
