"""Runs the forward passes that an objective asks for before its loss. Training and `atoll eval` share it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from atoll.models.token_loss import ROW_GRADIENT, TokenLoss, extras_on
from atoll.training.batch import Batch
from atoll.training.executors.base import Forward, PassStats, logprobs_by
from atoll.training.objectives.base import Objective
from atoll.training.reference import ReferenceCache

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ObjectiveRunner:
    """It is the `LogprobModel` that the objective is given."""

    objective: Objective
    forward: Forward
    runs_whole_rows: bool
    """Whether the model's head sees all of a row's tokens at once. If not, a row's loss takes two forward passes."""
    reference_cache: ReferenceCache | None = None
    reference_forward: Forward | None = None

    def logprobs(self, batch: Batch) -> list[np.ndarray]:
        return logprobs_by(self.forward, batch, self.objective.temperature)

    def reference_logprobs(self, batch: Batch) -> list[np.ndarray]:
        assert self.reference_forward, "an objective that asks for these must say that it `needs_reference`"
        return logprobs_by(self.reference_forward, replace(batch, lora_dropout_seed=None), self.objective.temperature)

    def reference_sums(self, batch: Batch) -> list[float]:
        assert self.reference_cache, "an objective that asks for these must set `needs_reference_sums`"
        return self.reference_cache.sums(batch)

    def step_totals(self, batches: Iterable[Batch]) -> list[float]:
        totals = np.zeros(self.objective.num_step_totals)
        for batch in batches if len(totals) else ():
            totals += self.objective.step_totals(batch, self)
        return totals.tolist()

    def prepare(self, batch: Batch, step_totals: Sequence[float], first_pass: PassStats) -> Batch:
        """The batch as `forward_backward` takes it. A loss that is computed here is added to `first_pass`."""
        batch = self.objective.prepare(replace(batch, step_totals=step_totals), self)
        if not self._takes_two_passes:
            return batch
        gradient = self._row_losses_on_host(batch, first_pass)
        return batch.with_extras(**{ROW_GRADIENT: np.split(gradient, np.cumsum(batch.loss_token_counts)[:-1])})

    def evaluate(self, batch: Batch) -> PassStats:
        """The batch stands for a whole step."""
        batch = self.objective.prepare(replace(batch, step_totals=self.step_totals([batch])), self)
        if not self._takes_two_passes:
            return self.forward(batch, self.objective)
        stats = PassStats()
        self._row_losses_on_host(batch, stats)
        return stats

    @property
    def _takes_two_passes(self) -> bool:
        return self.objective.has_row_losses and not self.runs_whole_rows

    def _row_losses_on_host(self, batch: Batch, stats: PassStats) -> np.ndarray:
        """Returns their gradient for each loss token's log-probability."""
        logprobs = torch.from_numpy(np.concatenate(self.logprobs(batch)))
        extras = extras_on(_CPU, batch.extras_of(range(len(batch))))
        token_loss = TokenLoss(self.objective, extras, stats.tokens, batch.loss_token_counts)
        losses, gradient = token_loss(logprobs, slice(None), 1.0)
        assert gradient is not None
        stats.loss += losses.sum().item()
        return gradient.numpy()


def cache_reference_sums(
    cache: ReferenceCache, missing: Iterable[Batch], reference_forward: Forward, temperature: float
) -> None:
    def logprobs(batch: Batch) -> list[np.ndarray]:
        return logprobs_by(reference_forward, replace(batch, lora_dropout_seed=None), temperature)

    for batch in missing:
        cache.add(batch, logprobs)
