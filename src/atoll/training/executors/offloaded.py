"""Backpropagation through a model that does not fit (ZeRO-Infinity).

The update runs beside compute. Usually each span gets it just before its next use, which keeps global clipping exact.
With no clipping and no other island it runs during backward (Fuyou), into second files that the commit swaps in.
"""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from atoll.core import mapped
from atoll.core.staging import Staging
from atoll.data.corpus import Corpus
from atoll.models.dropout import masks_key
from atoll.models.routing import Routing
from atoll.parallel.offload.activations import ActivationOffload
from atoll.parallel.offload.backward import LayerwiseBackward, OffloadedActivations
from atoll.parallel.offload.prefetcher import Keep, Prefetcher
from atoll.parallel.offload.units import ParamSpan, WeightSlots
from atoll.sync.base import Replica
from atoll.training.balance_loss import balances, routing_facts, weight_of
from atoll.training.executors.layerwise import LayerwiseModel
from atoll.training.job import Job
from atoll.training.memory.planner import OffloadPlan
from atoll.training.optim.flat import FlatOptimizer, PlannedUpdate, norm
from atoll.training.sync_options import may_exchange


class OffloadedExecutor:
    def __init__(self, job: Job, plan: OffloadPlan, scratch: Path) -> None:
        config, tiers, units, device = job.config, plan.tiers, plan.units, plan.outline.kernels.device
        slots, gradient_slots = (
            WeightSlots(units, tiers.slots, device, trained_only) for trained_only in (False, True)
        )
        self._job, self._loaded = job, LayerwiseModel(plan, scratch, slots, gradient_slots)
        self._stored, zeros = self._loaded.stored, partial(self._loaded.zeros, units.layout.size)
        flats = units.layout, self._stored.weights, zeros(tiers.weights)
        self._optimizer = FlatOptimizer.of(config, *flats, zeros=partial(zeros, tiers.optimizer))
        self.replica = Replica(*flats, self._optimizer.state, self._renew_gradients, self._settle)
        self._prefetcher, self._staging = Prefetcher(self._stored, slots, gradient_slots), Staging(device)
        stash = None if tiers.activations == "kept" else ActivationOffload(scratch, plan.stash_bytes, slots.arena)
        self._backward = LayerwiseBackward(
            self._loaded.window, self._prefetcher, stash, tiers.activations == "recomputed"
        )
        self._is_alone, self._squares, self._next = not may_exchange(config), 0.0, list[Tensor]()
        state = self._optimizer.flats
        has_room = shutil.disk_usage(scratch).free > (2 + config.keep_checkpoints) * sum(flat.nbytes for flat in state)
        if self._is_alone and not config.clip and tiers.weights == "disk" and has_room:
            self._next = [zeros("disk") for _ in state]
        self._routing = Routing.of(plan.outline.model, balances(config), device)
        self.facts: dict[str, Any] = {}
        self.warming_up, self.reading_s = True, 0.0
        if config.compile == "always":
            plan.outline.kernels.try_compiling()

    def describe(self) -> str:
        text = self._loaded.describe(len(self._optimizer.flats) > 1, has_activations=True)
        return text + " The update runs during backward." * bool(self._next)

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        if not (self._routing and self._routing.factor):
            return None
        self._routing.start()
        try:
            for passes in self._rounds(rows):
                self._backward.survey(self._trips(step, passes), check)
        finally:
            self._prefetcher.drain()
        return self._routing.settle()

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        routing, total, self._squares = self._routing if rows or totals is not None else None, 0.0, 0.0
        early = self._optimizer.plan(self._job.learning_rate(step), 1.0, 0.0) if self._next else None
        if not (rounds := self._rounds(rows)):
            self._settle()
            mapped.copy(self.replica.gradients, self.replica.gradients.new_zeros(()))
        if routing:
            weight = weight_of(self._job, rows, factor, totals)
            routing.start(weight, self.survey(step, rows, check) if totals is None and len(rounds) > 1 else totals)
        try:
            for passes in rounds:
                keeper = partial(self._keeper, early, passes is rounds[0], passes is rounds[-1])
                total += self._backward.run(self._trips(step, passes), factor, keeper, check)
        finally:
            self._prefetcher.drain()
        self.facts = routing_facts(self._job, routing, step) if routing else {}
        self.warming_up &= not rows
        return factor * total

    def rehearse(self) -> None:
        if self.warming_up:
            self.learn(1, self._job.order.rows(1)[:1], 1.0, lambda _: None, lambda: None)

    def commit(self, step: int, scale: float) -> float:
        optimizer = self._optimizer
        size = scale * (math.sqrt(self._squares) if self._is_alone else norm(self.replica.gradients))
        if not math.isfinite(size):
            return size
        update = optimizer.plan(self._job.learning_rate(step), scale, size)
        optimizer.count()
        for flat, updated in zip(optimizer.flats, self._next, strict=False):
            flat.data, updated.data = updated.data, flat.data
        if not self._next:
            self._stored.defer(partial(self._update, update))
        if not self._is_alone:
            self._settle()  # An exchange may overwrite the gradients at any time.
        return size

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        try:
            return [self._loaded.summed_loss(self._prefetcher.as_one_variant, corpus, rows, check)]
        finally:
            self._prefetcher.drain()

    def state(self) -> dict[str, dict[str, Tensor]]:
        self._settle()
        weights = self.replica.layout.views(self.replica.weights) | self._loaded.buffers
        return {"weights": weights, "optimizer": self._optimizer.named_state()}

    def _rounds(self, rows: Sequence[int]) -> list[list[list[int]]]:
        return list(self._loaded.rounds(self._job.corpus, rows, singly=self._loaded.traits.random))

    def _trips(self, step: int, passes: list[list[int]]) -> list[OffloadedActivations]:
        asked, key, drops = (
            time.perf_counter(),
            partial(masks_key, self._job.config.seed, step),
            self._loaded.traits.random,
        )
        trips = [
            OffloadedActivations(self._loaded.pack(self._job.corpus, batch), key(batch[0]) if drops else None)
            for batch in passes
        ]
        self.reading_s += time.perf_counter() - asked
        return trips

    def _keeper(
        self, early: PlannedUpdate | None, first_round: bool, last_round: bool, first: bool, last: bool
    ) -> Keep:
        return partial(self._keep, early, first_round and first, last_round and last)

    def _keep(self, early: PlannedUpdate | None, first: bool, last: bool, span: ParamSpan, gradient: Tensor) -> None:
        self._stored.settle([span])  # A tile that no token has used still waits for the gradient before this one.
        kept = self.replica.gradients[run := self._stored.run(span)]
        for start, (earlier,) in () if first else self._staging.through([kept], []):
            gradient[start : start + len(earlier)] += earlier
        if last and self._is_alone:
            self._squares += norm(gradient) ** 2
        if last and early:
            self._optimizer.apply(early, run, self._stored.decays(span), gradient, self._next)
        else:
            mapped.copy(kept, gradient)

    def _update(self, update: PlannedUpdate, span: ParamSpan) -> None:
        self._optimizer.apply(update, self._stored.run(span), self._stored.decays(span))

    def _settle(self, _: bool = True) -> None:
        self._stored.settle()

    def _renew_gradients(self) -> None:
        self.replica.gradients.data = self._loaded.zeros(self.replica.layout.size, self._loaded.tiers.weights)
