"""Perturbed forward passes in one process (ZO2).

One visit of each layer serves the last step's update and both signs of this step's perturbation. The model computes
on a perturbed copy of one layer, so the weights themselves are never perturbed and put back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.staging import Staging
from atoll.parallel.offload import forward
from atoll.parallel.offload.prefetcher import Prefetcher
from atoll.parallel.offload.units import OffloadUnit, ParamSpan, WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights
from atoll.sync.base import Replica
from atoll.training.batch import Batch
from atoll.training.executors.base import ForwardExecutor, ParamStore, PassStats, UpdateStats
from atoll.training.executors.layerwise import LayerwiseModel
from atoll.training.executors.perturbation import Direction, Perturbation
from atoll.training.job import Job
from atoll.training.memory.planner import OffloadPlan
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer

_PERTURBATIONS_AT_ONCE = 16
"""Each holds a pool of random numbers in memory."""
_CACHED_WEIGHTS = 2**18
"""So many weights take all those perturbations while they are in the CPU's cache."""

_DirectionOf = Callable[[int, torch.device], Direction]


class PerturbedLayerwiseExecutor(ForwardExecutor):
    def __init__(self, job: Job, plan: OffloadPlan, scratch: Path) -> None:
        tiers = plan.tiers
        self._device = plan.meta_model.backend.device
        self._perturbed_slot = WeightSlots(plan.units, 1, self._device)
        self._model = LayerwiseModel(plan, scratch, self._perturbed_slot)
        self._stored = self._model.stored
        self._direction: _DirectionOf = lru_cache(2)(Direction)
        self._prefetcher: Prefetcher | None = None
        if not tiers.weights == tiers.frozen == "device":
            self._prefetcher = Prefetcher(self._stored, WeightSlots(plan.units, tiers.slots, self._device))

    def describe(self) -> str:
        return self._model.describe()

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        return _PerturbedParams(self._stored, self._model.new_weights(), self._direction, self._apply_deferred)

    def use(self, params: ParamStore) -> None:
        if params.replica.weights is not self._stored.weights:
            self._apply_deferred()
            self._stored.use(params.replica.weights)

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return self._model.runs_whole_rows(samples_per_row)

    def keep_starting_weights(self, scratch: Path) -> None:
        self._model.keep_starting_weights()

    def starting_weights(self) -> AbstractContextManager[None]:
        self._apply_deferred()
        return self._model.starting_weights()

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        return self._model.forward(partial(self._visit, [None]), batch, objective, check)

    def perturbed_losses(
        self, trials: Sequence[tuple[Batch, Perturbation]], objective: Objective, check: Callable[[], None]
    ) -> list[float]:
        model = self._model
        totals = [0.0] * len(trials)
        for rounds in zip_longest(*(model.rounds(batch) for batch, _ in trials)):
            active = [index for index, micro_batches in enumerate(rounds) if micro_batches]
            prepared = [model.prepare_round(trials[i][0], rounds[i], objective, PassStats()) for i in active]
            packings, token_losses = zip(*prepared, strict=True)
            visit = partial(self._visit, [trials[index][1] for index in active])
            losses = forward.losses(model.window, visit, packings, token_losses, check)
            for index, loss in zip(active, losses, strict=True):
                totals[index] += loss
        return totals

    def buffers(self) -> dict[str, Tensor]:
        return self._model.buffers

    def compile(self) -> None:
        self._model.backend.try_compiling()

    def _visit(
        self, perturbations: Sequence[Perturbation | None], units: Sequence[OffloadUnit]
    ) -> Iterator[tuple[OffloadUnit, int]]:
        prefetcher = self._prefetcher
        for unit in prefetcher.visit(units) if prefetcher else units:
            if prefetcher:
                sources = prefetcher.weights.parts(unit)
            else:
                sources = {span: self._stored.values(span) for span in unit.spans}
            for variant, perturbation in enumerate(perturbations):
                for span, out in self._perturbed_slot.parts(unit).items():
                    if perturbation and span.trained:
                        direction = self._direction(perturbation.key, self._device)
                        direction.add(span.name, span.start, sources[span], perturbation.scale, out)
                    elif variant == 0 and span.trained:
                        mapped.copy(out, sources[span])  # The starting weights lie in a file.
                    elif variant == 0:
                        out.copy_(sources[span])
                yield unit, variant

    def _apply_deferred(self) -> None:
        if self._prefetcher:
            self._prefetcher.drain()
        self._stored.apply_deferred()


class _PerturbedParams(ParamStore):
    def __init__(
        self, stored: OffloadedWeights, weights: Tensor, direction: _DirectionOf, apply_deferred: Callable[[], None]
    ) -> None:
        self._stored = stored
        self._direction = direction
        self._apply_deferred = apply_deferred
        self._staging = Staging(weights.device)
        self.replica = Replica(stored.layout, weights, torch.empty(0), {}, refresh=lambda _: apply_deferred())

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        raise AssertionError("these weights have no gradient, and change only through `perturb`")

    def perturb(self, perturbations: Sequence[Perturbation]) -> None:
        device = self.replica.weights.device
        for start in range(0, len(perturbations), _PERTURBATIONS_AT_ONCE):
            self.apply_deferred()
            some = perturbations[start : start + _PERTURBATIONS_AT_ONCE]
            self._stored.defer(
                partial(self._perturb_span, [(each, self._direction(each.key, device)) for each in some])
            )

    def apply_deferred(self) -> None:
        self._apply_deferred()

    def _perturb_span(self, perturbations: Sequence[tuple[Perturbation, Direction]], span: ParamSpan) -> None:
        weights = self.replica.weights[self._stored.flat_slice(span)]
        for start, (staged,) in self._staging.through([weights], [weights]):
            for number, values in enumerate(staged.split(_CACHED_WEIGHTS)):
                offset = span.start + start + number * _CACHED_WEIGHTS
                for perturbation, direction in perturbations:
                    if perturbation.shrink != 1 and self._stored.decays(span):
                        values.mul_(perturbation.shrink)
                    direction.add(span.name, offset, values, perturbation.scale, values)
