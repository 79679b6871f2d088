"""On an island's first process: from a step's rows to what each group of processes is told to do."""

from collections.abc import Sequence
from typing import Any

import torch

from atoll.data.corpus import Corpus
from atoll.models.experts import find_experts, num_experts, unwrapped
from atoll.models.masks import masks_key
from atoll.models.packing import FILLER
from atoll.parallel.arrangement import Arrangement
from atoll.parallel.context.packing import Shared
from atoll.parallel.experts.tuning import Forecast, hottest
from atoll.parallel.mesh import context_teams
from atoll.parallel.pipeline.executor import Rows
from atoll.training.config import TrainConfig
from atoll.training.passes import wanted_batches
from atoll.training.sharded.dealing import Hand, deal, deal_spread
from atoll.training.sharded.options import most_hot
from atoll.training.sharded.spreading import Pool

_FILLER = Rows([[FILLER]], None, counts=False)


class Dealer:
    def __init__(self, config: TrainConfig, arrangement: Arrangement, micro_tokens: int, pool: Pool | None) -> None:
        """Only a layout with `cp` has a `pool`."""
        self._config, self._arrangement, self._micro_tokens, self._pool = config, arrangement, micro_tokens, pool
        self._wanted = wanted_batches(arrangement.degrees, config.micro_batches)
        self._places = {group: place for team in context_teams(arrangement.degrees) for place, group in enumerate(team)}

    def deal(self, corpus: Corpus, rows: Sequence[int], step: int, trains: bool) -> list[list[Rows]]:
        """Each group's micro-batches."""
        arrangement, lengths = self._arrangement, corpus.lengths[list(rows)].tolist()
        num_groups, drops = arrangement.degrees.groups, trains and arrangement.traits.random
        if self._pool:
            placed = self._pool.place(lengths, self._config.split_rows == "all")
            hands = deal_spread(self._pool, rows, lengths, placed, self._micro_tokens, self._wanted)
            return [[self._fetch(corpus, hand) for hand in own] for own in hands]
        max_tokens = self._micro_tokens if arrangement.traits.packed and not drops else None
        dealt = deal(rows, lengths, num_groups, max_tokens, self._wanted, arrangement.overlap == "halves")

        def fetch(halves: list[list[int]]) -> Rows:
            masks = masks_key(self._config.seed, step, halves[0][0]) if drops else None
            return Rows([[corpus[row] for row in half] for half in halves], masks, counts=True)

        return [[fetch(halves) if halves else _FILLER for halves in batches] for batches in dealt]

    def _fetch(self, corpus: Corpus, hand: Hand) -> Rows:
        shared = [
            Shared(tuple(map(self._places.__getitem__, groups)), [corpus[row] for row in rows])
            for groups, rows in hand.shared
        ]
        return Rows([[corpus[row] for row in hand.whole]], None, True, shared) if any(hand) else _FILLER


class Lender:
    """Chooses the experts whose copies would move fewer bytes than their tokens."""

    def __init__(self, config: TrainConfig, arrangement: Arrangement, model: Any, dtype: torch.dtype) -> None:
        self.forecast, self._most, self._groups = Forecast(), most_hot(config, model), arrangement.degrees.groups
        self._break_even: dict[int, float] = {}
        width = model.config.get_text_config().hidden_size if self._most else 0
        for index, module in find_experts(model).items() if self._most else ():
            copy = sum(p.numel() * (dtype.itemsize + 4 * p.requires_grad) for p in unwrapped(module).parameters())
            trips = 6 if arrangement.recompute else 4
            self._break_even[index] = (
                copy / num_experts(module) / arrangement.degrees.tp / (trips * width * dtype.itemsize)
            )

    def hot(self, num_tokens: int) -> dict[int, list[int]]:
        """By block, for a step of so many tokens."""
        layers = zip(self._break_even.items(), self.forecast.loads(num_tokens / self._groups), strict=False)
        return {index: hottest(loads, break_even, self._most) for (index, break_even), loads in layers}
