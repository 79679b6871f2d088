"""Sequence packing: samples laid end to end with no padding, and what attention needs to keep them apart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from atoll.core.device import upload
from atoll.kernels.base import PackedSequences
from atoll.models.dropout import token_keys

MaskedSample = tuple[np.ndarray, np.ndarray]
"""A sample: its token ids, and its loss mask."""
DUMMY_SAMPLE: MaskedSample = np.zeros(2, np.uint32), np.ones(2, bool)
"""A sample for a rank that must take part in a micro-batch, and has none of its own."""

# Sharing costs a copy of the queries, keys and values, which a shorter prefix does not pay for.
_MIN_SAVING = 0.02


@dataclass(frozen=True)
class Packing:
    """The tokens of one forward pass. A target is a token under the loss mask."""

    ids: Tensor
    positions: Tensor
    predictors: Tensor
    """For each target, the index in `ids` of the token before it."""
    targets: Tensor
    lengths: list[int]
    spread: Tensor | None = None
    """With a shared prefix: indices into `ids` that give every sequence whole."""
    collect: Tensor | None = None
    """The way back: for each of `ids`, its index among the whole sequences."""
    attend: Callable[..., Tensor] | None = None
    """Replaces attention, where sequences continue from a KV cache or lie on several ranks."""
    recur: Callable[..., Tensor] | None = None
    """The same for linear attention."""
    copies: Tensor | None = None
    """As `counts`, unless all are 1."""
    target_indices: Tensor | None = None
    """If `targets` are only some of the samples' targets, or in another order: the index of each among all."""
    lora_dropout_keys: Tensor | None = None
    """For each of `ids`, if the adapters' dropout acts in this pass."""

    @cached_property
    def sequences(self) -> PackedSequences:
        """One object for all layers, so that they share its offsets."""
        return PackedSequences(self.lengths, self.ids.device)

    @property
    def counts(self) -> Tensor:
        """How many of the samples' tokens each of `ids` stands for: several in a shared prefix, 0 if padding."""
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
    """Makes `packing` known to the attention layers and routers that run inside this block."""
    token = _current.set(packing)
    try:
        yield
    finally:
        _current.reset(token)


def run_length(sample: MaskedSample) -> int:
    """How many of a sample's tokens go through the model: those before its last target."""
    _, loss_mask = sample
    return int(np.flatnonzero(loss_mask)[-1])


def upload_indices(array: np.ndarray, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(array.astype(np.int64)), device)


def pack(
    samples: Sequence[MaskedSample], device: torch.device, min_length: int = 0, lora_dropout_seed: int | None = None
) -> Packing:
    """Pack samples that each have a target, each up to its `run_length`, and padded to `min_length`.

    Tokens that open a sample and the one before it, such as a prompt, have the same activations, and are packed once.
    """
    tensor = partial(upload_indices, device=device)
    own_predictors = [np.flatnonzero(loss_mask[1:]) for _, loss_mask in samples]
    real_lengths = [int(indices[-1]) + 1 for indices in own_predictors]
    lengths = [max(length, min_length) for length in real_lengths]
    sequences = [ids if len(ids) >= min_length else np.resize(ids, min_length) for ids, _ in samples]
    starts = np.cumsum([0, *lengths[:-1]])
    ids = np.concatenate([sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)])
    positions = np.concatenate([np.arange(length) for length in lengths])
    predictors = np.concatenate([start + indices for start, indices in zip(starts, own_predictors, strict=True)])
    targets = np.concatenate([each[indices + 1] for each, indices in zip(sequences, own_predictors, strict=True)])
    is_real = positions < np.repeat(real_lengths, lengths)
    by_sample = np.split(ids, starts[1:])

    def dropout_keys(kept: np.ndarray | slice) -> Tensor | None:
        if lora_dropout_seed is None:
            return None
        return tensor(np.concatenate([token_keys(each, lora_dropout_seed) for each in by_sample])[kept])

    prefix_lengths = [0, *starmap(shared_length, pairwise(by_sample))]
    if sum(prefix_lengths) < _MIN_SAVING * len(ids):
        return Packing(
            ids=tensor(ids),
            positions=tensor(positions),
            predictors=tensor(predictors),
            targets=tensor(targets),
            lengths=lengths,
            copies=None if is_real.all() else tensor(is_real).float(),
            lora_dropout_keys=dropout_keys(slice(None)),
        )

    is_kept = positions >= np.repeat(prefix_lengths, lengths)
    spread = np.cumsum(is_kept) - 1
    for (previous, start), count in zip(pairwise(starts), prefix_lengths[1:], strict=True):
        spread[start : start + count] = spread[previous : previous + count]
    return Packing(
        ids=tensor(ids[is_kept]),
        positions=tensor(positions[is_kept]),
        predictors=tensor(spread[predictors]),
        targets=tensor(targets),
        lengths=lengths,
        spread=tensor(spread),
        collect=tensor(np.flatnonzero(is_kept)),
        copies=tensor(np.bincount(spread, is_real)).float(),
        lora_dropout_keys=dropout_keys(is_kept),
    )


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length
