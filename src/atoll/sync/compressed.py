"""Islands exchange compressed gradients at every step, and commit the same sum."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import split_numbers, with_number
from atoll.codecs.feedback import NoFeedback
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy


class Compressed(SyncPolicy):
    """With `momentum`, what is coded is a running mean of the gradients, for an optimiser that keeps none."""

    def __init__(self, replica: Replica, feedback: NoFeedback, momentum: float) -> None:
        self._gradients = replica.gradients
        self._feedback = feedback
        self._momentum = momentum
        self._mean = torch.zeros_like(replica.weights) if momentum else None

    def seat(self, rank: int, size: int, same: bool) -> None:
        if not same:
            self._feedback.restart()

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor:
        # A codec may hide a NaN from the others, and keep it for ever.
        total = self._gradients.sum().item()
        if not math.isfinite(total):
            self._gradients.zero_()
        values = self._gradients if self._mean is None else self._gradients.lerp(self._mean, self._momentum)
        return with_number(self._feedback.encode(values), total)

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        payloads, totals = split_numbers(payloads)
        if not all(map(math.isfinite, totals)):
            self._gradients.fill_(math.nan)
            return
        if self._mean is not None and own != NOT_OURS:
            self._mean.lerp_(self._gradients, 1 - self._momentum)
        self._feedback.merge(payloads, own, self._gradients)

    def common_state(self) -> dict[str, Tensor]:
        return self._feedback.common_state()

    def own_state(self) -> dict[str, Tensor]:
        return self._feedback.own_state() | ({} if self._mean is None else {"mean": self._mean})
