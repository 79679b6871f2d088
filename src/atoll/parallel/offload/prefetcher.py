"""Loads each unit's weights while the unit before it computes, and stores its gradient during the unit after it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from atoll.core.device_copies import CopyThread, PendingCopies
from atoll.parallel.offload.units import OffloadUnit, ParamSpan, WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights

GradientSink = Callable[[ParamSpan, Tensor], None]
"""Receives the gradient of a span, or of a part of one, on the prefetcher's thread. It may overwrite the tensor.

The tensor is on the host, unless the trained weights are stored on the device.
"""


class Prefetcher:
    """One thread does all loads and stores in the order of request, so a slot is stored before it is filled again."""

    def __init__(
        self,
        offloaded: OffloadedWeights,
        weights: WeightSlots,
        gradients: WeightSlots | None = None,
        matmul_dtype: torch.dtype | None = None,
    ) -> None:
        """Weights that only matmuls read may cross to the device in `matmul_dtype`."""
        self._offloaded = offloaded
        self.weights = weights
        self.gradients = gradients
        self._matmul_dtype = matmul_dtype
        self._stores_on_host = offloaded.weights.is_cpu
        # The optimizer step runs on this thread. Beside an accelerator, the cores have nothing else to do.
        num_threads = 1 if weights.arena.is_cpu else torch.get_num_threads()
        self._thread = CopyThread("atoll-prefetcher", weights.arena.device, num_threads)
        self._loads: dict[int, tuple[OffloadUnit, PendingCopies]] = {}
        self._stores: dict[int, PendingCopies] = {}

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
                loading.wait()
            if sink and self.gradients:
                if storing := self._stores.pop(slot, None):
                    storing.wait()
                self.gradients.of(unit).zero_()
            yield unit
            if sink and self.gradients:
                self._stores[slot] = self._thread.submit(partial(self._store, unit, sink))

    def as_one_variant(self, units: Sequence[OffloadUnit]) -> Iterator[tuple[OffloadUnit, int]]:
        """`visit` as a `forward.Visit` whose only variant is the weights as they are."""
        return ((unit, 0) for unit in self.visit(units))

    def drain(self) -> None:
        """Wait for all loads and stores. The offloaded weights and gradients may then be read or changed."""
        tasks = [*(loading for _, loading in self._loads.values()), *self._stores.values()]
        self._loads = {}
        self._stores = {}
        for task in tasks:
            task.settle()
        for task in tasks:
            task.future.result()

    def _start_load(self, unit: OffloadUnit) -> PendingCopies:
        slot = self.weights.index(unit)
        occupant, loading = self._loads.get(slot, (None, None))
        if loading and occupant is unit:
            return loading
        if loading:
            loading.settle()  # A pass that was abandoned may have left its copies under way.
        loading = self._thread.submit(partial(self._load, unit))
        self._loads[slot] = unit, loading
        return loading

    def _load(self, unit: OffloadUnit) -> None:
        for span, view in self.weights.parts(unit).items():
            dtype = self._matmul_dtype if span.name in self._offloaded.matmul_operands else None
            self._thread.copier.upload(view, self._offloaded.values(span), dtype)

    def _store(self, unit: OffloadUnit, sink: GradientSink) -> None:
        assert self.gradients
        spans = [span for span in unit.spans if span.trained]
        self._offloaded.apply_deferred(spans)  # A tile that no token has used still awaits the last step's update.
        gradient = self.gradients.of(unit)
        chunks = self._thread.copier.download(gradient) if self._stores_on_host else [(0, gradient)]
        for start, chunk in chunks:
            for span, values in _by_span(spans, start, chunk):
                sink(span, values)


def _by_span(spans: Iterable[ParamSpan], start: int, chunk: Tensor) -> Iterator[tuple[ParamSpan, Tensor]]:
    """The spans lie end to end, and `chunk` holds their values from `start` on."""
    offset = -start
    for span in spans:
        low = max(-offset, 0)
        high = min(len(chunk) - offset, len(span))
        if low < high:
            yield replace(span, start=span.start + low, stop=span.start + high), chunk[offset + low : offset + high]
        offset += len(span)
