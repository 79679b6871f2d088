"""From tokens to the first block, and from the last block to logits. Only a replica's first rank has these."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from atoll.core import mapped
from atoll.models.head import Head
from atoll.models.packing import Packing
from atoll.models.staged import StagedModel
from atoll.serving.runner.linear import Linear
from atoll.serving.runner.lora import BatchedLora
from atoll.serving.runner.window import WeightWindow

_ROWS_AT_ONCE = 8


class ServingEnds:
    def __init__(
        self,
        opened: StagedModel,
        table: Tensor,
        head: dict[int, Linear],
        window: WeightWindow,
        is_plain: bool,
        adapters: BatchedLora,
    ) -> None:
        """The `table` stays on the host, in the files' type. `head` has the slices of the vocabulary, by unit."""
        self._opened = opened
        self._table = table
        self._head = head
        self._window = window
        self._adapters = adapters
        self._device = opened.kernels.device
        self._shape = Head(opened.model, opened.kernels)
        # A recognised model's own forward would take a tenth of a decode step, to do no more than this.
        self._norm: Callable[[Tensor], Tensor] | None = opened.model.base_model.norm if is_plain else None
        self._factor = getattr(opened.model.base_model, "embedding_multiplier", 1.0)
        opened.embedding.padding_idx = None

    def enter(self, ids: list[int], positions: list[int], adapters: Sequence[int] = ()) -> Tensor:
        """(1, tokens, width). `adapters` has one for each token."""
        rows = self._rows(torch.tensor(ids)).to(self._device, torch.float32)
        self._adapters.replace_embeddings(rows, ids, adapters)
        if self._norm:
            return rows[None] if self._factor == 1 else rows[None] * self._factor
        # The module may scale what it looks up.
        self._opened.embedding.weight = nn.Parameter(rows, requires_grad=False)
        embedded = self._opened.look_up(torch.arange(len(ids), device=self._device)[None])
        return self._opened.enter(packing_of(positions, [], self._device), embedded)[0]

    def logits(self, hidden: Tensor, positions: list[int], wanted: list[int], adapters: Sequence[int] = ()) -> Tensor:
        """`adapters` has one for each of `wanted`."""
        if not self._norm:
            x = self._opened.leave(packing_of(positions, wanted, self._device), hidden)
        else:
            x = self._norm(hidden[0] if len(wanted) == len(positions) else hidden[0, wanted])
        slices = []
        for unit, linear in self._head.items():
            self._window.enter(unit)
            slices.append(linear.product(x).float())
            self._window.leave(unit)
        logits = slices[0] if len(slices) == 1 else torch.cat(slices, 1)
        self._adapters.replace_logits(logits, x, adapters)
        return self._shape.finish(logits)

    def _rows(self, ids: Tensor) -> Tensor:
        if not mapped.is_mapped(self._table):
            return self._table.index_select(0, ids)
        # Each row that is touched may bring a huge page of the file with it.
        parts = []
        for part in ids.split(_ROWS_AT_ONCE):
            parts.append(self._table.index_select(0, part))
            mapped.release(self._table)
        return torch.cat(parts)


def packing_of(
    positions: list[int], wanted: list[int], device: torch.device, attend: Callable[..., Tensor] | None = None
) -> Packing:
    places, predictors = (torch.tensor(values, dtype=torch.int64, device=device) for values in (positions, wanted))
    return Packing(torch.zeros_like(places), places, predictors, predictors, [len(positions)], attend=attend)
