"""`--sync ef`, `ef21`, `econtrol` and `byte`: islands exchange compressed gradients, and commit the same sum."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import append_scalar, split_scalars
from atoll.codecs.feedback import NoFeedback
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy
from atoll.sync.presets import SyncMethod


class CompressedGradients(SyncPolicy):
    """With `momentum`, it compresses a running mean of the gradients, for an optimizer that keeps none."""

    def __init__(self, replica: Replica, feedback: NoFeedback, momentum: float) -> None:
        self._gradients = replica.gradients
        self._feedback = feedback
        self._momentum = momentum
        self._running_mean = torch.zeros_like(replica.weights) if momentum else None

    def begin_generation(self, rank: int, world_size: int, same_members: bool) -> None:
        if not same_members:
            self._feedback.restart()

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor:
        # A codec may hide a NaN from the others, and keep it forever. So the plain sum travels with the payload.
        total = self._gradients.sum().item()
        if not math.isfinite(total):
            self._gradients.zero_()
        values = self._gradients
        if self._running_mean is not None:
            values = values.lerp(self._running_mean, self._momentum)
        return append_scalar(self._feedback.encode(values), total)

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        payloads, totals = split_scalars(payloads)
        if not all(map(math.isfinite, totals)):
            self._gradients.fill_(math.nan)
            return
        if self._running_mean is not None and own_index != NOT_OURS:
            self._running_mean.lerp_(self._gradients, 1 - self._momentum)
        self._feedback.merge(payloads, own_index, self._gradients)

    def common_state(self) -> dict[str, Tensor]:
        return self._feedback.common_state()

    def own_state(self) -> dict[str, Tensor]:
        state = self._feedback.own_state()
        return state if self._running_mean is None else state | {"mean": self._running_mean}


class CompressedGradientsMethod(SyncMethod):
    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        feedback = self.settings.make_feedback(replica.gradient_layout, replica.weights.device)
        return CompressedGradients(replica, feedback, self.settings.outer_momentum)

    def weight_copies(self, num_islands: int) -> int:
        running_mean = 1 if self.settings.outer_momentum > 0 else 0
        return super().weight_copies(num_islands) + running_mean

    def describe(self) -> str:
        return "slopes in one byte each" if self.settings.codec == "byte" else super().describe()


SYNC_METHODS = {"compressed": CompressedGradientsMethod}
