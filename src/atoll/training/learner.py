"""The one `Learner`: it turns a step's samples into a gradient, and commits the update."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from atoll.core import mapped
from atoll.data.corpus import Corpus
from atoll.models.token_loss import TokenTotals
from atoll.sync.base import Replica
from atoll.training.batch import Batch
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats, ignore
from atoll.training.job import Job
from atoll.training.objective_runner import ObjectiveRunner, cache_reference_sums
from atoll.training.objectives.base import Objective
from atoll.training.optim.scheduled import ScheduledOptimizer
from atoll.training.optim.sgd import Sgd
from atoll.training.reference import ReferenceCache
from atoll.training.source import BatchSource
from atoll.training.sync_options import may_exchange

# Compiling takes about a minute and gains a few per cent.
_WORTH_COMPILING_S = 1800
_EXPERT_LOADS_EVERY = 100
_MAX_STEPS_AHEAD = 64
_MAX_TOKENS_AHEAD = 2**18


class Learner:
    """Its four parts are independent choices: any objective works with any executor and any optimizer."""

    def __init__(
        self,
        job: Job,
        source: BatchSource,
        objective: Objective,
        executor: Executor,
        optimizer: ScheduledOptimizer,
        reference_cache: ReferenceCache | None = None,
    ) -> None:
        """With a `reference_cache`, the executor must have kept its starting weights."""
        self._job = job
        self.source = source
        self.objective = objective
        self.executor = executor
        self.optimizer = optimizer
        self.replica = optimizer.replica
        self.metrics: dict[str, Any] = {}
        """Of the last step, for its line in `metrics.jsonl`."""
        self.metric_sums = objective.metric_sums(TokenTotals())
        """This island's part of the last step's `Objective.metric_sums`."""
        self._reference_cache = reference_cache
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

    def objective_totals(self, step: int, items: Sequence[int], check: Callable[[], None]) -> list[float]:
        """What the objective needs to know of these items before backward. The totals of a step's parts add up."""
        if not self.objective.num_step_totals:
            return []
        runner = self._runner(self.optimizer.params_for(step), check)
        self._cache_step_reference(step, items, check)
        return runner.step_totals(self.source.batches(step, items))

    def compute_gradients(
        self,
        step: int,
        items: Sequence[int],
        on_ready: Callable[[str], None] = ignore,
        check: Callable[[], None] = ignore,
        router_totals: Tensor | None = None,
        objective_totals: Sequence[float] | None = None,
    ) -> float:
        """Set `replica.gradients` from these items, and return their loss. Both are divided by the whole step's weight.

        Nothing else changes, so a step can be repeated by any set of islands, or dropped halfway.
        Without the whole step's `objective_totals`, those of these items stand for them. The other arguments are as in
        `GradientRequest`.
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
        totals = self.objective_totals(step, items, check) if objective_totals is None else objective_totals
        runner = self._runner(params, check)
        self._cache_step_reference(step, items, check)
        first_pass = PassStats()
        batches = (runner.prepare(batch, totals, first_pass) for batch in self.source.batches(step, items))
        stats = self.executor.forward_backward(batches, request)
        stats.loss += first_pass.loss
        stats.tokens.row_metrics |= first_pass.tokens.row_metrics
        self.metric_sums = self.objective.metric_sums(stats.tokens)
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
    def whole_replica(self) -> Replica:
        """To generate with. In a pool, `replica` is only this island's stage."""
        return self.executor.whole_params(self.optimizer.params).replica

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

    def evaluate(
        self,
        corpus: Corpus,
        indices: Sequence[int],
        check: Callable[[], None] = ignore,
        metric_sums: np.ndarray | None = None,
    ) -> list[float]:
        """The job's measure, summed over these held-out samples, for each of its runs.

        Each run's `Objective.metric_sums` are added to its row of `metric_sums`.
        """
        runs = self.optimizer.evaluated_params()
        if metric_sums is None:
            metric_sums = np.zeros((len(runs), len(self.metric_sums)))
        return [
            self._evaluate(params, corpus, indices, check, sums) for params, sums in zip(runs, metric_sums, strict=True)
        ]

    def warm_up(self) -> None:
        """Before joining a run that is under way, do whatever would make a first step slow. Gradients may change."""
        self._may_compile = False  # All islands would wait for this one's gain.
        batch = self.source.warm_up_batch() if self.warming_up and not self._job.config.pool else None
        if batch:
            runner = self._runner(self.optimizer.params_for(1), ignore)
            batch = self.executor.warm_up_samples(batch)
            self._cache_reference([batch], ignore)
            self.executor.warm_up(runner.prepare(batch, runner.step_totals([batch]), PassStats()), self.objective)
            self.warming_up = False

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a checkpoint must hold, by group and name."""
        return self.optimizer.state()

    def _weight(self, step: int) -> float:
        return self.objective.weight(self.source.loss_token_counts(step))

    def _runner(self, params: ParamStore, check: Callable[[], None]) -> ObjectiveRunner:
        """It also puts `params` in use."""
        executor = self.executor
        executor.use(params)
        forward = partial(executor.forward, check=check)

        def reference_forward(batch: Batch, objective: Objective) -> PassStats:
            assert self._reference
            executor.use(self._reference)
            try:
                return forward(batch, objective)
            finally:
                executor.use(params)

        return ObjectiveRunner(
            self.objective,
            forward,
            executor.runs_whole_rows(self.objective.samples_per_row),
            self._reference_cache,
            reference_forward if self._reference else None,
        )

    def _cache_reference(
        self, batches: Iterable[Batch], check: Callable[[], None], later: Iterable[Batch] = ()
    ) -> None:
        """If that takes the starting weights, the `later` batches use them too. The gradient may be destroyed."""
        cache = self._reference_cache
        if not cache:
            return

        def missing(batches: Iterable[Batch]) -> list[Batch]:
            return cache.missing(each for batch in batches for each in self.objective.reference_batches(batch))

        needed = missing(batches)
        if needed:
            with self.executor.starting_weights():
                forward = partial(self.executor.forward, check=check)
                cache_reference_sums(cache, needed + missing(later), forward, self.objective.temperature)

    def _cache_step_reference(self, step: int, items: Sequence[int], check: Callable[[], None]) -> None:
        self._cache_reference(self.source.batches(step, items), check, self._batches_after(step))

    def _batches_after(self, step: int) -> Iterator[Batch]:
        """Sending the starting weights to a GPU can take longer than a step, so one copy serves several.

        Only an island that is alone knows its samples in advance.
        """
        source = self.source
        if self.replica.gradients.is_cpu or source.num_islands > 1:
            return
        num_tokens = 0
        for later in range(step + 1, min(step + _MAX_STEPS_AHEAD, self._job.steps) + 1):
            items = source.items(later, 1)
            num_tokens += sum(source.costs(later, items))
            if num_tokens > _MAX_TOKENS_AHEAD:
                return
            yield from source.batches(later, items)

    def _evaluate(
        self,
        params: ParamStore,
        corpus: Corpus,
        indices: Sequence[int],
        check: Callable[[], None],
        metric_sums: np.ndarray,
    ) -> float:
        def summed_loss(batch: Batch) -> float:
            runner = self._runner(params, check)
            self._cache_reference([batch], check)
            stats = runner.evaluate(batch)
            metric_sums[:] += self.objective.metric_sums(stats.tokens)
            return stats.loss

        return self.source.evaluate(corpus, indices, summed_loss)

    def _pass_metrics(self, step: int, stats: PassStats) -> dict[str, Any]:
        metrics = stats.metrics | {
            name: total.item() / max(stats.tokens.num_tokens, 1) for name, total in stats.tokens.metrics.items()
        }
        for name, sum_and_count in stats.tokens.row_metrics.items():
            if name not in self.objective.metric_names:  # The loop logs the whole fleet's means of those.
                metrics[name] = (sum_and_count[0] / sum_and_count[1]).item()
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
