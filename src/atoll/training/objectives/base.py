"""The interface of objectives."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Protocol, Self

import numpy as np

from atoll.config.parts import OBJECTIVES
from atoll.config.sections import ObjectiveOptions
from atoll.core.errors import UserError
from atoll.data.corpus import CorpusKind
from atoll.models.token_loss import TokenObjective, TokenTotals
from atoll.training.batch import Batch

PREFERENCE_SETTINGS = ("beta", "simpo_gamma", "desirable_weight", "undesirable_weight")
"""The options that set an objective's field of the same name."""


class LogprobModel(Protocol):
    """Forward passes without gradients. Each gives, for every sample, the log-probabilities of its loss tokens."""

    def logprobs(self, batch: Batch) -> list[np.ndarray]:
        """Under the weights that are being trained."""

    def reference_logprobs(self, batch: Batch) -> list[np.ndarray]:
        """Under the weights that the run began with, for an objective that `needs_reference`."""

    def reference_sums(self, batch: Batch) -> list[float]:
        """Only each sample's sum of those, for an objective that `needs_reference_sums`. They are cached."""


@dataclass(frozen=True)
class Objective(TokenObjective):
    """Turns log-probabilities into a loss. A subclass overrides `token_losses` or `row_losses`, and more as it needs.

    Its fields are its settings. They are sent to other ranks, so they must be plain numbers or strings.
    """

    needs_rollouts: ClassVar[bool] = False
    """Whether it reads extras that only `atoll rl` provides."""
    corpus_kind: ClassVar[CorpusKind] = "samples"
    """What the data's rows are read as. Labeled rows come with the extra `is_desirable`."""
    needs_reference_sums: ClassVar[bool] = False
    """Whether it asks for `reference_sums`. Unlike `needs_reference`, that keeps no copy of the weights in memory."""
    metric_names: ClassVar[tuple[str, ...]] = ()
    """The `row_metrics` that are averaged over all islands, and over the held-out rows too."""
    num_step_totals: ClassVar[int] = 0
    """The length of `step_totals`."""
    default_lr: ClassVar[float | None] = None
    """For full fine-tuning, if it differs from that of sft. With LoRA it is ten times as high."""

    @classmethod
    def from_config(cls, config: ObjectiveOptions) -> Self:
        names = [field.name for field in fields(cls) if field.name in PREFERENCE_SETTINGS]
        given = {name: getattr(config, name, None) for name in names}
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def needs_reference(self) -> bool:
        """Whether `prepare` asks for `reference_logprobs`, which takes a copy of the trained weights."""
        return False

    @property
    def samples_per_row(self) -> int:
        return 2 if self.corpus_kind == "pairs" else 1

    def reference_batches(self, batch: Batch) -> list[Batch]:
        """All the batches whose `reference_sums` it asks for when it is given this one."""
        return [batch]

    def step_totals(self, batch: Batch, model: LogprobModel) -> Sequence[float]:
        """Numbers whose sums over the whole step, on all islands, `prepare` finds in `batch.step_totals`."""
        return ()

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        """Add the extras that the loss reads."""
        return batch

    def weight(self, loss_token_counts: np.ndarray) -> float:
        """What the summed loss of samples with so many loss tokens is divided by. Weights of rows must add up."""
        if self.has_row_losses:
            return len(loss_token_counts) // self.samples_per_row
        return int(loss_token_counts.sum())

    def metric_sums(self, totals: TokenTotals) -> list[float]:
        """For each of `metric_names`, its sum and its number of rows. They add up over batches and islands."""
        found = totals.row_metrics
        return [
            value for name in self.metric_names for value in (found[name].tolist() if name in found else (0.0, 0.0))
        ]

    def metric_means(self, sums: Sequence[float]) -> dict[str, float]:
        """From added `metric_sums`. A metric that no row had is left out."""
        named = zip(self.metric_names, sums[::2], sums[1::2], strict=False)
        # Gradient coding adds up counts with factors that cancel only up to rounding.
        return {name: total / count for name, total, count in named if count > 0.5}


def make_objective(config: ObjectiveOptions) -> Objective:
    name = "sft" if config.objective == "auto" else config.objective
    kind = OBJECTIVES.load(name, Objective)
    if kind.needs_rollouts:
        raise UserError(f"--objective {name} learns from rollouts and their rewards. Use atoll rl.")
    return OBJECTIVES.given_instance(name, Objective) or kind.from_config(config)
