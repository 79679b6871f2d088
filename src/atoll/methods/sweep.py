"""`--sweep`: several runs take their steps in turn, and share one model's memory for activations and gradients."""

from dataclasses import replace

from torch import Tensor

from atoll.config.train import TrainConfig
from atoll.sync.base import with_prefix
from atoll.training.executors.base import Executor, ParamStore, UpdateStats
from atoll.training.job import Job
from atoll.training.optim.scheduled import ScheduledOptimizer
from atoll.training.parts import TrainingParts


def configure(config: TrainConfig, parts: TrainingParts) -> TrainingParts:
    return replace(parts, optimizer=SweepOptimizer) if config.sweep else parts


class SweepOptimizer(ScheduledOptimizer):
    """Each run has its own weights and optimizer state. A step of one never waits for another's commit."""

    def __init__(self, job: Job, executor: Executor) -> None:
        first, *others = job.runs
        super().__init__(first, executor)
        self._job = job
        self._runs = [self.params, *(executor.new_params(run.optimizer) for run in others)]
        # Islands compare the other runs' weights too.
        other_weights = {f"{index}/weights": run.replica.weights for index, run in enumerate(self._runs) if index}
        self.replica = replace(self.replica, optimizer=self.replica.optimizer | other_weights, refresh=self._refresh)

    def params_for(self, step: int) -> ParamStore:
        run, _ = self._job.place(step)
        return self._runs[run]

    def evaluated_params(self) -> list[ParamStore]:
        return self._runs

    def step(self, step: int, scale: float) -> UpdateStats:
        run, run_step = self._job.place(step)
        update = self._runs[run].step(run_step, self.learning_rate(step), scale)
        return replace(update, metrics=update.metrics | {"run": list(self._job.variants)[run]})

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The first run's state is where a single run's would be."""
        others: dict[str, Tensor] = {}
        for index, run in enumerate(self._runs[1:], 1):
            others |= with_prefix(f"{index}/weights", run.named_weights())
            others |= with_prefix(f"{index}/optimizer", run.named_optimizer_state())
        return super().state() | {"sweep": others}

    def _refresh(self, with_optimizer_state: bool) -> None:
        for run in self._runs:
            run.replica.refresh(with_optimizer_state)
