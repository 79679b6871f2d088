"""Direct preference optimization (Rafailov et al., 2023)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from atoll.models.rows import Rows
from atoll.models.token_loss import Extras
from atoll.training.batch import Batch
from atoll.training.objectives.base import LogprobModel
from atoll.training.objectives.preference import PairObjective


@dataclass(frozen=True, kw_only=True)
class Dpo(PairObjective):
    needs_reference_sums = True

    beta: float = 0.1

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        return batch.with_sample_extras(reference_sum=model.reference_sums(batch))

    def rewards(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        return self.beta * (rows.sum(logprobs) - rows.first(extras["reference_sum"]))

    def row_losses(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        return -F.logsigmoid(self.margins(logprobs, extras, rows))
