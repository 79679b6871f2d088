"""The samples that an executor is given at once, and how they are cut into micro-batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from atoll.data.order import pack_micro_batches
from atoll.models.packing import MaskedSample, shared_length

_SHARED_TOKEN_COST = 0.25
"""Of a token that the sample before has too, so that only attention sees it again."""


@dataclass(frozen=True)
class Batch:
    """Samples are known by their index in the batch."""

    read: Callable[[int], MaskedSample]
    """Gives a sample's tokens and loss mask. Samples are read when they are needed, so a batch may be of any size."""
    lengths: Sequence[int]
    loss_token_counts: Sequence[int]
    extras: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)
    """For the objective: by name and sample, one value for each loss token."""
    dropout_key: Callable[[int], int] | None = None
    """Gives a sample's seed for dropout. A batch without it is trained on a model that has none."""
    groups: Sequence[Sequence[int]] | None = None
    """Runs of samples that share a prompt, which is computed once if they share a micro-batch."""
    is_partial: bool = False
    """Whether more of the step's samples may follow."""
    lora_dropout_seed: int | None = None
    """The step's, if the adapters have dropout. It acts in every pass over this batch, with or without backward."""
    samples_per_row: int = 1
    """With 2, the samples are preference pairs: each chosen sample is followed by its rejected one."""
    read_unrelated: Callable[[int], MaskedSample] | None = None
    """In labeled data, gives for a sample another one of the same data. It is the same one in every epoch."""
    step_totals: Sequence[float] = ()
    """For `Objective.prepare`: the objective's `step_totals`, summed over all islands' samples of the step."""

    @classmethod
    def of(cls, samples: Sequence[MaskedSample]) -> Self:
        lengths = [len(ids) for ids, _ in samples]
        loss_token_counts = [int(loss_mask[1:].sum()) for _, loss_mask in samples]
        return cls(samples.__getitem__, lengths, loss_token_counts)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def rows(self) -> list[range]:
        """The samples of each row."""
        size = self.samples_per_row
        return [range(start, start + size) for start in range(0, len(self), size)]

    @property
    def row_lengths(self) -> list[int]:
        return [sum(self.lengths[index] for index in row) for row in self.rows]

    def samples_of_rows(self, rows: Iterable[int]) -> list[int]:
        size = self.samples_per_row
        return [row * size + offset for row in rows for offset in range(size)]

    def with_sample_extras(self, **extras: Sequence[float]) -> Self:
        """From one value for each sample, which all its loss tokens get. `Rows.first` gives it back."""
        counts = self.loss_token_counts
        for_tokens = {
            name: [np.full(count, value, np.float32) for count, value in zip(counts, values, strict=True)]
            for name, values in extras.items()
        }
        return self.with_extras(**for_tokens)

    def with_extras(self, **extras: Sequence[np.ndarray]) -> Self:
        return replace(self, extras={**self.extras, **extras})

    def samples(self, indices: Iterable[int]) -> list[MaskedSample]:
        return [self.read(index) for index in indices]

    def extras_of(self, indices: Sequence[int]) -> dict[str, np.ndarray]:
        """For the loss tokens of these samples, end to end."""
        return {name: np.concatenate([values[index] for index in indices]) for name, values in self.extras.items()}

    def counts_of(self, indices: Iterable[int]) -> list[int]:
        return [self.loss_token_counts[index] for index in indices]

    def select(self, indices: Sequence[int]) -> "Batch":
        """`indices` are those of whole rows."""
        dropout_key = self.dropout_key
        read_unrelated = self.read_unrelated
        return Batch(
            read=lambda index: self.read(indices[index]),
            lengths=[self.lengths[index] for index in indices],
            loss_token_counts=self.counts_of(indices),
            extras={name: [values[index] for index in indices] for name, values in self.extras.items()},
            dropout_key=(lambda index: dropout_key(indices[index])) if dropout_key else None,
            lora_dropout_seed=self.lora_dropout_seed,
            samples_per_row=self.samples_per_row,
            read_unrelated=(lambda index: read_unrelated(indices[index])) if read_unrelated else None,
        )

    def micro_batches(self, max_tokens: int | None, max_group_tokens: int = 0) -> list[list[int]]:
        """The samples of each micro-batch. With no `max_tokens`, they go one at a time. Otherwise pairs stay whole.

        A group may have up to `max_group_tokens` before it is split, and its prompt computed again.
        """
        indices = range(len(self))
        if max_tokens is None or not indices:
            return [[index] for index in indices]
        if self.groups is None:
            lengths = self.row_lengths
            return [self.samples_of_rows(rows) for rows in pack_micro_batches(range(len(lengths)), lengths, max_tokens)]
        return self._micro_batches_by_group(self.groups, max_tokens, max_group_tokens or max_tokens)

    def _micro_batches_by_group(
        self, groups: Sequence[Sequence[int]], good_tokens: int, max_tokens: int
    ) -> list[list[int]]:
        found: list[list[int]] = []
        size = 0.0
        previous_ids = np.empty(0)
        for group in groups:
            for index in group:
                ids, _ = self.read(index)
                cost = len(ids) - (1 - _SHARED_TOKEN_COST) * shared_length(previous_ids, ids)
                is_full = size + cost > max_tokens or (index == group[0] and size >= good_tokens)
                if is_full or not found:
                    found.append([])
                    size = 0.0
                    cost = len(ids)
                found[-1].append(index)
                size += cost
                previous_ids = ids
        return found


def concatenate(batches: Iterable[Batch]) -> Batch:
    """All of a step's batches as one, for an executor that is slow on small ones. Several have no dropout."""
    parts = list(batches)
    if len(parts) == 1:
        return parts[0]
    samples: list[MaskedSample] = []
    groups: list[Sequence[int]] = []
    extras: dict[str, list[np.ndarray]] = {}
    for part in parts:
        own_groups = part.groups or [[index] for index in range(len(part))]
        groups += [[len(samples) + index for index in group] for group in own_groups]
        samples += part.samples(range(len(part)))
        for name, values in part.extras.items():
            extras.setdefault(name, []).extend(values)
    return replace(Batch.of(samples), extras=extras, groups=groups)
