"""SimPO (Meng et al., 2024): the reward is a response's mean log-probability, so there is no reference model."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from atoll.models.rows import Rows
from atoll.models.token_loss import Extras
from atoll.training.objectives.preference import PairObjective


@dataclass(frozen=True, kw_only=True)
class Simpo(PairObjective):
    beta: float = 2.0
    simpo_gamma: float = 0.5

    def rewards(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        return self.beta * rows.mean(logprobs)

    def row_losses(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        return -F.logsigmoid(self.margins(logprobs, extras, rows) - self.simpo_gamma)
