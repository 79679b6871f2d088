"""A federated run's island: it holds the common model like every other, and trains a copy on data of its own."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.core.errors import AtollError
from atoll.data.corpus import Corpus
from atoll.sync.base import Replica
from atoll.sync.presets import SyncSettings
from atoll.sync.rounds.scheduler import RoundTask, TaskResult
from atoll.training.job import Job
from atoll.training.learner import MAX_SKIPS, Backprop
from atoll.training.optim.flat import FlatOptimizer

PRIVATE = "site"
"""The group of a checkpoint that follows from this site's data alone. It stays in this site's folder."""


@dataclass
class _Progress:
    task: int
    num_steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0


class Site:
    """A `Learner` whose steps are the run's rounds. Its gradient is the way back from where the sites have gone."""

    def __init__(self, job: Job, inner: Backprop, choice: SyncSettings) -> None:
        self._job, self._inner, self._outer_lr, layout = job, inner, choice.outer_lr, inner.replica.layout
        common, self._start = inner.replica.weights.clone(), torch.empty_like(inner.replica.weights)
        # Between two local steps, the gradients' memory is free for a round's.
        self._outer = FlatOptimizer(layout, common, inner.replica.gradients, choice.outer_optimizer, 0.0, 0.0)
        self.facts = inner.facts
        self.replica = Replica(layout, common, inner.replica.gradients, self._outer.state)
        self._position = torch.zeros((), dtype=torch.int64)
        """How many local steps this site has taken."""
        self._error = torch.zeros_like(common) if choice.feedback == "plain" else None
        """What the codec has missed of this site's changes."""
        self._progress, self._num_skips = _Progress(-1), 0

    @property
    def warming_up(self) -> bool:
        return self._inner.warming_up

    @property
    def reading_s(self) -> float:
        return self._inner.reading_s

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        return None  # Sites have no rows in common.

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        return self._inner.learn(step, rows, factor, on_ready, check)

    def perform(
        self,
        task: RoundTask,
        between_steps: Callable[[], None],
        check: Callable[[], None],
        codec: Codec,
        timed: Callable[[int], AbstractContextManager[None]],
    ) -> tuple[TaskResult, Tensor]:
        """If `between_steps` raises, the next call with this task goes on from there. `check` is as in `learn`."""
        corpus, local = self._job.corpus, self._inner.replica.weights
        if (done := self._progress).task != task.id:
            self._progress = done = _Progress(task.id)
            local.copy_(self._start.copy_(self.replica.weights))
        while done.num_steps < task.local_steps:
            between_steps()
            start, rows = time.perf_counter(), self._job.order.rows(position := int(self._position) + 1)
            with timed(tokens := int(corpus.lengths[rows].sum())):
                done.loss += self.learn(position, rows, 1 / int(corpus.scored_counts[rows].sum()), _ignore, check)
            self._num_skips = 0 if math.isfinite(self._inner.commit(task.after + 1, 1.0)) else self._num_skips + 1
            if self._num_skips >= MAX_SKIPS:
                raise AtollError(f"This site's gradient was NaN or infinite in {MAX_SKIPS} steps running. Lower --lr.")
            self._position.add_(1)
            done.num_steps, done.tokens = done.num_steps + 1, done.tokens + tokens
            done.seconds += time.perf_counter() - start
        self._progress = _Progress(-1)
        result = TaskResult(task.id, task.step, done.loss / done.num_steps, done.tokens, done.seconds)
        change = torch.sub(self._start, local, out=self.replica.gradients)
        if self._error is None:
            return result, codec.encode(change)
        payload = codec.encode(self._error.add_(change))
        codec.decode([payload]).add_to(self._error, [-1.0])
        return result, payload

    def give_up(self) -> None:
        """The epoch has ended, and the task with it."""
        self._progress = _Progress(-1)

    def rehearse(self) -> None:
        self._inner.rehearse()

    def commit(self, step: int, scale: float) -> float:
        return self._outer.step(self._outer_lr, scale)

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        local, kept = self._inner.replica.weights, self.replica.gradients
        kept.copy_(local)
        local.copy_(self.replica.weights)
        try:
            return self._inner.evaluate(corpus, rows, check)
        finally:
            local.copy_(kept)

    def state(self) -> dict[str, dict[str, Tensor]]:
        own = self._inner.state()["optimizer"] | {"position": self._position}
        own |= {} if self._error is None else {"error": self._error}
        return self._inner.state_with(self._outer) | {PRIVATE: own}


def _ignore(*_: object) -> None:
    pass
