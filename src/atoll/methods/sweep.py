"""`--sweep`: several runs that take their steps in turn, in one model's memory for activations and gradients."""

from collections.abc import Callable, Sequence

from torch import Tensor

from atoll.data.corpus import Corpus
from atoll.sync.base import Replica, under
from atoll.training.job import Job
from atoll.training.learner import Backprop
from atoll.training.optim.flat import FlatOptimizer


class Sweep:
    """A `Learner` with weights and an optimiser for each run. A step of one never waits for another's commit."""

    def __init__(self, job: Job, inner: Backprop) -> None:
        self._job, self._inner, working = job, inner, inner.replica
        self._optimizers = [
            FlatOptimizer.of(run.config, working.layout, working.weights.clone(), working.gradients) for run in job.runs
        ]
        first, *others = self._optimizers
        rest = first.state | {f"{index}/weights": other.weights for index, other in enumerate(others, 1)}
        self.facts = inner.facts
        self.replica = Replica(working.layout, first.weights, working.gradients, rest, working.renew_gradients)

    @property
    def warming_up(self) -> bool:
        return self._inner.warming_up

    @property
    def reading_s(self) -> float:
        return self._inner.reading_s

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        index, own_step = self._job.place(step)
        return self._as_run(index).survey(own_step, rows, check) if self._inner.balances else None

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        index, own_step = self._job.place(step)
        return self._as_run(index).learn(own_step, rows, factor, on_ready, check, totals)

    def rehearse(self) -> None:
        self._inner.rehearse()

    def commit(self, step: int, scale: float) -> float:
        return self._optimizers[self._job.place(step)[0]].step(self._job.learning_rate(step), scale)

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        return [self._as_run(index).evaluate(corpus, rows, check)[0] for index in range(len(self._optimizers))]

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The first run's is where a single run's would be."""
        first, *others = self._optimizers
        rest: dict[str, Tensor] = {}
        for index, other in enumerate(others, 1):
            rest |= under(f"{index}/weights", self.replica.layout.views(other.weights))
            rest |= under(f"{index}/optimizer", other.named_state())
        return self._inner.state_with(first) | {"sweep": rest}

    def _as_run(self, index: int) -> Backprop:
        self._inner.replica.weights.copy_(self._optimizers[index].weights)
        return self._inner
