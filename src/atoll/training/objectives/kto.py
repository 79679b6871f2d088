"""KTO (Ethayarajh et al., 2024), for single responses that are labeled as desirable or undesirable.

A response's log-ratio to the reference model is compared with an estimate of the KL divergence: the mean log-ratio of
the step's prompts, each with an unrelated response.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from atoll.models.packing import MaskedSample
from atoll.models.rows import Rows
from atoll.models.token_loss import Extras
from atoll.training.batch import Batch
from atoll.training.objectives.base import LogprobModel, Objective
from atoll.training.objectives.preference import TIE


@dataclass(frozen=True, kw_only=True)
class Kto(Objective):
    corpus_kind = "labeled"
    needs_reference_sums = True
    metric_names = ("reward_accuracy", "chosen_reward", "rejected_reward", "kl")
    num_step_totals = 2
    default_lr = 1e-6

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def reference_batches(self, batch: Batch) -> list[Batch]:
        return [batch, mismatched(batch)]

    def step_totals(self, batch: Batch, model: LogprobModel) -> Sequence[float]:
        """The sum of the mismatched samples' log-ratios, and their number."""
        samples = mismatched(batch)
        policy_sum = sum(torch.from_numpy(logprobs).sum().item() for logprobs in model.logprobs(samples))
        return policy_sum - sum(model.reference_sums(samples)), len(samples)

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        total, count = batch.step_totals
        kl = max(total / count, 0.0)
        return batch.with_sample_extras(reference_sum=model.reference_sums(batch), kl=[kl] * len(batch))

    def row_losses(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        _, margins, is_desirable = self._rewards_and_margins(logprobs, extras, rows)
        losses = torch.sigmoid(-margins)
        return torch.where(is_desirable, self.desirable_weight * losses, self.undesirable_weight * losses)

    def row_metrics(self, logprobs: Tensor, extras: Extras, rows: Rows) -> dict[str, Tensor]:
        rewards, margins, is_desirable = self._rewards_and_margins(logprobs, extras, rows)
        return {
            "reward_accuracy": (margins > TIE).float(),
            "chosen_reward": rewards.masked_fill(~is_desirable, torch.nan),
            "rejected_reward": rewards.masked_fill(is_desirable, torch.nan),
            "kl": rows.first(extras["kl"])[:, 0],
        }

    def metric_means(self, sums: Sequence[float]) -> dict[str, float]:
        means = super().metric_means(sums)
        if "chosen_reward" in means and "rejected_reward" in means:
            means["reward_margin"] = means["chosen_reward"] - means["rejected_reward"]
        return means

    def _rewards_and_margins(self, logprobs: Tensor, extras: Extras, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's reward, how far that lies on the right side of the KL estimate, and whether it is desirable."""
        rewards = self.beta * (rows.sum(logprobs) - rows.first(extras["reference_sum"]))[:, 0]
        gains = rewards - self.beta * rows.first(extras["kl"])[:, 0]
        is_desirable = rows.first(extras["is_desirable"])[:, 0] > 0
        return rewards, torch.where(is_desirable, gains, -gains), is_desirable


def mismatched(batch: Batch) -> Batch:
    """Each sample's prompt with an unrelated sample's response."""
    assert batch.read_unrelated
    samples = [_with_response(batch.read(index), batch.read_unrelated(index)) for index in range(len(batch))]
    return replace(Batch.of(samples), lora_dropout_seed=batch.lora_dropout_seed)


def _with_response(sample: MaskedSample, other: MaskedSample) -> MaskedSample:
    """It is no longer than the longer of the two, so it fits the memory and the model's context."""
    ids, loss_mask = sample
    other_ids, other_mask = other
    prompt = slice(loss_mask.argmax())
    response = slice(other_mask.argmax(), None)
    length = max(len(ids), len(other_ids))
    return (
        np.concatenate([ids[prompt], other_ids[response]])[:length],
        np.concatenate([loss_mask[prompt], other_mask[response]])[:length],
    )
