"""LoRA adapters beside the base weights. One batch may mix them: each is applied to its own requests' tokens."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from atoll.core.device import upload
from atoll.core.errors import UserError
from atoll.parallel.tensor_cut import TensorCut
from atoll.serving.messages import Lora
from atoll.serving.runner.batch import ForwardBatch

BUILT_IN_FILE = "lora.safetensors"
"""The adapter that is a part of the model, and so applies to every request. Its B matrices include the scale."""
BUILT_IN_KEY = "atoll_lora"
"""In the config of such a model. Its value is a hash of the adapter."""
_BUILT_IN = -1
UNMERGED = ".lora"
"""After a quantized weight's name, it names a trainer's adapter for that weight, which is sent as one tensor.

For a matrix that is A beside B.T, with the scale in B. For the embedding or the head, it is the trained rows beside
their token ids.
"""

current_adapter_tokens: ContextVar[dict[int, Tensor]] = ContextVar("current_adapter_tokens")
"""The `tokens_by_adapter` of the batch that this thread is running."""


def tokens_by_adapter(batch: ForwardBatch, device: torch.device) -> dict[int, Tensor]:
    """For each adapter in the batch, the indices of its tokens."""
    tokens = defaultdict[int, list[int]](list)
    for span, offset in zip(batch.spans, batch.offsets, strict=False):
        if span.adapter:
            tokens[span.adapter] += range(offset, offset + span.count)
    return {adapter: upload(torch.tensor(indices), device) for adapter, indices in tokens.items()}


def _users_by_adapter(loaded: Collection[int], adapters: Sequence[int], count: int) -> Iterator[tuple[int, Tensor]]:
    """Which of `count` tokens each of the `loaded` adapters applies to. The built-in one comes first."""
    if _BUILT_IN in loaded:
        yield _BUILT_IN, torch.arange(count)
    for adapter in set(adapters).intersection(loaded):
        yield adapter, torch.tensor([index for index, each in enumerate(adapters) if each == adapter])


class BatchedLora:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuts: dict[str, TensorCut | None] = {}
        self._factors: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
        """By adapter and layer: A, and B times the scale."""
        self._token_rows: dict[str, dict[int, tuple[Tensor, Tensor]]] = {"embedding": {}, "head": {}}
        """By adapter, the ids and the values of the rows that it has trained. The ids stay on the host."""

    def wrap(self, name: str, cut: TensorCut | None, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The layer's `forward`, with the adapters added. `cut` is this rank's, of (outputs, inputs)."""
        self._cuts[name] = cut

        def adapted(x: Tensor) -> Tensor:
            y = forward(x)
            if built_in := self._factors.get(_BUILT_IN, {}).get(name):
                y += (x.float() @ built_in[0].T @ built_in[1].T).to(y.dtype)
            for adapter, tokens in current_adapter_tokens.get({}).items():
                if factors := self._factors[adapter].get(name):
                    lora_a, lora_b = factors
                    delta = x.reshape(-1, x.shape[-1])[tokens].float() @ lora_a.T @ lora_b.T
                    y.view(-1, y.shape[-1]).index_add_(0, tokens, delta.to(y.dtype))
            return y

        return adapted

    def load_built_in(self, model_config: Any, folder: Path) -> bool:
        """Whether the model has one. Call it after `wrap`."""
        if not getattr(model_config, BUILT_IN_KEY, None):
            return False
        if not (folder / BUILT_IN_FILE).is_file():
            raise UserError(f"{folder} lacks {BUILT_IN_FILE}. Give --model the adapter itself.")
        self.set(_BUILT_IN, Lora(dict.fromkeys(self._cuts, 1.0), (folder / BUILT_IN_FILE).read_bytes()))
        return True

    def update_built_in(self, name: str, num_inputs: int, factors: Tensor) -> None:
        """Replace a layer's part of the built-in adapter. `factors` are as `UNMERGED` describes."""
        tensors = {f"{name}.A": factors[:, :num_inputs], f"{name}.B": factors[:, num_inputs:].T}
        self._factors.setdefault(_BUILT_IN, {})[name] = self._own_factors(name, tensors, 1.0)

    def update_built_in_rows(self, end: str, rows: Tensor) -> None:
        """The same for the trained rows of the "embedding" or the "head"."""
        self._token_rows[end][_BUILT_IN] = rows[:, -1].long().cpu(), rows[:, :-1].to(self._device)

    def set(self, adapter: int, lora: Lora | None) -> None:
        """Load an adapter under this id, or with None unload it."""
        if lora is None:
            self._factors.pop(adapter, None)
            for rows in self._token_rows.values():
                rows.pop(adapter, None)
            return
        tensors = load(lora.weights)
        self._factors[adapter] = {
            name: self._own_factors(name, tensors, scale)
            for name, scale in lora.scales.items()
            if name in self._cuts and f"{name}.A" in tensors
        }
        for end, rows in self._token_rows.items():
            if f"{end}.ids" in tensors:
                rows[adapter] = tensors[f"{end}.ids"], tensors[f"{end}.rows"].to(self._device)

    def replace_embeddings(self, embeddings: Tensor, ids: Sequence[int], adapters: Sequence[int]) -> None:
        """Put in the rows that adapters have trained. `ids` and `adapters` have one entry for each token."""
        trained = self._token_rows["embedding"]
        if not trained:
            return
        for adapter, users in _users_by_adapter(trained, adapters, len(ids)):
            trained_ids, values = trained[adapter]
            own = torch.full((len(ids),), -1).index_copy_(0, users, torch.tensor(ids)[users])
            tokens, rows = upload((own[:, None] == trained_ids).nonzero(), self._device).unbind(1)
            embeddings[tokens] = values[rows]

    def replace_logits(self, logits: Tensor, hidden: Tensor, adapters: Sequence[int]) -> None:
        """Put in the logits of the head's rows that adapters have trained. `hidden` is the head's input."""
        trained = self._token_rows["head"]
        if not trained:
            return
        for adapter, users in _users_by_adapter(trained, adapters, len(logits)):
            trained_ids, values = trained[adapter]
            tokens = upload(users, self._device)
            logits[tokens[:, None], upload(trained_ids, self._device)] = hidden[tokens].float() @ values.T

    def _own_factors(self, name: str, tensors: Mapping[str, Tensor], scale: float) -> tuple[Tensor, Tensor]:
        lora_a = tensors[f"{name}.A"].float()
        lora_b = tensors[f"{name}.B"].float() * scale
        cut = self._cuts[name]
        if cut and cut.dim:
            lora_a = cut.take(lora_a)
        elif cut:
            lora_b = cut.take(lora_b)
        return lora_a.to(self._device), lora_b.to(self._device)
