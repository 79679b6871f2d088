"""Adapters beside the weights, each applied to the rows that ask for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

import torch
from safetensors.torch import load
from torch import Tensor

from atoll.parallel.tensor_cut import TensorCut
from atoll.serving.messages import Lora
from atoll.serving.runner.batch import ForwardBatch

rows_by_adapter: ContextVar[dict[int, Tensor]] = ContextVar("rows_by_adapter")


def adapted_rows(batch: ForwardBatch, device: torch.device) -> dict[int, Tensor]:
    rows = defaultdict[int, list[int]](list)
    for span, first in zip(batch.spans, batch.firsts, strict=False):
        if span.adapter:
            rows[span.adapter] += range(first, first + span.count)
    return {adapter: torch.tensor(indices, device=device) for adapter, indices in rows.items()}


class BatchedLora:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuts: dict[str, TensorCut | None] = {}
        self._loaded: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
        self._token_rows: dict[str, dict[int, tuple[Tensor, Tensor]]] = {"embedding": {}, "head": {}}
        """By adapter, the ids and the values of the rows that it has trained."""

    def wrap(self, name: str, cut: TensorCut | None, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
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
            for rows in self._token_rows.values():
                rows.pop(adapter, None)
        else:
            tensors = load(lora.weights)
            self._loaded[adapter] = {n: self._pair(n, tensors, s) for n, s in lora.scales.items() if n in self._cuts}
            for end, rows in self._token_rows.items():
                if f"{end}.ids" in tensors:
                    rows[adapter] = tensors[f"{end}.ids"].to(self._device), tensors[f"{end}.rows"].to(self._device)

    def replace_embeddings(self, rows: Tensor, ids: Sequence[int], adapters: Sequence[int]) -> None:
        """In place. Each of `rows` is the embedding of one token, which is run with one of `adapters`."""
        for adapter in self._token_rows["embedding"].keys() & adapters if self._token_rows["embedding"] else ():
            trained, values = self._token_rows["embedding"][adapter]
            own = torch.tensor([token if each == adapter else -1 for token, each in zip(ids, adapters, strict=True)])
            where, which = (own.to(self._device)[:, None] == trained).nonzero().unbind(1)
            rows[where] = values[which]

    def replace_logits(self, logits: Tensor, hidden: Tensor, adapters: Sequence[int]) -> None:
        """In place, given the head's input and an adapter for each row."""
        for adapter in self._token_rows["head"].keys() & adapters if self._token_rows["head"] else ():
            trained, values = self._token_rows["head"][adapter]
            where = torch.tensor([row for row, each in enumerate(adapters) if each == adapter], device=self._device)
            logits[where[:, None], trained] = hidden[where].float() @ values.T

    def _pair(self, name: str, tensors: Mapping[str, Tensor], scale: float) -> tuple[Tensor, Tensor]:
        down = tensors[f"{name}.A"].float()
        up = tensors[f"{name}.B"].float() * scale
        if cut := self._cuts[name]:
            down, up = (cut.take(down), up) if cut.dim else (down, cut.take(up))
        return down.to(self._device), up.to(self._device)
