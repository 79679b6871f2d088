"""Supervised fine-tuning and pre-training: the mean cross-entropy of the loss tokens."""

from torch import Tensor

from atoll.models.token_loss import Extras
from atoll.training.objectives.base import Objective


class CrossEntropy(Objective):
    def token_losses(self, logprobs: Tensor, extras: Extras) -> Tensor:
        return -logprobs
