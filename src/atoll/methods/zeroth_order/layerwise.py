"""ZO2: one visit of each block serves the last step's update and both of this step's perturbations.

The model computes on a perturbed copy of one block, so the weights themselves are never perturbed and put back.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from atoll.core.staging import Staging
from atoll.data.corpus import Corpus
from atoll.methods.zeroth_order.executor import Probe
from atoll.parallel.offload import forward
from atoll.parallel.offload.prefetcher import Prefetcher
from atoll.parallel.offload.units import OffloadUnit, ParamSpan, WeightSlots
from atoll.sync.base import Replica
from atoll.training.executors.layerwise import LayerwiseModel
from atoll.training.executors.perturbation import Direction, Perturbation
from atoll.training.job import Job
from atoll.training.memory.planner import OffloadPlan

_MOVES_AT_ONCE = 16
"""Each has a pool in memory."""
_RUN_VALUES = 2**18
"""So many weights take all those moves while they are in the cache."""


class OnePass:
    """A `Prober` of one process."""

    def __init__(self, job: Job, plan: OffloadPlan, scratch: Path) -> None:
        tiers, units, self._device = plan.tiers, plan.units, plan.outline.kernels.device
        self._corpus, self._bench, self.reading_s = job.corpus, WeightSlots(units, 1, self._device), 0.0
        self._loaded = LayerwiseModel(plan, scratch, self._bench)
        self._stored, self.describe = self._loaded.stored, self._loaded.describe
        self.replica = Replica(units.layout, self._stored.weights, torch.empty(0), {}, refresh=self._settle)
        self._staging, self._direction = Staging(self._stored.weights.device), lru_cache(2)(Direction)
        is_at_hand = tiers.weights == tiers.frozen == "device"
        self._prefetcher = (
            None if is_at_hand else Prefetcher(self._stored, WeightSlots(units, tiers.slots, self._device))
        )
        if job.config.compile == "always":
            plan.outline.kernels.try_compiling()

    def probe(self, probes: Sequence[Probe], check: Callable[[], None]) -> list[float]:
        loaded, totals = self._loaded, [0.0] * len(probes)
        for rounds in zip_longest(*(loaded.rounds(self._corpus, probe.rows) for probe in probes)):
            active, asked = [index for index, passes in enumerate(rounds) if passes], time.perf_counter()
            variants = [[loaded.pack(self._corpus, batch) for batch in rounds[index]] for index in active]
            self.reading_s += time.perf_counter() - asked
            visit = partial(self._visit, [probes[index].move for index in active])
            for index, loss in zip(active, forward.losses(loaded.window, visit, variants, check), strict=True):
                totals[index] += loss
        return totals

    def move(self, moves: Sequence[Perturbation]) -> None:
        for start in range(0, len(moves), _MOVES_AT_ONCE):
            self._settle()
            some = [(m, self._direction(m.key, self._stored.weights.device)) for m in moves[start:][:_MOVES_AT_ONCE]]
            self._stored.defer(partial(self._apply, some))

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        return [self._loaded.summed_loss(partial(self._visit, [None]), corpus, rows, check)]

    def state(self) -> dict[str, dict[str, Tensor]]:
        self._settle()
        return {"weights": self.replica.layout.views(self.replica.weights) | self._loaded.buffers}

    def _visit(
        self, moves: Sequence[Perturbation | None], units: Sequence[OffloadUnit]
    ) -> Iterator[tuple[OffloadUnit, int]]:
        prefetcher = self._prefetcher
        for unit in prefetcher.visit(units) if prefetcher else units:
            sources = prefetcher.weights.parts(unit) if prefetcher else {s: self._stored.values(s) for s in unit.spans}
            for variant, move in enumerate(moves):
                for span, out in self._bench.parts(unit).items():
                    if move and span.trained:
                        self._direction(move.key, self._device).add(
                            span.name, span.start, sources[span], move.scale, out
                        )
                    elif not variant:
                        out.copy_(sources[span])
                yield unit, variant

    def _apply(self, moves: Sequence[tuple[Perturbation, Direction]], span: ParamSpan) -> None:
        kept = self._stored.weights[self._stored.run(span)]
        for start, (staged,) in self._staging.through([kept], [kept]):
            for number, values in enumerate(staged.split(_RUN_VALUES)):
                for move, direction in moves:
                    if move.shrink != 1 and self._stored.decays(span):
                        values.mul_(move.shrink)
                    direction.add(span.name, span.start + start + number * _RUN_VALUES, values, move.scale, values)

    def _settle(self, _: bool = True) -> None:
        if self._prefetcher:
            self._prefetcher.drain()
        self._stored.settle()
