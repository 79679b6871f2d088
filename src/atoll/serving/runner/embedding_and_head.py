"""From token ids to the first block's input, and from the last block's output to logits. Only rank 0 has these."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.core import mapped
from atoll.core.device import upload
from atoll.kernels.base import InferenceLinear
from atoll.models.head import Head
from atoll.models.packing import Packing
from atoll.models.staged import StagedModel
from atoll.serving.runner.lora import BatchedLora
from atoll.serving.runner.window import WeightWindow

_MAPPED_ROWS_AT_ONCE = 8


class ServingEnds:
    def __init__(
        self,
        staged: StagedModel,
        table: Tensor,
        is_table_resident: bool,
        head: dict[int, InferenceLinear],
        window: WeightWindow,
        is_llama_like: bool,
        adapters: BatchedLora,
    ) -> None:
        """The embedding `table` stays on the host, in the files' type. `head` has slices of the vocabulary, by unit."""
        self._staged = staged
        self._table = table
        self._is_table_resident = is_table_resident
        self._head_slices = head
        self._window = window
        self._adapters = adapters
        self._device = staged.backend.device
        self._logit_transform = Head(staged.model, staged.backend)
        # A Llama-like model's own forward would take a tenth of a decode step, to do no more than this.
        self._norm = staged.backend.inference_norm(staged.model.base_model.norm) if is_llama_like else None
        self._embedding_scale = getattr(staged.model.base_model, "embedding_multiplier", 1.0)
        staged.embedding.padding_idx = None

    def embed(self, ids: list[int], positions: list[int], adapters: Sequence[int] = ()) -> Tensor:
        """The first block's input, as (1, tokens, width). `adapters` has one for each token."""
        rows = upload(self._look_up(torch.tensor(ids)), self._device).float()
        self._adapters.replace_embeddings(rows, ids, adapters)
        if self._norm:
            return rows[None] if self._embedding_scale == 1 else rows[None] * self._embedding_scale
        # The module may scale what it looks up.
        self._staged.embedding.weight = nn.Parameter(rows, requires_grad=False)
        embedded = self._staged.look_up(torch.arange(len(ids), device=self._device)[None])
        return self._staged.enter(packing_of(positions, [], self._device), embedded)[0]

    def logits(
        self, hidden: Tensor, positions: list[int], logit_indices: list[int], adapters: Sequence[int] = ()
    ) -> Tensor:
        """`adapters` has one for each of `logit_indices`."""
        if not self._norm:
            x = self._staged.leave(packing_of(positions, logit_indices, self._device), hidden)
        elif len(logit_indices) == len(positions):
            x = self._norm(hidden[0])
        else:
            x = self._norm(hidden[0].index_select(0, upload(torch.tensor(logit_indices), self._device)))
        slices = []
        for unit, linear in self._head_slices.items():
            self._window.enter(unit)
            slices.append(linear.matmul(x).float())
            self._window.leave(unit)
        logits = slices[0] if len(slices) == 1 else torch.cat(slices, 1)
        self._adapters.replace_logits(logits, x, adapters)
        return self._logit_transform.finish(logits)

    def _look_up(self, ids: Tensor) -> Tensor:
        if self._is_table_resident:
            return F.embedding(ids, self._table)
        # Each row that is touched may bring a huge page of the file with it.
        parts = []
        for part in ids.split(_MAPPED_ROWS_AT_ONCE):
            parts.append(F.embedding(part, self._table))
            mapped.release(self._table)
        return torch.cat(parts)


def packing_of(
    positions: list[int], logit_indices: list[int], device: torch.device, attend: Callable[..., Tensor] | None = None
) -> Packing:
    """A batch as `StagedModel` takes it. Its ids and targets are placeholders."""
    position_ids = upload(torch.tensor(positions, dtype=torch.int64), device)
    predictors = upload(torch.tensor(logit_indices, dtype=torch.int64), device)
    return Packing(
        torch.zeros_like(position_ids), position_ids, predictors, predictors, [len(positions)], attend=attend
    )
