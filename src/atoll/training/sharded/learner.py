"""The `Learner` of a sharded island, or its `Prober`, on its first process."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
from torch import Tensor

from atoll.core import mapped
from atoll.data.corpus import Corpus
from atoll.models.masks import masks_key
from atoll.parallel.arrangement import Arrangement
from atoll.parallel.mesh import data_index
from atoll.parallel.pipeline.executor import Rows
from atoll.training.job import Job
from atoll.training.learner import worth_compiling
from atoll.training.optimizers import named_state, norm
from atoll.training.sharded import orders
from atoll.training.sharded.dealing import deal, wanted_batches
from atoll.training.sharded.mirror import Mirror
from atoll.training.sharded.worker import Worker
from atoll.training.sharded.world import World
from atoll.training.zo.direction import Move
from atoll.training.zo.learner import Probe

_FILLER = Rows([[(np.zeros(2, np.uint32), np.ones(2, bool))]], None, counts=False)


class Sharded:
    def __init__(
        self, job: Job, world: World, worker: Worker, mirror: Mirror, arrangement: Arrangement, micro_tokens: int
    ) -> None:
        self._job, self._world, self._worker, self._mirror = job, world, worker, mirror
        self._arrangement, self._micro_tokens, self.replica = arrangement, micro_tokens, mirror.replica
        self.warming_up, self.reading_s, self._norm = True, 0.0, 0.0
        self.facts: dict[str, float] = {}
        self._may_compile, self._compiles = job.config.compile == "auto", job.config.compile == "always"

    def learn(
        self, step: int, rows: Sequence[int], factor: float, on_ready: Callable[[str], None], check: Callable[[], None]
    ) -> float:
        check()  # The processes cannot break off a pass together.
        if not rows:
            mapped.copy(self.replica.gradients, self.replica.gradients.new_zeros(()))
            return 0.0
        start, outcomes = time.perf_counter(), self._compute(self._job.corpus, rows, step, factor)
        self._norm, self.warming_up = math.sqrt(sum(outcome.squares for outcome in outcomes)), False
        self.facts = {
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
            self._world.tell_all(order := orders.Update(self._job.learning_rate(step), scale, self._norm))
            self._worker.update(order)
        mirror.outdate()
        return scale * self._norm

    def probe(self, probes: Sequence[Probe], check: Callable[[], None]) -> list[float]:
        check()
        return [sum(o.loss for o in self._compute(self._job.corpus, p.rows, 0, None, p.move)) for p in probes]

    def move(self, moves: Sequence[Move]) -> None:
        self._mirror.write_back()
        with self._world.at_work():
            self._world.tell_all(orders.Moves(list(moves)))
            self._worker.move(moves)
        self._mirror.outdate()

    def evaluate(self, corpus: Corpus, rows: Sequence[int]) -> list[float]:
        groups = (rows[start : start + 256] for start in range(0, len(rows), 256))
        return [sum(outcome.loss for group in groups for outcome in self._compute(corpus, group, 0, None))]

    def state(self) -> dict[str, dict[str, Tensor]]:
        replica = self.replica
        weights = replica.layout.views(replica.weights) | self._worker.buffers
        return {"weights": weights, "optimizer": named_state(replica.layout, replica.optimizer)}

    def _compute(
        self, corpus: Corpus, rows: Sequence[int], step: int, factor: float | None, move: Move | None = None
    ) -> list[orders.Outcome]:
        world, degrees, start = self._world, self._arrangement.degrees, time.perf_counter()
        dealt = self._deal(corpus, rows, step, factor is not None)
        self.reading_s += time.perf_counter() - start
        each = [orders.Compute([*map(orders.Batch.of, batches)], factor, self._compiles, move) for batches in dealt]
        self._compiles = False
        self._mirror.write_back()
        with world.at_work():
            for rank in world.others:
                world.tell(rank, each[data_index(degrees, rank)])
            return [self._worker.compute(each[0]), *(world.hear(rank, orders.Outcome) for rank in world.others)]

    def _deal(self, corpus: Corpus, rows: Sequence[int], step: int, trains: bool) -> list[list[Rows]]:
        config, arrangement, degrees = self._job.config, self._arrangement, self._arrangement.degrees
        drops = trains and arrangement.traits.random
        dealt = deal(
            rows,
            corpus.lengths[list(rows)].tolist(),
            degrees.dp * degrees.fsdp,
            self._micro_tokens if arrangement.traits.packed and not drops else None,
            wanted_batches(degrees, config.micro_batches),
            arrangement.overlap == "halves",
        )

        def fetch(halves: list[list[int]]) -> Rows:
            masks = masks_key(config.seed, step, halves[0][0]) if drops else None
            return Rows([[corpus[row] for row in half] for half in halves], masks, counts=True)

        return [[fetch(halves) if halves else _FILLER for halves in batches] for batches in dealt]
