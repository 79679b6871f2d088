"""A federated site's two sets of weights: the global model, and the copy that it trains on its own data."""

from dataclasses import replace

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.config.parts import OPTIMIZERS
from atoll.core import mapped
from atoll.training.executors.base import Executor, ParamStore, UpdateStats
from atoll.training.job import Job
from atoll.training.optim.base import Optimizer
from atoll.training.optim.scheduled import ScheduledOptimizer
from atoll.training.state import PRIVATE_GROUP
from atoll.training.sync_options import wanted_sync


class FederatedOptimizer(ScheduledOptimizer):
    """The run's steps are rounds, which update the global model. Their gradient is the sites' mean change, negated."""

    def __init__(self, job: Job, executor: Executor) -> None:
        settings = wanted_sync(job.config)
        assert settings
        self._job = job
        self._executor = executor
        self._server_lr = settings.outer_lr
        self._local = executor.new_params(job.optimizer, is_exchanged=False)
        self.params = executor.new_params(OPTIMIZERS.load(settings.outer_optimizer, Optimizer)())  # type: ignore[type-abstract]
        self.replica = replace(self.params.replica, refresh=self._refresh)
        self.num_local_steps = torch.zeros((), dtype=torch.int64)
        self._start = torch.empty_like(self.replica.gradients)
        """The global weights at which the present local steps began."""
        self._error = torch.zeros_like(self._start) if settings.feedback == "plain" else None
        """What the codec has missed of this site's changes."""

    def params_for(self, step: int) -> ParamStore:
        return self._local

    def begin_local_steps(self) -> None:
        self.params.replica.refresh(False)
        mapped.copy(self._start, self.replica.weights)
        mapped.copy(self._local.replica.weights, self._start)

    def local_step(self, round_number: int) -> float:
        """Update the local weights, and return the gradient's norm."""
        self.num_local_steps += 1
        return self._local.step(int(self.num_local_steps), self.learning_rate(round_number), 1.0).grad_norm

    def encode_change(self, codec: Codec) -> Tensor:
        """The way back from the local weights to where they began."""
        self._local.replica.refresh(False)
        # Between two local steps, the gradients' memory is free.
        change = self.replica.gradients
        torch.sub(self._start, self._local.replica.weights.to(change.device), out=change)
        if self._error is None:
            return codec.encode(change)
        payload = codec.encode(self._error.add_(change))
        codec.decode([payload]).add_to(self._error, [-1.0])
        return payload

    def step(self, step: int, scale: float) -> UpdateStats:
        # Only the sites' reports tell how many tokens a round has had.
        return replace(self.params.step(step, self._server_lr, scale), metrics={"tokens": None})

    def state(self) -> dict[str, dict[str, Tensor]]:
        private = self._local.named_optimizer_state() | {"position": self.num_local_steps}
        if self._error is not None:
            private["error"] = self._error
        return super().state() | {PRIVATE_GROUP: private}

    def _refresh(self, with_optimizer_state: bool) -> None:
        if with_optimizer_state:
            self._local.replica.refresh(True)
        self.params.replica.refresh(with_optimizer_state)
