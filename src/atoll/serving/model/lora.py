"""Adapters beside the weights, each applied to the rows that ask for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextvars import ContextVar

import torch
from safetensors.torch import load
from torch import Tensor

from atoll.parallel.cut import Cut
from atoll.serving.messages import Lora
from atoll.serving.model.batch import Batch

rows_by_adapter: ContextVar[dict[int, Tensor]] = ContextVar("rows_by_adapter")


def adapted_rows(batch: Batch, device: torch.device) -> dict[int, Tensor]:
    rows = defaultdict[int, list[int]](list)
    for span, first in zip(batch.spans, batch.firsts, strict=False):
        if span.adapter:
            rows[span.adapter] += range(first, first + span.count)
    return {adapter: torch.tensor(indices, device=device) for adapter, indices in rows.items()}


class Adapters:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuts: dict[str, Cut | None] = {}
        self._loaded: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}

    def wrap(self, name: str, cut: Cut | None, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """A layer's `forward`. The cut is of (outputs, inputs)."""
        self._cuts[name] = cut

        def adapted(x: Tensor) -> Tensor:
            y = forward(x)
            for adapter, rows in rows_by_adapter.get({}).items():
                if pair := self._loaded[adapter].get(name):
                    change = x.reshape(-1, x.shape[-1])[rows].float() @ pair[0].T @ pair[1].T
                    y.view(-1, y.shape[-1]).index_add_(0, rows, change.to(y.dtype))
            return y

        return adapted

    def set(self, adapter: int, lora: Lora | None) -> None:
        if lora is None:
            self._loaded.pop(adapter, None)
        else:
            tensors = load(lora.weights)
            self._loaded[adapter] = {n: self._pair(n, tensors, s) for n, s in lora.scales.items() if n in self._cuts}

    def _pair(self, name: str, tensors: Mapping[str, Tensor], scale: float) -> tuple[Tensor, Tensor]:
        down, up = tensors[f"{name}.A"].float(), tensors[f"{name}.B"].float() * scale
        if cut := self._cuts[name]:
            down, up = (cut.take(down), up) if cut.dim else (down, cut.take(up))
        return down.to(self._device), up.to(self._device)
