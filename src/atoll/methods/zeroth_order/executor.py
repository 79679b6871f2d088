"""Estimates the gradient from forward passes: the loss's slope along a few random directions.

The slopes stand in for the gradient, so they are all that islands exchange.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Protocol, cast

import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.core.flat_index import FlatIndex
from atoll.methods.zeroth_order.trials import TrialBatch
from atoll.sync.base import Replica
from atoll.training.batch import Batch
from atoll.training.executors.base import (
    Executor,
    ForwardExecutor,
    GradientRequest,
    ParamStore,
    PassStats,
    UpdateStats,
    ignore,
)
from atoll.training.executors.perturbation import Perturbation, direction_key
from atoll.training.job import Job
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer


class PerturbableExecutor(Protocol):
    """What the estimate needs of an executor, besides `ForwardExecutor`."""

    def perturbed_losses(
        self, trials: Sequence[tuple[Batch, Perturbation]], objective: Objective, check: Callable[[], None]
    ) -> list[float]:
        """The summed loss of each batch, with the weights perturbed for it alone. They stay as they are, to the bit."""


class PerturbableParams(Protocol):
    """What the update needs of that executor's stores."""

    replica: Replica

    def perturb(self, perturbations: Sequence[Perturbation]) -> None: ...

    def apply_deferred(self) -> None: ...


class ZerothOrderExecutor(Executor):
    def __init__(self, job: Job, inner: ForwardExecutor) -> None:
        assert job.config.zo_epsilon
        if job.objective.has_row_losses and not inner.runs_whole_rows(job.objective.samples_per_row):
            raise UserError(
                f"--optimizer zo needs each row of --objective {job.config.objective} in one forward pass, which rules "
                "out cp in --layout, and pairs on a model whose samples cannot be packed. Use --optimizer adamw."
            )
        self._inner = inner
        self._epsilon = job.config.zo_epsilon
        self._seed = job.config.seed
        self._num_directions = job.config.zo_directions
        self._slopes: Tensor | None = None

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        inner = cast(PerturbableParams, self._inner.new_params(optimizer, is_exchanged=False))
        if self._slopes is None:
            self._slopes = torch.zeros(self._num_directions, device=inner.replica.weights.device)
        return ZerothOrderParams(inner, self._slopes, self._seed, optimizer.weight_decay)

    def use(self, params: ParamStore) -> None:
        assert isinstance(params, ZerothOrderParams)
        self._inner.use(cast(ParamStore, params.inner))

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return self._inner.runs_whole_rows(samples_per_row)

    def keep_starting_weights(self, scratch: Path) -> None:
        self._inner.keep_starting_weights(scratch)

    def starting_weights(self) -> AbstractContextManager[None]:
        return self._inner.starting_weights()

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        return self._inner.forward(batch, objective, check)

    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        """The loss is the mean of both signs'."""
        inner = cast(PerturbableExecutor, self._inner)
        slopes = [0.0] * self._num_directions
        stats = PassStats()
        for direction, group in groupby(cast(Iterable[TrialBatch], batches), lambda batch: batch.trial.direction):
            sides = list(group)
            trials = [(side, Perturbation(side.trial.key, side.trial.sign * self._epsilon)) for side in sides]
            losses = inner.perturbed_losses(trials, request.objective, request.check)
            weight = request.objective.weight(sides[0].trial.loss_token_counts)
            for side, loss in zip(sides, losses, strict=True):
                slopes[direction] += side.trial.sign * loss / (2 * self._epsilon * weight)
                stats.loss += loss / 2
                stats.num_tokens += sum(side.lengths)
        assert self._slopes is not None
        self._slopes.copy_(torch.tensor(slopes))
        return stats

    def buffers(self) -> dict[str, Tensor]:
        return self._inner.buffers()

    def compile(self) -> None:
        self._inner.compile()

    def warm_up(self, batch: Batch, objective: Objective) -> None:
        self.forward(batch, objective, ignore)


class ZerothOrderParams(ParamStore):
    def __init__(self, inner: PerturbableParams, slopes: Tensor, seed: int, weight_decay: float) -> None:
        self.inner = inner
        self._seed = seed
        self._weight_decay = weight_decay
        self.replica = replace(
            inner.replica,
            gradients=slopes,
            optimizer={},
            renew_gradients=self._renew_slopes,
            custom_gradient_layout=FlatIndex({"slopes": (len(slopes),)}),
        )

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        slopes = (scale * self.replica.gradients).tolist()
        # The slopes' root mean square estimates the gradient's norm.
        grad_norm = math.hypot(*slopes) / math.sqrt(len(slopes))
        applied = slopes if math.isfinite(grad_norm) else []
        self.apply_slopes([(step, lr, applied)])
        return UpdateStats(grad_norm, {"slopes": applied})

    def apply_slopes(self, steps: Sequence[tuple[int, float, Sequence[float]]]) -> None:
        """Take these steps, each given by its number, learning rate and slopes."""
        perturbations = []
        for step, lr, slopes in steps:
            for index, slope in enumerate(slopes):
                shrink = 1 - lr * self._weight_decay if index == 0 else 1.0
                key = direction_key(self._seed, step, index)
                perturbations.append(Perturbation(key, -lr * slope / math.sqrt(len(slopes)), shrink))
        self.inner.perturb(perturbations)

    def apply_deferred(self) -> None:
        self.inner.apply_deferred()

    def _renew_slopes(self) -> None:
        self.replica.gradients.data = torch.zeros_like(self.replica.gradients)
