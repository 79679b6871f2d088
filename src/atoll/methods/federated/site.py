"""A federated site's part in a round: local steps on its own data."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from torch import Tensor

from atoll.codecs.base import Codec
from atoll.core.errors import AtollError
from atoll.methods.federated.optimizer import FederatedOptimizer
from atoll.sync.reports import add_metric_sums
from atoll.sync.rounds.scheduler import RoundTask, TaskResult
from atoll.training.executors.base import ignore
from atoll.training.learner import Learner, SkippedSteps


@dataclass
class _Progress:
    task_id: int
    num_steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    metric_sums: list[float] = field(default_factory=list)


class Site:
    def __init__(self, learner: Learner) -> None:
        assert isinstance(learner.optimizer, FederatedOptimizer)
        self._learner = learner
        self._optimizer = learner.optimizer
        self._progress: _Progress | None = None
        self._skipped = SkippedSteps()

    def perform(
        self,
        task: RoundTask,
        between_steps: Callable[[], None],
        check: Callable[[], None],
        codec: Codec,
        timed: Callable[[int], AbstractContextManager[None]],
    ) -> tuple[TaskResult, Tensor]:
        """If `between_steps` raises, the next call with this task goes on from there."""
        if self._progress is None or self._progress.task_id != task.id:
            self._progress = _Progress(task.id)
            self._optimizer.begin_local_steps()
        done = self._progress
        while done.num_steps < task.local_steps:
            between_steps()
            self._take_local_step(task, done, check, timed)
        self._progress = None
        result = TaskResult(task.id, task.step, done.loss / done.num_steps, done.tokens, done.seconds, done.metric_sums)
        return result, self._optimizer.encode_change(codec)

    def _take_local_step(
        self,
        task: RoundTask,
        done: _Progress,
        check: Callable[[], None],
        timed: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        start = time.perf_counter()
        source = self._learner.source
        step = int(self._optimizer.num_local_steps) + 1
        items = source.items(step, num_islands=1)
        tokens = sum(source.costs(step, items))
        with timed(tokens):
            done.loss += self._learner.compute_gradients(step, items, ignore, check)
        self._skipped.add(self._optimizer.local_step(task.after + 1))
        if self._skipped.is_hopeless:
            raise AtollError(
                f"This site's gradient was NaN or infinite in {SkippedSteps.LIMIT} steps running. Lower --lr."
            )
        done.num_steps += 1
        done.metric_sums = add_metric_sums(done.metric_sums, self._learner.metric_sums)
        done.tokens += tokens
        done.seconds += time.perf_counter() - start
