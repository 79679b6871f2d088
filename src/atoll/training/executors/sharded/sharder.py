"""On an island's first process: from a step's rows to what each group of processes is told to do."""

from collections.abc import Sequence
from typing import Any

import torch

from atoll.config.train import TrainConfig
from atoll.data.corpus import Corpus
from atoll.models.dropout import masks_key
from atoll.models.experts import find_experts, num_experts, unwrapped
from atoll.models.packing import FILLER
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.expert.tuning import LoadForecast, hottest
from atoll.parallel.mesh import context_teams
from atoll.parallel.pipeline.runner import MicroBatch
from atoll.parallel.plan import ParallelPlan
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
        self._config, self._parallel_plan, self._micro_tokens, self._pool = config, parallel_plan, micro_tokens, pool
        self._wanted = wanted_batches(parallel_plan.degrees, config.micro_batches)
        self._places = {
            group: place for team in context_teams(parallel_plan.degrees) for place, group in enumerate(team)
        }

    def deal(self, corpus: Corpus, rows: Sequence[int], step: int, trains: bool) -> list[list[MicroBatch]]:
        """Each group's micro-batches."""
        parallel_plan, lengths = self._parallel_plan, corpus.lengths[list(rows)].tolist()
        num_groups, drops = parallel_plan.degrees.groups, trains and parallel_plan.traits.random
        if self._pool:
            placed = self._pool.place(lengths, self._config.split_rows == "all")
            hands = assign_with_context(self._pool, rows, lengths, placed, self._micro_tokens, self._wanted)
            return [[self._fetch(corpus, hand) for hand in own] for own in hands]
        max_tokens = self._micro_tokens if parallel_plan.traits.packed and not drops else None
        dealt = assign(rows, lengths, num_groups, max_tokens, self._wanted, parallel_plan.overlap == "halves")

        def fetch(halves: list[list[int]]) -> MicroBatch:
            masks = masks_key(self._config.seed, step, halves[0][0]) if drops else None
            return MicroBatch([[corpus[row] for row in half] for half in halves], masks, counts=True)

        return [[fetch(halves) if halves else _FILLER for halves in batches] for batches in dealt]

    def _fetch(self, corpus: Corpus, hand: ContextAssignment) -> MicroBatch:
        shared = [
            SplitSamples(tuple(map(self._places.__getitem__, groups)), [corpus[row] for row in rows])
            for groups, rows in hand.shared
        ]
        return MicroBatch([[corpus[row] for row in hand.whole]], None, True, shared) if any(hand) else _FILLER


class ExpertReplicator:
    """Chooses the experts whose copies would move fewer bytes than their tokens."""

    def __init__(self, config: TrainConfig, parallel_plan: ParallelPlan, model: Any, dtype: torch.dtype) -> None:
        self.forecast, self._most, self._groups = LoadForecast(), most_hot(config, model), parallel_plan.degrees.groups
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
