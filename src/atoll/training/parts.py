"""The parts of a training run that a published method may replace, and their defaults."""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from atoll.codecs.base import Codec
from atoll.config.train import TrainConfig
from atoll.sync.rounds.scheduler import RoundTask, TaskResult
from atoll.training.elastic.replay import Replay
from atoll.training.executors.base import Executor, ForwardExecutor
from atoll.training.executors.offloaded import OffloadedExecutor
from atoll.training.held_out_metrics import MakeGenerator
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.planner import OffloadPlan
from atoll.training.optim.scheduled import ScheduledOptimizer
from atoll.training.source import BatchSource
from atoll.training.state import TrainState


class LocalTrainer(Protocol):
    """Does the tasks of a round scheduler that asks for local steps, and not for the gradients of given samples."""

    def perform(
        self,
        task: RoundTask,
        between_steps: Callable[[], None],
        check: Callable[[], None],
        codec: Codec,
        timed: Callable[[int], AbstractContextManager[None]],
    ) -> tuple[TaskResult, Tensor]:
        """`timed` is given each step's tokens, and encloses its passes. The payload is in that `codec`."""


def _backpropagation(job: Job, executor: ForwardExecutor) -> Executor:
    assert isinstance(executor, Executor)
    return executor


@dataclass(frozen=True)
class TrainingParts:
    """Each field makes or adjusts one part."""

    tune_job: Callable[[Job], Job] = lambda job: job
    """Fills in options before the run is created, on the island that starts it."""
    source: Callable[[Job], BatchSource] = BatchSource
    offloaded_executor: Callable[[Job, OffloadPlan, Path], Any] = OffloadedExecutor
    """It makes a `ForwardExecutor` that can `describe` itself."""
    gradient_estimator: Callable[[Job, ForwardExecutor], Executor] = _backpropagation
    optimizer: Callable[[Job, Executor], ScheduledOptimizer] = ScheduledOptimizer
    local_trainer: Callable[[Learner], LocalTrainer] | None = None
    replay: Callable[[TrainState], Replay] = Replay
    generator: MakeGenerator | None = None
    """Makes the completions that `--metric` scores."""


def training_parts(config: TrainConfig) -> TrainingParts:
    """The defaults, as changed by the `configure(config, parts)` of every module in `methods/` that has one."""
    parts = TrainingParts()
    for found in pkgutil.iter_modules([str(Path(__file__).parents[1] / "methods")]):
        method = importlib.import_module(f"atoll.methods.{found.name}")
        if hasattr(method, "configure"):
            parts = method.configure(config, parts)
    return parts
