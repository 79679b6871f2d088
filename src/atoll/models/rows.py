"""Tells an objective which loss tokens belong to which sample, and which samples to which row of the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from atoll.core.device import upload


@dataclass(frozen=True)
class Rows:
    """Whole rows, whose loss tokens lie end to end. A row is one sample, or a chosen and then a rejected one.

    Values for each sample have the shape (rows, samples in a row).
    """

    loss_token_counts: Sequence[int]
    """Of each sample."""
    samples_per_row: int
    device: torch.device

    @cached_property
    def lengths(self) -> Tensor:
        """Each sample's number of loss tokens."""
        return upload(torch.tensor(self.loss_token_counts), self.device).view(-1, self.samples_per_row)

    def sum(self, values: Tensor) -> Tensor:
        """From a value for each loss token to each sample's sum."""
        # A scatter would take one launch, but on a GPU its sums do not repeat bit for bit.
        sums = [part.sum() for part in values.split(list(self.loss_token_counts))]
        return torch.stack(sums).view(-1, self.samples_per_row)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.lengths

    def first(self, values: Tensor) -> Tensor:
        """Each sample's value of an extra that is the same for all its tokens."""
        return values[self.lengths.flatten().cumsum(0) - self.lengths.flatten()].view(-1, self.samples_per_row)

    def for_tokens(self, values: Tensor) -> Tensor:
        """From a value for each sample to that value for each of its loss tokens."""
        parts = zip(values.flatten(), self.loss_token_counts, strict=True)
        return torch.cat([value.expand(count) for value, count in parts])
