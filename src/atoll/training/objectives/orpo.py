"""ORPO (Hong et al., 2024): the chosen response's cross-entropy, plus a penalty on the two responses' odds ratio."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from atoll.models.rows import Rows
from atoll.models.token_loss import Extras
from atoll.training.objectives.preference import PairObjective

_MAX_MEAN_LOGPROB = -1e-7
"""A response that is certain in fp32 would have infinite odds."""


@dataclass(frozen=True, kw_only=True)
class Orpo(PairObjective):
    default_lr = 8e-6

    beta: float = 0.1

    def rewards(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        return self.beta * rows.mean(logprobs)

    def row_losses(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        means = rows.mean(logprobs)
        log_odds = means - (-means.clamp(max=_MAX_MEAN_LOGPROB).expm1()).log()
        return -means[:, 0] - self.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
