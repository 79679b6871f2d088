"""GRPO's clipped policy-gradient loss, with an optional KL penalty toward the starting model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.models.token_loss import Extras
from atoll.training.batch import Batch
from atoll.training.objectives.base import LogprobModel, Objective

_MAX_LOG_RATIO = 20.0
_MAX_PENALIZED_RATIO = 3.0
"""Bounds the loss of a token with a negative advantage (dual-clip PPO)."""


@dataclass(frozen=True)
class Grpo(Objective):
    """It reads the extras `advantages` and `sampled_logprobs`: those with which the rollouts' tokens were drawn."""

    needs_rollouts = True

    ratio_clip: float = 0.2
    kl: float = 0.0

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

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
        advantages = extras["advantages"]
        log_ratio = _log_ratio(logprobs, extras["sampled_logprobs"])
        ratio = log_ratio.exp()
        is_clipped = (self._clip(ratio, advantages) != ratio) & (advantages != 0)
        metrics = {"clipped": is_clipped, "log_ratio": log_ratio.abs()}
        if self.kl:
            metrics["kl"] = _kl_estimate(logprobs, extras["reference_logprobs"])
        return metrics

    def _clip(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        return torch.where(
            advantages < 0, ratio.clamp(1 - self.ratio_clip, _MAX_PENALIZED_RATIO), ratio.clamp(max=1 + self.ratio_clip)
        )


def _log_ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimator, which is unbiased and never negative."""
    log_ratio = _log_ratio(reference_logprobs, logprobs)
    return log_ratio.expm1() - log_ratio
