"""Trained rows of a frozen embedding and head: peft's trainable tokens, without a copy of either matrix in each pass.

The two modules stay as they are. The rows are small parameters outside the blocks, as the last norm's are, so sharding
and layer-wise offloading hold them whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.kernels.quantized.tensor import dequantized

EMBEDDING_ROWS = "token_rows.embedding"
HEAD_ROWS = "token_rows.head"


@dataclass(frozen=True)
class HeadRows:
    """The trained rows that fall within a slice of the head."""

    parameter: nn.Parameter
    indices: Tensor
    """Their indices in `parameter`."""
    columns: Tensor
    """Their columns in the slice's logits."""
    gradient_scale: float = 1.0
    """For ranks that average this parameter's gradient, although only one of them computes a row's."""

    def values(self, dtype: torch.dtype) -> Tensor:
        return self.parameter.detach()[self.indices].to(dtype)


class TokenRows(nn.Module):
    """With tied embeddings and equal ids, `head` is the same parameter as `embedding`."""

    places: Tensor

    def __init__(self, embedding: Any, head: Any, embedding_ids: Sequence[int], head_ids: Sequence[int]) -> None:
        super().__init__()
        self.embedding_ids = list(embedding_ids)
        self.head_ids = list(head_ids)
        self.embedding = _copy_rows(embedding.weight, embedding_ids)
        is_shared = head.weight is embedding.weight and self.head_ids == self.embedding_ids
        self.head = self.embedding if is_shared else _copy_rows(head.weight, head_ids)
        # For each token id its place among the rows, or -1. The last entry stands for all higher ids.
        places = torch.full((max(embedding_ids, default=0) + 2,), -1)
        places[self.embedding_ids] = torch.arange(len(embedding_ids))
        # As in the embedding itself, the padding token's row gets no gradient as an input.
        padding = embedding.padding_idx
        self._padding_place = self.embedding_ids.index(padding) if padding in self.embedding_ids else None
        self.register_buffer("places", places, persistent=False)

    def of_head(self, start: int, stop: int, gradient_scale: float = 1.0) -> HeadRows | None:
        indices = [index for index, token in enumerate(self.head_ids) if start <= token < stop]
        if not indices:
            return None
        assert self.head is not None
        columns = [self.head_ids[index] - start for index in indices]
        return HeadRows(self.head, self.places.new_tensor(indices), self.places.new_tensor(columns), gradient_scale)

    def replace_embeddings(self, module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        assert self.embedding is not None
        places = self.places[arguments[0].clamp(max=len(self.places) - 1)]
        scale = getattr(module, "embed_scale", 1.0)
        rows = F.embedding(places.clamp(min=0), self.embedding, self._padding_place) * scale
        return torch.where(places[..., None] >= 0, rows.to(output.dtype), output)

    def replace_logits(self, module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = self.of_head(0, output.shape[-1])
        if rows is None:
            return output
        bias = None if module.bias is None else module.bias[rows.columns].float()
        logits = F.linear(arguments[0].float(), rows.parameter[rows.indices], bias)
        return output.index_copy(-1, rows.columns, logits.to(output.dtype))


def add_token_rows(model: Any, embedding_ids: Sequence[int], head_ids: Sequence[int]) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    model.token_rows = TokenRows(embedding, head, embedding_ids, head_ids)
    # Hooks, since fusing and pipelining replace these modules' `forward`.
    if embedding_ids:
        embedding.register_forward_hook(model.token_rows.replace_embeddings)
    if head_ids:
        head.register_forward_hook(model.token_rows.replace_logits)


def token_rows_of(model: Any) -> TokenRows | None:
    return getattr(model, "token_rows", None)


def end_paths(model: Any) -> tuple[str, str]:
    """The names of the embedding and of the head among the model's modules."""
    paths = {module: path for path, module in reversed(list(model.named_modules()))}
    return paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]


def trainable_token_ids(settings: Mapping[str, Any], model: Any) -> tuple[list[int], list[int]]:
    """The tokens whose rows a peft adapter with these settings trains, in the embedding and in the head."""
    embedding, head = end_paths(model)
    indices = settings.get("trainable_token_indices") or {}
    ids_by_end = {}
    ids_by_name = indices if isinstance(indices, dict) else {embedding: indices}
    for name, ids in ids_by_name.items():
        end = next((path for path in (embedding, head) if path.endswith(name.rpartition(".")[2])), None)
        if end is None or not all(isinstance(token, int) and token >= 0 for token in ids):
            raise ValueError(f"its trainable tokens in {name} are no rows of the embedding or the head")
        ids_by_end[end] = list(ids)
    embedding_ids = ids_by_end.get(embedding, [])
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return embedding_ids, ids_by_end.get(head, embedding_ids if is_tied else [])


def row_sources(model: Any) -> dict[str, tuple[str, list[int]]]:
    """For each tensor of trained rows, the stock name of the matrix that it belongs to, and the token ids."""
    rows = token_rows_of(model)
    if rows is None:
        return {}
    embedding, head = end_paths(model)
    sources = {
        EMBEDDING_ROWS: (f"{embedding}.weight", rows.embedding_ids),
        HEAD_ROWS: (f"{head}.weight", rows.head_ids),
    }
    return {name: (matrix, ids) for name, (matrix, ids) in sources.items() if ids}


def as_trainable_tokens(weights: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """A checkpoint's weights, with the trained rows under the names that they have in peft's own `model`."""
    renamed = {name: tensor for name, tensor in weights.items() if name not in (EMBEDDING_ROWS, HEAD_ROWS)}
    if len(renamed) == len(weights):
        return renamed
    # Shared rows are saved once.
    rows = weights.get(EMBEDDING_ROWS), weights.get(HEAD_ROWS, weights.get(EMBEDDING_ROWS))
    for path, tensor in zip(end_paths(model), rows, strict=True):
        if tensor is not None and "token_adapter" in model.get_submodule(path)._modules:
            renamed[f"{path}.token_adapter.trainable_tokens_delta.default"] = tensor
    return renamed


def _copy_rows(weight: Tensor, ids: Sequence[int]) -> nn.Parameter | None:
    if not ids:
        return None
    # A dummy model's vocabulary is shorter than the real one.
    return nn.Parameter(dequantized(weight.detach()[[token % len(weight) for token in ids]], torch.float32))
