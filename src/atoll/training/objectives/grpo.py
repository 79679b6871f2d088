"""GRPO's clipped policy-gradient loss and its variants, with an optional KL penalty toward the starting model."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from atoll.models.rows import Rows
from atoll.models.token_loss import Extras
from atoll.training.batch import Batch
from atoll.training.objectives.base import LogprobModel, Objective

_MAX_LOG_RATIO = 20.0
_MAX_PENALIZED_RATIO = 3.0
"""Bounds the loss of a token with a negative advantage (dual-clip PPO). The variants' papers have no such bound."""


@dataclass(frozen=True)
class Grpo(Objective):
    """It reads the extras `advantages` and `sampled_logprobs`: those with which the rollouts' tokens were drawn."""

    needs_rollouts = True

    ratio_clip: float = 0.2
    kl: float = 0.0
    _: KW_ONLY
    loss: str = "grpo"
    """Or dapo, dr_grpo or gspo."""
    ratio_clip_high: float = 0.2
    max_tokens: int = 1
    """The length that dr_grpo counts for every rollout."""

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

    @property
    def has_row_losses(self) -> bool:
        return self.loss == "gspo"

    @property
    def divides_by_std(self) -> bool:
        """Whether advantages are divided by the standard deviation of their group's rewards."""
        return self.loss != "dr_grpo"

    def weight(self, loss_token_counts: np.ndarray) -> float:
        if self.loss == "dr_grpo":
            return len(loss_token_counts) * self.max_tokens
        return super().weight(loss_token_counts)

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        if not self.kl:
            return batch
        return batch.with_extras(reference_logprobs=model.reference_logprobs(batch))

    def token_losses(self, logprobs: Tensor, extras: Extras) -> Tensor:
        ratio = _log_ratio(logprobs, extras["sampled_logprobs"]).exp()
        losses = -extras["advantages"] * self._clip(ratio, extras["advantages"])
        if self.kl:
            losses = losses + self.kl * _kl_estimate(logprobs, extras["reference_logprobs"])
        return losses

    def token_metrics(self, logprobs: Tensor, extras: Extras) -> dict[str, Tensor]:
        log_ratio = _log_ratio(logprobs, extras["sampled_logprobs"])
        metrics = {} if self.has_row_losses else {"clipped": self._is_clipped(log_ratio.exp(), extras["advantages"])}
        metrics["log_ratio"] = log_ratio.abs()
        if self.kl:
            metrics["kl"] = _kl_estimate(logprobs, extras["reference_logprobs"])
        return metrics

    def row_losses(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        """GSPO's, which has one ratio for each rollout."""
        advantages = rows.first(extras["advantages"])
        losses = -advantages * self._clip(_rollout_ratios(logprobs, extras, rows), advantages)
        if self.kl:
            losses = losses + self.kl * rows.mean(_kl_estimate(logprobs, extras["reference_logprobs"]))
        return losses[:, 0]

    def row_metrics(self, logprobs: Tensor, extras: Extras, rows: Rows) -> dict[str, Tensor]:
        is_clipped = self._is_clipped(_rollout_ratios(logprobs, extras, rows), rows.first(extras["advantages"]))
        return {"clipped": is_clipped[:, 0].float()}

    def _is_clipped(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        return (self._clip(ratio, advantages) != ratio) & (advantages != 0)

    def _clip(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        max_penalized = _MAX_PENALIZED_RATIO if self.loss == "grpo" else math.inf
        return torch.where(
            advantages < 0, ratio.clamp(1 - self.ratio_clip, max_penalized), ratio.clamp(max=1 + self.ratio_clip_high)
        )


def _rollout_ratios(logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
    """The geometric mean of each rollout's ratios."""
    return rows.mean(logprobs - extras["sampled_logprobs"]).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def _log_ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimator, which is unbiased and never negative."""
    log_ratio = _log_ratio(reference_logprobs, logprobs)
    return log_ratio.expm1() - log_ratio
