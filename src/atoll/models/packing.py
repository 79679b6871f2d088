"""Rows laid end to end with no padding, and what attention needs to keep them apart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

Row = tuple[np.ndarray, np.ndarray]
"""Token ids, and for each whether it is a target."""
FILLER: Row = np.zeros(2, np.uint32), np.ones(2, bool)
"""For a process that must take part in a pass, and has nothing to learn from."""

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
    """Where rows go on from a cache or lie on several processes, this takes the place of attention within them."""
    recur: Callable[..., Tensor] | None = None
    """The same for linear attention."""
    copies: Tensor | None = None
    """As `counts`, unless all are 1."""
    target_indices: Tensor | None = None
    """If `targets` are only some of the rows' targets, or in another order: the index of each among all."""

    @property
    def counts(self) -> Tensor:
        """For each of `ids`, how many of the rows' tokens it stands for: several in a shared prefix, 0 as padding."""
        return torch.ones_like(self.ids, dtype=torch.float32) if self.copies is None else self.copies

    def uncounted(self) -> "Packing":
        return replace(self, copies=torch.zeros_like(self.counts))

    def cut_to(self, num_targets: int) -> "Packing":
        indices = None if self.target_indices is None else self.target_indices[:num_targets]
        return replace(
            self, predictors=self.predictors[:num_targets], targets=self.targets[:num_targets], target_indices=indices
        )


_current: ContextVar[Packing] = ContextVar("packing")
current_packing = _current.get


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    """Whatever a model computes inside this block is taken to be of `packing`."""
    token = _current.set(packing)
    try:
        yield
    finally:
        _current.reset(token)


def run_length(row: Row) -> int:
    """A row is run up to the last token that predicts something."""
    return int(np.flatnonzero(row[1])[-1])


def pack(rows: Sequence[Row], device: torch.device, min_length: int = 0) -> Packing:
    """Pack rows that each have a target, each up to its `run_length`, and padded to `min_length`.

    Tokens that open a row and the one before it, such as a prompt, have the same activations, and are packed once.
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

    is_real = positions < np.repeat([indices[-1] + 1 for indices in where], lengths)
    shared = [0, *starmap(shared_length, pairwise(np.split(ids, starts[1:])))]
    if sum(shared) < _MIN_SAVING * len(ids):
        copies = None if is_real.all() else tensor(is_real).float()
        return Packing(tensor(ids), tensor(positions), tensor(predictors), tensor(targets), lengths, copies=copies)
    kept = positions >= np.repeat(shared, lengths)
    spread = np.cumsum(kept) - 1
    for (before, start), count in zip(pairwise(starts), shared[1:], strict=True):
        spread[start : start + count] = spread[before : before + count]
    ids_kept, positions_kept, predictors_kept = map(tensor, (ids[kept], positions[kept], spread[predictors]))
    return Packing(
        *(ids_kept, positions_kept, predictors_kept, tensor(targets), lengths),
        spread=tensor(spread),
        collect=tensor(np.flatnonzero(kept)),
        copies=tensor(np.bincount(spread, is_real)).float(),
    )


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length
