"""The whole model's weights in their storage tier: on the device, on the host or in files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.parallel.offload.units import OffloadUnits, ParamSpan

Tier = Literal["device", "host", "disk"]


def zeros(count: int, tier: Tier, device: torch.device, scratch: Path, dtype: torch.dtype = torch.float32) -> Tensor:
    """A flat tensor in that tier. A file's space is reserved at once, so that no later write finds the disk full."""
    if tier != "disk":
        return torch.zeros(count, dtype=dtype, device=device if tier == "device" else "cpu")
    flat = mapped.scratch(count, dtype, scratch)
    mapped.reserve(flat)
    return flat


class OffloadedWeights:
    """An update can be deferred until each span is next loaded, so it shares that read and overlaps compute (ZO2)."""

    def __init__(self, units: OffloadUnits, weights: Tensor, frozen: Mapping[str, Tensor]) -> None:
        """The tensors are flat. Frozen ones are only read, may be the model's own files, and stay packed."""
        self.layout = units.layout
        self.matmul_operands = units.matmul_operands
        self.weights = weights
        self._frozen = frozen
        self._trained_spans = list(dict.fromkeys(span for unit in units.all for span in unit.spans if span.trained))
        self._deferred: dict[ParamSpan, Callable[[ParamSpan], None]] = {}

    def use(self, weights: Tensor) -> None:
        """From now on these are the trained weights. No load or store may be under way."""
        if weights is not self.weights:
            self.apply_deferred()
            self.weights = weights

    def flat_slice(self, span: ParamSpan) -> slice:
        """Where a trained span lies in the flat tensors."""
        start = self.layout.spans[span.name].start
        return slice(start + span.start, start + span.stop)

    def decays(self, span: ParamSpan) -> bool:
        return len(self.layout.shapes[span.name]) > 1

    def values(self, span: ParamSpan) -> Tensor:
        self.apply_deferred([span])
        if span.trained:
            return self.weights[self.flat_slice(span)]
        return self._frozen[span.name][span.start : span.stop]

    def defer(self, update: Callable[[ParamSpan], None]) -> None:
        self.apply_deferred()
        self._deferred = dict.fromkeys(self._trained_spans, update)

    def apply_deferred(self, spans: Iterable[ParamSpan] | None = None) -> None:
        """Apply the deferred update to these spans, or to all."""
        if spans is None:
            spans = list(self._deferred)
        for span in spans:
            if update := self._deferred.pop(span, None):
                update(span)
