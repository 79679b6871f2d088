"""Loads each unit's weights while the unit before it computes, and stores its gradient during the unit after it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

from torch import Tensor

from atoll.core import mapped
from atoll.core.device import side_thread
from atoll.parallel.offload.units import OffloadUnit, ParamSpan, WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights

GradientSink = Callable[[ParamSpan, Tensor], None]
"""Receives a span's gradient on the prefetcher's thread. It may overwrite the tensor."""


class Prefetcher:
    """One thread does all loads and stores in the order of request, so a slot is stored before it is filled again."""

    def __init__(self, offloaded: OffloadedWeights, weights: WeightSlots, gradients: WeightSlots | None = None) -> None:
        self._offloaded = offloaded
        self.weights = weights
        self.gradients = gradients
        self._thread = side_thread("atoll-prefetcher", weights.arena.device)
        self._loads: dict[int, tuple[OffloadUnit, Future[None]]] = {}
        self._stores: dict[int, Future[None]] = {}

    def visit(
        self, units: Sequence[OffloadUnit], sink: GradientSink | None = None, loads_weights: bool = True
    ) -> Iterator[OffloadUnit]:
        """Yield each unit once it is in its slot, where it stays until the next is asked for.

        With a `sink`, the unit's gradient starts at zero, and goes to the sink afterwards.
        """
        for unit, following in zip(units, [*units[1:], None], strict=False):
            slot = self.weights.index(unit)
            if loads_weights:
                loading = self._start_load(unit)
                if following and self.weights.index(following) != slot:
                    self._start_load(following)
                loading.result()
            if sink and self.gradients:
                if storing := self._stores.pop(slot, None):
                    storing.result()
                self.gradients.of(unit).zero_()
            yield unit
            if sink and self.gradients:
                self._stores[slot] = self._thread.submit(_store, self.gradients.parts(unit), sink)

    def as_one_variant(self, units: Sequence[OffloadUnit]) -> Iterator[tuple[OffloadUnit, int]]:
        """`visit` as a `forward.Visit` whose only variant is the weights as they are."""
        return ((unit, 0) for unit in self.visit(units))

    def drain(self) -> None:
        """Wait for all loads and stores. The offloaded weights and gradients may then be read or changed."""
        futures = [*(future for _, future in self._loads.values()), *self._stores.values()]
        self._loads = {}
        self._stores = {}
        wait(futures)
        for future in futures:
            future.result()

    def _start_load(self, unit: OffloadUnit) -> Future[None]:
        slot = self.weights.index(unit)
        if slot not in self._loads or self._loads[slot][0] is not unit:
            self._loads[slot] = unit, self._thread.submit(self._load, unit)
        return self._loads[slot][1]

    def _load(self, unit: OffloadUnit) -> None:
        for span, view in self.weights.parts(unit).items():
            mapped.copy(view, self._offloaded.values(span))


def _store(gradients: dict[ParamSpan, Tensor], sink: GradientSink) -> None:
    for span, gradient in gradients.items():
        sink(span, gradient)
