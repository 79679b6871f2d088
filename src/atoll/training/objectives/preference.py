"""What the objectives on preference pairs share: each response has a reward, and the chosen one's should be higher."""

from dataclasses import dataclass

from torch import Tensor

from atoll.models.rows import Rows
from atoll.models.token_loss import Extras
from atoll.training.objectives.base import Objective

TIE = 1e-4
"""A margin up to this is rounding, as before the first update, and does not count as correct."""


@dataclass(frozen=True)
class PairObjective(Objective):
    corpus_kind = "pairs"
    metric_names = ("reward_margin", "reward_accuracy", "chosen_reward", "rejected_reward")
    default_lr = 1e-6

    def rewards(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        """For each pair, the chosen and the rejected response's."""
        raise NotImplementedError

    def margins(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        chosen, rejected = self.rewards(logprobs, extras, rows).unbind(1)
        return chosen - rejected

    def row_metrics(self, logprobs: Tensor, extras: Extras, rows: Rows) -> dict[str, Tensor]:
        chosen, rejected = self.rewards(logprobs, extras, rows).unbind(1)
        return {
            "reward_margin": chosen - rejected,
            "reward_accuracy": (chosen - rejected > TIE).float(),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
