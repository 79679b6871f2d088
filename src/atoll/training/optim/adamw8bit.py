"""AdamW with two bytes of state for each weight, in place of eight. `kernels/reference/adamw8bit.py` has the format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.kernels.base import Backend
from atoll.kernels.reference.adamw8bit import AdamW8bitStep
from atoll.training.optim.adamw import AdamW
from atoll.training.optim.base import PlannedUpdate


class AdamW8bit(AdamW):
    state_names = ("moments",)
    state_dtype = torch.int16
    saves_memory = True

    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        (codes,) = state
        betas = self.beta1, self.beta2
        kernel_step = AdamW8bitStep.of(step.lr, step.gradient_scale, betas, self.epsilon, step.num_updates)
        step.backend.adamw8bit_update(weights, gradients, codes, kernel_step)

    def warm_up(self, backend: Backend) -> None:
        weights = torch.zeros(1, device=backend.device)
        state = [torch.zeros_like(weights, dtype=self.state_dtype)]
        self.update(weights, weights.clone(), state, PlannedUpdate(0.0, 1.0, weights.new_zeros(()), backend))
