"""The base model's weights, unit by unit: fetching those of a stage, and keeping a second copy of each in the pool."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial

from atoll.core.errors import PeerLost
from atoll.models.transforms import stock_name
from atoll.net import waiting
from atoll.net.collectives.objects import all_gather_objects
from atoll.training.elastic.partial_weights import BaseWeights
from atoll.training.executors.pooled.units import ModelUnit
from atoll.training.pool.generation import PoolGeneration

_QUICK_BACKUP_S = 2.0
"""Training waits for second copies that take no longer than this."""
_MAX_BACKUP_S = 300.0
"""Beyond this, they would take the links from the activations for too long."""


class BaseUnits:
    def __init__(self, weights: BaseWeights, units: Sequence[ModelUnit]) -> None:
        self._weights = weights
        self._names = [[stock_name(name) for name in (*unit.frozen, *unit.trained)] for unit in units]

    @property
    def is_complete(self) -> bool:
        return self._weights.is_complete

    @property
    def on_disk(self) -> frozenset[int]:
        return frozenset(index for index, names in enumerate(self._names) if self._weights.has(names))

    def missing_bytes(self, indices: Iterable[int]) -> int:
        return self._weights.missing_bytes(self._names_of(indices))

    def fetch(self, indices: Iterable[int], members: Sequence[str], check: Callable[[], None]) -> None:
        self._weights.fetch(self._names_of(indices), members, check)

    def back_up(
        self, generation: PoolGeneration, ids: Sequence[str], on_disk: Sequence[Collection[int]], stack: ExitStack
    ) -> list[int]:
        """All members call it together, so that the pool outlives the only island with some of the weights.

        Returns the ranks on which it still depends, because the links are too slow. `stack` ends any transfer.
        """
        link = generation.link
        extra = second_copies(on_disk, len(self._names))
        own_s = self.missing_bytes(extra[link.rank]) / generation.mirror.bytes_per_s
        seconds = sum(all_gather_objects(link, own_s, float))
        if seconds > _MAX_BACKUP_S:
            return sorted(
                {rank for rank, held in enumerate(on_disk) for units in extra for unit in units if unit in held}
            )
        others = [member for rank, member in enumerate(ids) if rank != link.rank]
        if seconds <= _QUICK_BACKUP_S:
            self.fetch(extra[link.rank], others, generation.check)
            return []
        ended = threading.Event()

        def check() -> None:
            if ended.is_set():
                raise PeerLost("The generation is over.")

        transfer = waiting.start(partial(self.fetch, extra[link.rank], others, check))
        stack.callback(wait, [transfer])
        stack.callback(ended.set)
        return []

    def _names_of(self, indices: Iterable[int]) -> list[str]:
        return [name for index in indices for name in self._names[index]]


def second_copies(on_disk: Sequence[Collection[int]], num_units: int) -> list[list[int]]:
    """By rank, the units to fetch so that two islands have each. The islands that lack one take turns."""
    extra: list[list[int]] = [[] for _ in on_disk]
    for unit in range(num_units):
        lacking = [rank for rank, units in enumerate(on_disk) if unit not in units]
        if lacking and len(on_disk) - len(lacking) == 1:
            extra[min(lacking, key=lambda rank: len(extra[rank]))].append(unit)
    return extra
