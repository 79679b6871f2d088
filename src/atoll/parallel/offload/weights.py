"""The whole model's weights where they are kept: on the device, on the host or in files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.parallel.offload.units import OffloadUnits, ParamSpan

Tier = Literal["device", "host", "disk"]


def zeros(count: int, place: Tier, device: torch.device, scratch: Path, dtype: torch.dtype = torch.float32) -> Tensor:
    """A file's disk is taken at once, so that no later write can find it full."""
    if place != "disk":
        return torch.zeros(count, dtype=dtype, device=device if place == "device" else "cpu")
    mapped.reserve(flat := mapped.scratch(count, dtype, scratch))
    return flat


class OffloadedWeights:
    """An update may wait until each span's next use, so that it shares that visit (ZO2) and runs beside compute."""

    def __init__(self, units: OffloadUnits, weights: Tensor, frozen: Mapping[str, Tensor]) -> None:
        """The tensors are flat. Frozen ones are only read, and may be the model's own files."""
        self.layout = units.layout
        self.weights = weights
        self._frozen = frozen
        self._trained = list(dict.fromkeys(span for unit in units.all for span in unit.spans if span.trained))
        self._due: dict[ParamSpan, Callable[[ParamSpan], None]] = {}

    def use(self, weights: Tensor) -> None:
        """From now on these are the trained weights. No load or store may be under way."""
        if weights is not self.weights:
            self.settle()
            self.weights = weights

    def run(self, span: ParamSpan) -> slice:
        """Where a trained span lies in the flat tensors."""
        start = self.layout.spans[span.name].start
        return slice(start + span.start, start + span.stop)

    def decays(self, span: ParamSpan) -> bool:
        return len(self.layout.shapes[span.name]) > 1

    def values(self, span: ParamSpan) -> Tensor:
        self.settle([span])
        return self.weights[self.run(span)] if span.trained else self._frozen[span.name][span.start : span.stop]

    def defer(self, change: Callable[[ParamSpan], None]) -> None:
        self.settle()
        self._due = dict.fromkeys(self._trained, change)

    def settle(self, spans: Iterable[ParamSpan] | None = None) -> None:
        for span in list(self._due) if spans is None else spans:
            if change := self._due.pop(span, None):
                change(span)
