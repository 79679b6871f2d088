"""GRPO's loss, and the passes that a step's answers are packed into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from atoll.models.packing import Row, shared_length
from atoll.reinforcement.rollouts import RolloutGroup

_LARGEST_LOG_RATIO, _LARGEST_PENALTY = 20.0, 3.0
_SHARED_COST = 0.25
"""Of a token that an earlier row has too, and that only attention sees again."""


@dataclass(frozen=True)
class Sample:
    row: Row
    sampled_logprobs: list[float]
    advantage: float


def samples_of(group: RolloutGroup) -> list[Sample]:
    """In the order in which neighbours share the most, since `pack` computes a shared opening once."""
    prompt, ranked = (
        group.question.ids,
        sorted(zip(group.answers, group.advantages, strict=True), key=lambda a: a[0].ids),
    )
    return [
        Sample(
            (np.concatenate([prompt, answer.ids]), np.concatenate([np.zeros(len(prompt), bool), answer.is_own])),
            answer.sampled_logprobs,
            advantage,
        )
        for answer, advantage in ranked
    ]


def plan_passes(groups: Sequence[Sequence[Sample]], best_tokens: int, max_tokens: int) -> Iterator[list[Sample]]:
    """Small groups share a pass. A group is split, and its prompt computed again, only if it would not fit."""
    batch, size = list[Sample](), 0.0
    for group in groups:
        for sample in group:
            ids = sample.row[0]
            cost = len(ids) - (1 - _SHARED_COST) * shared_length(batch[-1].row[0], ids) if batch else len(ids)
            if batch and (size + cost > max_tokens or (sample is group[0] and size >= best_tokens)):
                yield batch
                batch, size, cost = [], 0.0, len(ids)
            batch.append(sample)
            size += cost
    if batch:
        yield batch


class Loss:
    """Of one pass, token by token. The ratio is to the probability with which a token was drawn."""

    def __init__(self, samples: Sequence[Sample], clip: float, kl: float, device: torch.device) -> None:
        self._clip, self._kl = clip, kl
        self._drawn = torch.tensor([each for sample in samples for each in sample.sampled_logprobs], device=device)
        self._advantages = torch.tensor([s.advantage for s in samples for _ in s.sampled_logprobs], device=device)
        self._reference = torch.zeros_like(self._drawn)
        self.sums = torch.zeros(3, device=device)
        """Over its tokens: whether they were clipped, the size of the log-ratio, and the KL estimate."""

    def keep_reference(self, log_p: Tensor, span: slice) -> Tensor:
        """The objective of a pass with the reference's weights."""
        self._reference[span] = log_p.detach()
        return log_p

    def __call__(self, log_p: Tensor, span: slice) -> Tensor:
        advantages, log_ratio = self._advantages[span], _bounded(log_p - self._drawn[span])
        plain = -advantages * (ratio := log_ratio.exp())
        losses = torch.where(
            advantages < 0,
            -advantages * ratio.clamp(1 - self._clip, _LARGEST_PENALTY),
            -advantages * ratio.clamp(max=1 + self._clip),
        )
        gap = _bounded(self._reference[span] - log_p) if self._kl else torch.zeros_like(log_p)
        divergence = gap.expm1() - gap
        self.sums += torch.stack([losses != plain, log_ratio.abs(), divergence]).detach().sum(1)
        return losses + self._kl * divergence


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
