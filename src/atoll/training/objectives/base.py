"""The interface of objectives."""

from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np

from atoll.config.parts import OBJECTIVES
from atoll.config.sections import ObjectiveOptions
from atoll.core.errors import UserError
from atoll.models.token_loss import TokenObjective
from atoll.training.batch import Batch


class LogprobModel(Protocol):
    """Forward passes without gradients. Each gives, for every sample, the log-probabilities of its loss tokens."""

    def logprobs(self, batch: Batch) -> list[np.ndarray]:
        """Under the weights that are being trained."""

    def reference_logprobs(self, batch: Batch) -> list[np.ndarray]:
        """Under the weights that the run began with, for an objective that `needs_reference`."""


@dataclass(frozen=True)
class Objective(TokenObjective):
    """Turns log-probabilities into a loss. A subclass overrides `token_losses`, and the rest as it needs.

    Its fields are its settings. They are sent to other ranks, so they must be plain numbers or strings.
    """

    needs_rollouts: ClassVar[bool] = False
    """Whether it reads extras that only `atoll rl` provides."""

    @classmethod
    def from_config(cls, config: ObjectiveOptions) -> Self:
        return cls()

    @property
    def needs_reference(self) -> bool:
        """Whether `prepare` asks for `reference_logprobs`, which takes a copy of the trained weights."""
        return False

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        """Add the extras that `token_losses` reads. This is the place for whatever depends on whole sequences."""
        return batch

    def weight(self, loss_token_counts: np.ndarray) -> float:
        """What the summed loss of samples with so many loss tokens is divided by. Weights of samples must add up."""
        return int(loss_token_counts.sum())


def make_objective(config: ObjectiveOptions) -> Objective:
    name = "sft" if config.objective == "auto" else config.objective
    kind = OBJECTIVES.load(name, Objective)
    if kind.needs_rollouts:
        raise UserError(f"--objective {name} learns from rollouts and their rewards. Use atoll rl.")
    return OBJECTIVES.given_instance(name, Objective) or kind.from_config(config)
