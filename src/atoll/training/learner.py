"""The one `Learner`: it turns a step's samples into a gradient, and commits the update."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from atoll.core import mapped
from atoll.data.corpus import Corpus
from atoll.training.batch import Batch
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats, ignore
from atoll.training.job import Job
from atoll.training.objectives.base import Objective
from atoll.training.optim.scheduled import ScheduledOptimizer
from atoll.training.optim.sgd import Sgd
from atoll.training.source import BatchSource
from atoll.training.sync_options import may_exchange

# Compiling takes about a minute and gains a few per cent.
_WORTH_COMPILING_S = 1800
_EXPERT_LOADS_EVERY = 100


class Learner:
    """Its four parts are independent choices: any objective works with any executor and any optimizer."""

    def __init__(
        self, job: Job, source: BatchSource, objective: Objective, executor: Executor, optimizer: ScheduledOptimizer
    ) -> None:
        self._job = job
        self.source = source
        self.objective = objective
        self.executor = executor
        self.optimizer = optimizer
        self.replica = optimizer.replica
        self.metrics: dict[str, Any] = {}
        """Of the last step, for its line in `metrics.jsonl`."""
        self.warming_up = True
        """Whether the next step may take far longer than those before it."""
        self._reference = executor.new_params(Sgd(), is_exchanged=False) if objective.needs_reference else None
        self._undivided_weight = 1.0
        """What the gradients have yet to be divided by."""
        self._may_compile = job.config.compile == "auto" and not (job.config.memory or job.is_online)
        if job.config.compile == "always":
            executor.compile()

    def count_router_load(self, step: int, items: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        """What a load-balancing loss needs to know of these items before backward, if the model has one.

        It takes a forward pass. The totals of a step's parts add up.
        """
        if not self.executor.has_balance_loss:
            return None
        self.executor.use(self.optimizer.params_for(step))
        return self.executor.count_router_load(self.source.batches(step, items), check)

    def compute_gradients(
        self,
        step: int,
        items: Sequence[int],
        on_ready: Callable[[str], None] = ignore,
        check: Callable[[], None] = ignore,
        router_totals: Tensor | None = None,
    ) -> float:
        """Set `replica.gradients` from these items, and return their loss. Both are divided by the whole step's weight.

        Nothing else changes, so a step can be repeated by any set of islands, or dropped halfway.
        The other arguments are as in `GradientRequest`.
        """
        start = time.perf_counter()
        params = self.optimizer.params_for(step)
        # An online step's weight is known only at its end. Until then its gradient is a sum, and none of it is ready.
        is_online = self._job.is_online
        factor = 1.0 if is_online else 1 / self._weight(step)
        request = GradientRequest(
            self.objective,
            factor,
            self.optimizer.learning_rate(step),
            router_totals,
            check,
            ignore if is_online else on_ready,
            self.source.after_micro_batch,
        )
        self.executor.use(params)
        stats = self.executor.forward_backward(self._prepared(self.source.batches(step, items), params, check), request)
        self.source.end_step(stats)
        late_weight = self._weight(step) if is_online else 1.0
        self._undivided_weight = late_weight
        if is_online and late_weight and may_exchange(self._job.config):
            # An island that is catching up repeats the update from the gradient alone.
            for (gradients,) in mapped.chunks(self.replica.gradients):
                gradients.div_(late_weight)
            self._undivided_weight = 1.0
        self.metrics = self.source.step_metrics(step, stats) | self._pass_metrics(step, stats)
        if stats.num_tokens:
            self.warming_up = False
            self._compile_if_worthwhile(step, time.perf_counter() - start)
        return factor * stats.loss / (late_weight or 1)

    @property
    def has_gradient(self) -> bool:
        """False after an online step without loss tokens, which `commit` leaves out."""
        return bool(self._undivided_weight)

    def commit(self, step: int, scale: float) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes."""
        self.source.commit(step)
        weight = self._undivided_weight
        self._undivided_weight = 1.0
        if not weight:
            return 0.0
        update = self.optimizer.step(step, scale / weight)
        self.metrics |= update.metrics
        return update.grad_norm

    def evaluate(self, corpus: Corpus, indices: Sequence[int], check: Callable[[], None] = ignore) -> list[float]:
        """The job's measure, summed over these held-out samples, for each of its runs."""
        return [self._evaluate(params, corpus, indices, check) for params in self.optimizer.evaluated_params()]

    def warm_up(self) -> None:
        """Before joining a run that is under way, do whatever would make a first step slow. Gradients may change."""
        self._may_compile = False  # All islands would wait for this one's gain.
        batch = self.source.warm_up_batch() if self.warming_up else None
        if batch:
            params = self.optimizer.params_for(1)
            self.executor.use(params)
            (prepared,) = self._prepared(iter([self.executor.warm_up_samples(batch)]), params, ignore)
            self.executor.warm_up(prepared, self.objective)
            self.warming_up = False

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a checkpoint must hold, by group and name."""
        return self.optimizer.state()

    def _weight(self, step: int) -> float:
        return self.objective.weight(self.source.loss_token_counts(step))

    def _prepared(self, batches: Iterator[Batch], params: ParamStore, check: Callable[[], None]) -> Iterator[Batch]:
        model = _LogprobModel(self.executor, params, self._reference, self.objective.temperature, check)
        return (self.objective.prepare(batch, model) for batch in batches)

    def _evaluate(self, params: ParamStore, corpus: Corpus, indices: Sequence[int], check: Callable[[], None]) -> float:
        def summed_loss(batch: Batch) -> float:
            self.executor.use(params)
            (prepared,) = self._prepared(iter([batch]), params, check)
            return self.executor.forward(prepared, self.objective, check).loss

        return self.source.evaluate(corpus, indices, summed_loss)

    def _pass_metrics(self, step: int, stats: PassStats) -> dict[str, Any]:
        metrics = stats.metrics | {
            name: total.item() / max(stats.tokens.num_tokens, 1) for name, total in stats.tokens.metrics.items()
        }
        # Rollouts are streamed between forward passes of the reference model, which the routers would count too.
        if stats.routing and not self._job.is_online:
            _, run_step = self._job.place(step)
            # Every expert's load would outweigh the rest of the log, so few steps have it.
            has_loads = run_step.bit_count() == 1 or run_step % _EXPERT_LOADS_EVERY == 0
            metrics |= stats.routing.metrics(with_loads=has_loads or run_step == self._job.runs[0].steps)
        return metrics

    def _compile_if_worthwhile(self, step: int, step_s: float) -> None:
        if self._may_compile and step > 2 and step_s * self._job.steps > _WORTH_COMPILING_S:
            self._may_compile = False
            self.warming_up = True
            self.executor.compile()


@dataclass(frozen=True)
class _LogprobModel:
    executor: Executor
    params: ParamStore
    reference: ParamStore | None
    temperature: float
    check: Callable[[], None]

    def logprobs(self, batch: Batch) -> list[np.ndarray]:
        return self.executor.logprobs(batch, self.temperature, self.check)

    def reference_logprobs(self, batch: Batch) -> list[np.ndarray]:
        assert self.reference, "an objective that asks for these must say that it `needs_reference`"
        self.executor.use(self.reference)
        try:
            return self.logprobs(replace(batch, lora_dropout_seed=None))
        finally:
            self.executor.use(self.params)


class SkippedSteps:
    """Counts the steps in a row whose gradient was NaN or infinite, for each of a job's runs."""

    LIMIT = 5

    def __init__(self, num_runs: int = 1) -> None:
        self._counts = [0] * num_runs

    def add(self, grad_norm: float, run: int = 0) -> int:
        self._counts[run] = 0 if math.isfinite(grad_norm) else self._counts[run] + 1
        return self._counts[run]

    @property
    def is_hopeless(self) -> bool:
        """A sweep goes on for as long as one of its runs does."""
        return min(self._counts) >= self.LIMIT
