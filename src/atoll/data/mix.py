"""A weighted mix of sources. The corpus holds each row once, and only the order of the samples follows the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.data.order import SampleOrder


@dataclass(frozen=True, kw_only=True)
class MixedOrder(SampleOrder):
    """Interleaves the sources evenly, so that every stretch of the stream, and so every step, is near their shares.

    Each source has its own stream of shuffled epochs, so it repeats no row before it has given them all.
    """

    source_rows: tuple[int, ...]
    """The number of the corpus's rows that each source has, held-out ones included."""
    shares: tuple[Fraction, ...]

    def sample_at(self, position: int) -> int:
        source, own_position = source_at(position, self._whole_weights)
        return self._source_orders[source].sample_at(own_position)

    @cached_property
    def _whole_weights(self) -> list[int]:
        denominator = math.lcm(*(share.denominator for share in self.shares))
        return [int(share * denominator) for share in self.shares]

    @cached_property
    def _source_orders(self) -> list[SampleOrder]:
        subsets = rows_by_source(self.source_rows, range(self.num_samples) if self.subset is None else self.subset)
        return [
            SampleOrder(len(rows), self.batch, derive("mix", self.seed, source), subset=rows)
            for source, rows in enumerate(subsets)
        ]


def source_at(position: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source of the sample at `position` in the stream, and how many of that source's come before it.

    It halves the list of sources again and again, and each time rounds the first half's share of the positions.
    """
    first = 0
    stop = len(weights)
    while stop - first > 1:
        middle = (first + stop) // 2
        weight = sum(weights[first:middle])
        total = weight + sum(weights[middle:stop])
        num_before, remainder = divmod(position * weight + total // 2, total)
        if remainder + weight >= total:
            position = num_before
            stop = middle
        else:
            position -= num_before
            first = middle
    return first, position


def rows_by_source(source_rows: Sequence[int], rows: range | np.ndarray) -> list[range | np.ndarray]:
    """`rows` are corpus indices in ascending order. If they are a range, it starts at 0."""
    ends = list(accumulate(source_rows, initial=0))
    cuts = ends if isinstance(rows, range) else np.searchsorted(rows, ends).tolist()
    return [rows[start:stop] for start, stop in pairwise(cuts)]


class SourceShare(NamedTuple):
    """What a run takes from one source."""

    source: str
    rows: int
    """Those that are trained on."""
    share: float
    """Of the samples."""
    loss_token_share: float
    epochs: float
    """How often each of its rows is trained on."""

    @property
    def sentence(self) -> str:
        return (
            f"{self.source} gives {self.share:.1%} of the samples and {self.loss_token_share:.1%} of the loss tokens: "
            f"{self.epochs:,.2f} epochs of its {self.rows:,} rows."
        )


def source_shares(
    names: Sequence[str],
    corpus: Corpus,
    training_rows: range | np.ndarray,
    shares: Sequence[Fraction] | None,
    num_samples: int,
) -> list[SourceShare]:
    """For a run of `num_samples`. Without `shares`, each source has the share of its size."""
    subsets = rows_by_source(corpus.source_rows, training_rows)
    shares = shares or [Fraction(len(rows), len(training_rows)) for rows in subsets]
    epochs = [float(share * num_samples / max(len(rows), 1)) for share, rows in zip(shares, subsets, strict=True)]
    tokens = [times * _num_loss_tokens(corpus, rows) for times, rows in zip(epochs, subsets, strict=True)]
    return [
        SourceShare(names[source], len(rows), float(shares[source]), tokens[source] / sum(tokens), epochs[source])
        for source, rows in enumerate(subsets)
    ]


def _num_loss_tokens(corpus: Corpus, rows: range | np.ndarray) -> int:
    return int(corpus.loss_token_counts[slice(rows.start, rows.stop) if isinstance(rows, range) else rows].sum())
