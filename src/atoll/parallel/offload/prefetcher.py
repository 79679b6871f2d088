"""Brings each unit's weights during the unit before it, and takes its gradient away during the unit after."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

from torch import Tensor

from atoll.core import mapped
from atoll.core.device import side_thread
from atoll.parallel.offload.units import OffloadUnit, ParamSpan, WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights

Keep = Callable[[ParamSpan, Tensor], None]
"""It is given a span's gradient, on the conveyor's thread, and may spoil it."""


class Prefetcher:
    """One thread does all in the order of asking, so no slot is filled before what it held has been written."""

    def __init__(self, stored: OffloadedWeights, weights: WeightSlots, gradients: WeightSlots | None = None) -> None:
        self._stored = stored
        self.weights = weights
        self.gradients = gradients
        self._thread = side_thread("atoll-conveyor", weights.arena.device)
        self._loads: dict[int, tuple[OffloadUnit, Future[None]]] = {}
        self._stores: dict[int, Future[None]] = {}

    def visit(
        self, units: Sequence[OffloadUnit], keep: Keep | None = None, reads: bool = True
    ) -> Iterator[OffloadUnit]:
        """Each unit is in its slot until the next is asked for. With `keep`, its gradient begins at zero."""
        for unit, following in zip(units, [*units[1:], None], strict=False):
            index = self.weights.index(unit)
            if reads:
                loading = self._fetch(unit)
                if following and self.weights.index(following) != index:
                    self._fetch(following)
                loading.result()
            if keep and self.gradients:
                if storing := self._stores.pop(index, None):
                    storing.result()
                self.gradients.of(unit).zero_()
            yield unit
            if keep and self.gradients:
                self._stores[index] = self._thread.submit(_store, self.gradients.parts(unit), keep)

    def as_one_variant(self, units: Sequence[OffloadUnit]) -> Iterator[tuple[OffloadUnit, int]]:
        """A `forward.Visit`."""
        return ((unit, 0) for unit in self.visit(units))

    def drain(self) -> None:
        """After this, what is stored may be read or changed."""
        futures = [*(future for _, future in self._loads.values()), *self._stores.values()]
        self._loads = {}
        self._stores = {}
        wait(futures)
        for future in futures:
            future.result()

    def _fetch(self, unit: OffloadUnit) -> Future[None]:
        index = self.weights.index(unit)
        if index not in self._loads or self._loads[index][0] is not unit:
            self._loads[index] = unit, self._thread.submit(self._load, unit)
        return self._loads[index][1]

    def _load(self, unit: OffloadUnit) -> None:
        for span, slot in self.weights.parts(unit).items():
            mapped.copy(slot, self._stored.values(span))


def _store(parts: dict[ParamSpan, Tensor], keep: Keep) -> None:
    for span, gradient in parts.items():
        keep(span, gradient)
