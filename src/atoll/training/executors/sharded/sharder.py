"""On an island's first process: from a step's rows to what each group of processes is told to do."""

from typing import Any

import torch

from atoll.config.train import TrainConfig
from atoll.models.experts import find_experts, num_experts, unwrapped
from atoll.models.packing import FILLER
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.expert.tuning import LoadForecast, hottest
from atoll.parallel.mesh import context_teams
from atoll.parallel.pipeline.runner import MicroBatch
from atoll.parallel.plan import ParallelPlan
from atoll.training.batch import Batch
from atoll.training.executors.sharded.assignment import ContextAssignment, assign, assign_with_context
from atoll.training.executors.sharded.context_placement import ContextPlacer
from atoll.training.executors.sharded.options import most_hot
from atoll.training.micro_batches import wanted_batches

_FILLER = MicroBatch([[FILLER]], None, counts=False)


class MicroBatchSharder:
    def __init__(
        self, config: TrainConfig, parallel_plan: ParallelPlan, micro_tokens: int, pool: ContextPlacer | None
    ) -> None:
        """Only a layout with `cp` has a `pool`."""
        self._config = config
        self._parallel_plan = parallel_plan
        self._micro_tokens = micro_tokens
        self._pool = pool
        self._wanted = wanted_batches(parallel_plan.degrees, config.micro_batches)
        self._places = {
            group: place for team in context_teams(parallel_plan.degrees) for place, group in enumerate(team)
        }

    def share(self, batch: Batch, trains: bool) -> list[list[MicroBatch]]:
        """The micro-batches of each data-parallel group."""
        plan = self._parallel_plan
        indices = range(len(batch))
        if self._pool:
            placed = self._pool.place(batch.lengths, self._config.split_rows == "all")
            shares = assign_with_context(self._pool, indices, batch.lengths, placed, self._micro_tokens, self._wanted)
            return [[self._read_with_context(batch, assignment) for assignment in share] for share in shares]
        has_dropout = trains and plan.traits.random
        max_tokens = self._micro_tokens if plan.traits.packed and not has_dropout else None
        groups = assign(indices, batch.lengths, plan.degrees.groups, max_tokens, self._wanted, plan.overlap == "halves")
        return [[_read(batch, halves, has_dropout) if halves else _FILLER for halves in group] for group in groups]

    def _read_with_context(self, batch: Batch, assignment: ContextAssignment) -> MicroBatch:
        if not any(assignment):
            return _FILLER
        shared = [
            SplitSamples(tuple(self._places[group] for group in groups), batch.samples(indices))
            for groups, indices in assignment.shared
        ]
        split_indices = [index for _, indices in assignment.shared for index in indices]
        extras = batch.extras_of([*split_indices, *assignment.whole])
        return MicroBatch([batch.samples(assignment.whole)], None, True, shared, extras)


def _read(batch: Batch, halves: list[list[int]], has_dropout: bool) -> MicroBatch:
    if batch.groups:
        halves = [sorted(half) for half in halves]  # Neighbours' shared prompt is then computed once.
    dropout_key = batch.dropout_key(halves[0][0]) if has_dropout and batch.dropout_key else None
    extras = batch.extras_of([index for half in halves for index in half])
    return MicroBatch([batch.samples(half) for half in halves], dropout_key, counts=True, extras=extras)


class ExpertReplicator:
    """Chooses the experts whose copies would move fewer bytes than their tokens."""

    def __init__(self, config: TrainConfig, parallel_plan: ParallelPlan, model: Any, dtype: torch.dtype) -> None:
        self.forecast = LoadForecast()
        self._most = most_hot(config, model)
        self._groups = parallel_plan.degrees.groups
        self._break_even: dict[int, float] = {}
        width = model.config.get_text_config().hidden_size if self._most else 0
        for index, module in find_experts(model).items() if self._most else ():
            copy = sum(p.numel() * (dtype.itemsize + 4 * p.requires_grad) for p in unwrapped(module).parameters())
            trips = 6 if parallel_plan.recompute else 4
            self._break_even[index] = (
                copy / num_experts(module) / parallel_plan.degrees.tp / (trips * width * dtype.itemsize)
            )

    def hot(self, num_tokens: int) -> dict[int, list[int]]:
        """By block, for a step of so many tokens."""
        layers = zip(self._break_even.items(), self.forecast.loads(num_tokens / self._groups), strict=False)
        return {index: hottest(loads, break_even, self._most) for (index, break_even), loads in layers}
