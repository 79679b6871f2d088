"""GRPO's clipped policy-gradient loss and its variants, with an optional KL penalty toward the starting model."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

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
    def divides_by_std(self) -> bool:
        """Whether advantages are divided by the standard deviation of their group's rewards."""
        return self.loss != "dr_grpo"

    def weight(self, loss_token_counts: np.ndarray) -> float:
        if self.loss == "gspo":
            return len(loss_token_counts)
        if self.loss == "dr_grpo":
            return len(loss_token_counts) * self.max_tokens
        return super().weight(loss_token_counts)

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        if self.kl:
            batch = batch.with_extras(reference_logprobs=model.reference_logprobs(batch))
        if self.loss == "gspo":
            batch = _with_rollout_ratios(batch, model)
        return batch

    def token_losses(self, logprobs: Tensor, extras: Extras) -> Tensor:
        losses = -extras["advantages"] * self._clip(self._ratio(logprobs, extras), extras["advantages"])
        if self.kl:
            losses = losses + self.kl * _kl_estimate(logprobs, extras["reference_logprobs"])
        return losses / extras["rollout_lengths"] if self.loss == "gspo" else losses

    def token_metrics(self, logprobs: Tensor, extras: Extras) -> dict[str, Tensor]:
        advantages = extras["advantages"]
        ratio = self._ratio(logprobs, extras)
        is_clipped = (self._clip(ratio, advantages) != ratio) & (advantages != 0)
        metrics = {"clipped": is_clipped, "log_ratio": _log_ratio(logprobs, extras["sampled_logprobs"]).abs()}
        if self.kl:
            metrics["kl"] = _kl_estimate(logprobs, extras["reference_logprobs"])
        return metrics

    def _ratio(self, logprobs: Tensor, extras: Extras) -> Tensor:
        if self.loss != "gspo":
            return _log_ratio(logprobs, extras["sampled_logprobs"]).exp()
        # It has the value of the rollout's ratio. Averaged over the rollout, it has that ratio's gradient too.
        rollout_log_ratios = extras["rollout_log_ratios"].clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return (rollout_log_ratios + (logprobs - logprobs.detach())).exp()

    def _clip(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        max_penalized = _MAX_PENALIZED_RATIO if self.loss == "grpo" else math.inf
        return torch.where(
            advantages < 0, ratio.clamp(1 - self.ratio_clip, max_penalized), ratio.clamp(max=1 + self.ratio_clip_high)
        )


def _with_rollout_ratios(batch: Batch, model: LogprobModel) -> Batch:
    """Gives each token its rollout's length and mean log-ratio, which takes a forward pass."""
    pairs = zip(model.logprobs(batch), batch.extras["sampled_logprobs"], strict=True)
    log_ratios = [current - sampled for current, sampled in pairs]
    return batch.with_extras(
        rollout_log_ratios=[np.full_like(each, each.mean()) for each in log_ratios],
        rollout_lengths=[np.full_like(each, len(each)) for each in log_ratios],
    )


def _log_ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimator, which is unbiased and never negative."""
    log_ratio = _log_ratio(reference_logprobs, logprobs)
    return log_ratio.expm1() - log_ratio
