"""An optimizer bound to the weights that it trains and to its learning rate schedule."""

from torch import Tensor

from atoll.training.executors.base import Executor, ParamStore, UpdateStats
from atoll.training.job import Job


class ScheduledOptimizer:
    """Trains one set of weights. A sweep and a federated site extend it to several."""

    def __init__(self, job: Job, executor: Executor) -> None:
        self._job = job
        self._executor = executor
        self.params = executor.new_params(job.optimizer)
        self.replica = self.params.replica
        """What the island keeps equal with the other islands."""

    def params_for(self, step: int) -> ParamStore:
        """The weights at which that step's gradient is computed."""
        return self.params

    def evaluated_params(self) -> list[ParamStore]:
        """The weights of each of the job's runs."""
        return [self.params]

    def learning_rate(self, step: int) -> float:
        return self._job.learning_rate(step)

    def step(self, step: int, scale: float) -> UpdateStats:
        return self.params.step(step, self.learning_rate(step), scale)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a checkpoint must hold, by group and name."""
        weights = self.params.named_weights() | self._executor.buffers()
        return {"weights": weights, "optimizer": self.params.named_optimizer_state()}
