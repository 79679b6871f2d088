"""Rows laid end to end with no padding, and what attention needs to keep them apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Row = tuple[np.ndarray, np.ndarray]
"""Token ids, and for each whether it is a target."""

# Sharing costs a copy of the queries, keys and values, which a shorter prefix does not pay for.
_MIN_SAVING = 0.02


@dataclass(frozen=True)
class Packing:
    ids: Tensor
    positions: Tensor
    predictors: Tensor
    """For each target, the index in `ids` of the token before it."""
    targets: Tensor
    lengths: list[int]
    spread: Tensor | None = None
    """With a shared prefix: indices into `ids` that give every row whole."""
    collect: Tensor | None = None
    """The way back: for each of `ids`, its index among the whole rows."""
    attend: Callable[..., Tensor] | None = None
    """In serving, the rows go on from a cache, and this takes the place of attention within them."""


def pack(rows: Sequence[Row], device: torch.device, min_length: int = 0) -> Packing:
    """Pack rows that each have a target.

    A row ends with the last token that predicts something. Tokens that open every row, such as a system prompt,
    have the same activations in each, and are packed once. Rows are padded to `min_length`.
    """
    where = [np.flatnonzero(scored[1:]) for _, scored in rows]
    lengths = [max(int(indices[-1]) + 1, min_length) for indices in where]
    rows = [(row if len(row) >= min_length else np.resize(row, min_length), scored) for row, scored in rows]
    starts = np.cumsum([0, *lengths[:-1]])
    ids = np.concatenate([row[:length] for (row, _), length in zip(rows, lengths, strict=True)])
    positions = np.concatenate([np.arange(length) for length in lengths])
    predictors = np.concatenate([start + indices for start, indices in zip(starts, where, strict=True)])
    targets = np.concatenate([row[indices + 1] for (row, _), indices in zip(rows, where, strict=True)])

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(device)

    shared = _shared_length([row[: min(lengths)] for row, _ in rows])
    if shared * (len(rows) - 1) < _MIN_SAVING * len(ids):
        return Packing(tensor(ids), tensor(positions), tensor(predictors), tensor(targets), lengths)
    kept = positions >= shared
    kept[:shared] = True
    spread = np.where(kept, np.cumsum(kept) - 1, positions)
    packed = (ids[kept], positions[kept], spread[predictors], targets)
    ids_kept, positions_kept, predictors_kept, all_targets = map(tensor, packed)
    return Packing(
        ids_kept, positions_kept, predictors_kept, all_targets, lengths, tensor(spread), tensor(np.flatnonzero(kept))
    )


def _shared_length(rows: Sequence[np.ndarray]) -> int:
    differs = np.flatnonzero((np.stack(rows) != rows[0]).any(axis=0))
    return int(differs[0]) if len(differs) else len(rows[0])
