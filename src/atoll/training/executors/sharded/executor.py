"""The `Learner` of a sharded island, or its `Prober`, on its first process."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.errors import StopOverdue
from atoll.data.corpus import Corpus
from atoll.methods.zeroth_order.executor import Probe
from atoll.parallel.degrees import Degrees
from atoll.parallel.mesh import data_index
from atoll.training.balance_loss import routing_facts, weight_of
from atoll.training.executors.perturbation import Perturbation
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.params import ShardedParams
from atoll.training.executors.sharded.sharder import ExpertReplicator, MicroBatchSharder
from atoll.training.executors.sharded.worker import RankWorker
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.learner import worth_compiling
from atoll.training.optim.flat import named_state, norm


class ShardedExecutor:
    def __init__(
        self,
        job: Job,
        world: World,
        worker: RankWorker,
        mirror: ShardedParams,
        dealer: MicroBatchSharder,
        lender: ExpertReplicator,
    ) -> None:
        self._job, self._world, self._worker, self._mirror = job, world, worker, mirror
        self._dealer, self._lender, self.replica = dealer, lender, mirror.replica
        self._degrees = Degrees.parse(job.config.layout)
        self.warming_up, self.reading_s, self._norm = True, 0.0, 0.0
        self.facts: dict[str, Any] = {}
        self._may_compile, self._compiles = job.config.compile == "auto", job.config.compile == "always"

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        if not (self._worker.routing and self._worker.routing.factor):
            return None
        check()
        return self._survey(step, rows, commands.RouterInputs(self._hot(rows)))

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        check()  # Only a stop ends a pass early, since the processes cannot compute again after that.
        self.facts = {}
        if not rows:
            mapped.copy(self.replica.gradients, self.replica.gradients.new_zeros(()))
            if totals is not None and (routing := self._worker.routing):
                routing.start(totals=totals)
                self.facts = routing_facts(self._job, routing, step)
            return 0.0
        start, outcomes = time.perf_counter(), self._learn(step, rows, factor, totals)
        self._norm, self.warming_up = math.sqrt(sum(outcome.squares for outcome in outcomes)), False
        self.facts |= {
            "idle_share": round(1 - fmean(o.seconds - o.waited_s for o in outcomes) / (time.perf_counter() - start), 4),
            "peak_activations": max(outcome.peak for outcome in outcomes),
            "bytes_within_machines": sum(outcome.bytes_within for outcome in outcomes),
            "bytes_between_machines": sum(outcome.bytes_between for outcome in outcomes),
        }
        if self._may_compile and worth_compiling(self._job, step, time.perf_counter() - start):
            self._may_compile, self._compiles, self.warming_up = False, True, True
        if self._mirror.has_gradients:
            check()
            self._mirror.gather("gradients", self.replica.gradients)
        return factor * sum(outcome.loss for outcome in outcomes)

    def rehearse(self) -> None:
        self._may_compile = False
        if self.warming_up:
            self.learn(1, self._job.order.rows(1)[:1], 1.0, lambda _: None, lambda: None)

    def commit(self, step: int, scale: float) -> float:
        mirror, gradients = self._mirror, self.replica.gradients
        mirror.write_back()
        if mirror.has_gradients:
            self._norm = norm(gradients)
            mirror.scatter("gradients", self.replica.layout.views(gradients))
        with self._world.at_work():
            self._world.tell_all(order := commands.ApplyUpdate(self._job.learning_rate(step), scale, self._norm))
            self._worker.update(order)
        mirror.outdate()
        return scale * self._norm

    def probe(self, probes: Sequence[Probe], check: Callable[[], None]) -> list[float]:
        check()
        return [self._loss(self._job.corpus, probe.rows, probe.move) for probe in probes]

    def move(self, moves: Sequence[Perturbation]) -> None:
        self._mirror.write_back()
        with self._world.at_work():
            self._world.tell_all(commands.Perturb(list(moves)))
            self._worker.move(moves)
        self._mirror.outdate()

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        check()
        groups = (rows[start : start + 256] for start in range(0, len(rows), 256))
        return [sum(self._loss(corpus, group) for group in groups)]

    def state(self) -> dict[str, dict[str, Tensor]]:
        replica = self.replica
        weights = replica.layout.views(replica.weights) | self._worker.buffers
        return {"weights": weights, "optimizer": named_state(replica.layout, replica.optimizer)}

    def _learn(
        self, step: int, rows: Sequence[int], factor: float, totals: Tensor | None
    ) -> list[commands.ComputeResult]:
        job, routing, degrees = self._job, self._worker.routing, self._degrees
        dealt = self._deal(job.corpus, rows, step, trains=True)
        if not routing:
            return self._compute([commands.Compute(batches, factor) for batches in dealt])
        hot, weight = self._hot(rows), weight_of(job, rows, factor, totals)
        if totals is None and routing.factor and degrees.pp * len(dealt[0]) > 1:
            totals = self._survey(step, rows, commands.RouterInputs(hot, keeps_copies=True))
        routes = commands.RouterInputs(hot, weight, None if totals is None else totals.tolist())
        outcomes = self._compute([commands.Compute(batches, factor, routes=routes) for batches in dealt])
        self._lender.forecast.add(routing.loads, routing.num_tokens)
        self.facts |= routing_facts(job, routing, step)
        if degrees.ep > 1:
            self.facts["copied_experts"] = sum(map(len, hot.values()))
        return outcomes

    def _survey(self, step: int, rows: Sequence[int], routes: commands.RouterInputs) -> Tensor:
        routing = self._worker.routing
        assert routing
        if not rows:
            return torch.zeros_like(routing.settle())
        self._compute(
            [commands.Compute(b, None, routes=routes) for b in self._deal(self._job.corpus, rows, step, True)]
        )
        return routing.settle()

    def _hot(self, rows: Sequence[int]) -> dict[int, list[int]]:
        return self._lender.hot(int(self._job.corpus.lengths[list(rows)].sum()))

    def _loss(self, corpus: Corpus, rows: Sequence[int], move: Perturbation | None = None) -> float:
        each = [commands.Compute(batches, None, move) for batches in self._deal(corpus, rows, 0, trains=False)]
        return sum(outcome.loss for outcome in self._compute(each))

    def _compute(self, each: list[commands.Compute]) -> list[commands.ComputeResult]:
        """An order for each group."""
        world = self._world
        for order in each:
            order.compiles = self._compiles
        self._compiles = False
        self._mirror.write_back()
        with world.at_work():
            for rank in world.others:
                world.tell(rank, each[data_index(self._degrees, rank)])
            outcomes = [
                self._worker.compute(each[0]),
                *(world.hear(rank, commands.ComputeResult) for rank in world.others),
            ]
        if outcomes[0].is_dropped:
            raise StopOverdue
        return outcomes

    def _deal(
        self, corpus: Corpus, rows: Sequence[int], step: int, trains: bool
    ) -> list[list[commands.EncodedMicroBatch]]:
        start = time.perf_counter()
        dealt = self._dealer.deal(corpus, rows, step, trains)
        self.reading_s += time.perf_counter() - start
        return [[*map(commands.EncodedMicroBatch.of, batches)] for batches in dealt]
