"""MeZO as a `Learner`. Its "gradient" is one slope for each direction, so that is all that islands exchange."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.data.corpus import Corpus
from atoll.methods.zeroth_order.trials import Trials
from atoll.sync.base import Replica
from atoll.training.executors.perturbation import Perturbation, direction_key
from atoll.training.job import Job


@dataclass(frozen=True)
class Probe:
    """Rows to score with the weights moved for a moment."""

    move: Perturbation
    rows: list[int]


class Prober(Protocol):
    """A model that can be scored and moved. The first four are as a `Learner` has them."""

    replica: Replica
    reading_s: float

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]: ...

    def state(self) -> dict[str, dict[str, Tensor]]: ...

    def probe(self, probes: Sequence[Probe], check: Callable[[], None]) -> list[float]:
        """The summed loss of each. The weights stay as they are, to the bit."""
        ...

    def move(self, moves: Sequence[Perturbation]) -> None: ...


class ZerothOrder:
    def __init__(self, job: Job, prober: Prober) -> None:
        self._job, self._prober, layout = job, prober, FlatIndex({"slopes": (job.config.zo_directions,)})
        slopes = torch.zeros(layout.size, device=prober.replica.weights.device)
        self.replica = replace(
            prober.replica, gradients=slopes, optimizer={}, renew_gradients=self._renew, update_layout=layout
        )
        self.facts: dict[str, Any] = {}
        self.warming_up, self.evaluate = True, prober.evaluate

    @property
    def reading_s(self) -> float:
        return self._prober.reading_s

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        return None

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        """`rows` are the numbers of `Trials`. The loss is the mean of both signs'."""
        config, trials = self._job.config, Trials(self._job, step)
        wanted: dict[int, dict[int, list[int]]] = {}
        for trial in map(trials.open, rows):
            for sign in trial.signs:
                wanted.setdefault(trial.direction, {}).setdefault(sign, []).extend(trial.rows)
        assert config.zo_epsilon
        slopes, total = [0.0] * config.zo_directions, 0.0
        for index, sides in wanted.items():
            key, scored = direction_key(config.seed, step, index), self._job.corpus.scored_counts[trials.groups[index]]
            probes = [Probe(Perturbation(key, sign * config.zo_epsilon), sorted(own)) for sign, own in sides.items()]
            for sign, loss in zip(sides, self._prober.probe(probes, check), strict=True):
                slopes[index] += sign * loss / (2 * config.zo_epsilon * int(scored.sum()))
                total += loss / 2
        self.replica.gradients.copy_(torch.tensor(slopes))
        self.warming_up &= not rows
        return factor * total

    def rehearse(self) -> None:
        if self.warming_up:
            self.evaluate(self._job.corpus, self._job.order.rows(1)[:1], lambda: None)

    def commit(self, step: int, scale: float) -> float:
        """The slopes' root mean square estimates the gradient's norm."""
        slopes = (scale * self.replica.gradients).tolist()
        size = math.hypot(*slopes) / math.sqrt(len(slopes))
        self.facts = {"slopes": slopes if math.isfinite(size) else []}
        self.repeat([(step, self._job.learning_rate(step), self.facts["slopes"])])
        return size

    def repeat(self, steps: Sequence[tuple[int, float, Sequence[float]]]) -> None:
        """Take these steps, each given by its number, rate and slopes."""
        config, moves = self._job.config, []
        for step, lr, slopes in steps:
            for index, slope in enumerate(slopes):
                key, shrink = direction_key(config.seed, step, index), 1 - lr * config.weight_decay * (index == 0)
                moves.append(Perturbation(key, -lr * slope / math.sqrt(len(slopes)), shrink))
        self._prober.move(moves)

    def state(self) -> dict[str, dict[str, Tensor]]:
        return self._prober.state() | {"optimizer": {}}

    def _renew(self) -> None:
        self.replica.gradients.data = torch.zeros_like(self.replica.gradients)
