"""Which samples `--holdout` keeps for evaluation. The choice is a pure function of the corpus and the seed."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.data.order import shuffled

_ALWAYS_TOGETHER = 100
"""So many samples with one prompt are held out together even if fewer samples were asked for."""


class HoldoutSplit(NamedTuple):
    """Corpus indices, in ascending order."""

    training: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, is_held_out: np.ndarray) -> "HoldoutSplit":
        return cls(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))


@lru_cache(maxsize=4)
def sample_holdout(corpus: Corpus, count: int, seed: int, is_weighted_mix: bool = False) -> HoldoutSplit:
    """Hold out whole groups of samples with one prompt, in a seeded order, until there are `count` samples.

    At least one group is left for training, and in a weighted mix one of each source.
    """
    group_of = _prompt_groups(corpus, largest=min(len(corpus) // 2, max(count, _ALWAYS_TOGETHER)))
    if is_weighted_mix or corpus.kind != "samples":  # Stored runs of other data depend on their split.
        group_of = _with_copies_together(corpus, group_of)
    _, group_of, sizes = np.unique(group_of, return_inverse=True, return_counts=True)
    order = shuffled(len(sizes), derive("holdout", seed))
    turn_of_row = np.argsort(order)[group_of]
    source_starts = np.cumsum([0, *corpus.source_rows[:-1]]) if is_weighted_mix else [0]
    candidates = np.delete(order, np.maximum.reduceat(turn_of_row, source_starts))
    num_groups = int(np.searchsorted(sizes[candidates].cumsum(), count)) + 1
    return HoldoutSplit.of(np.isin(group_of, candidates[:num_groups]))


@lru_cache(maxsize=4)
def last_of_each_source(source_rows: tuple[int, ...], count: int) -> HoldoutSplit:
    """Hold out `count` samples from the ends of the sources, by their sizes. Each keeps one for training."""
    spare = np.cumsum(np.array(source_rows) - 1)
    counts = np.diff(spare * min(count, spare[-1]) // max(spare[-1], 1), prepend=0)
    masks = [np.arange(rows) >= rows - held_out for rows, held_out in zip(source_rows, counts, strict=True)]
    return HoldoutSplit.of(np.concatenate(masks))


def _prompt_groups(corpus: Corpus, largest: int) -> np.ndarray:
    """For each sample, the first sample with its prompt.

    A prompt with more than `largest` samples, such as "Write a poem.", would fill the whole holdout.
    Each of its samples is a group of its own.
    """
    samples = np.arange(len(corpus))
    if not corpus.has_prompts:
        return samples
    group_of = _first_with_same(samples, corpus.prompt_ids)
    return np.where(np.bincount(group_of)[group_of] > largest, samples, group_of)


def _with_copies_together(corpus: Corpus, group_of: np.ndarray) -> np.ndarray:
    """Of the samples that no prompt groups, such as documents, those with the same tokens make a group."""
    alone = np.flatnonzero(np.bincount(group_of)[group_of] == 1)
    joined = group_of.copy()
    joined[alone] = _first_with_same(alone, lambda sample: corpus[sample].ids)
    return joined


def _first_with_same(samples: np.ndarray, tokens_of: Callable[[int], np.ndarray | None]) -> np.ndarray:
    """For each of the samples, the first of them with the same tokens. One that has none stands for itself."""
    first_with: dict[int, int] = {}
    firsts = samples.copy()
    for index, sample in enumerate(map(int, samples)):
        tokens = tokens_of(sample)
        if tokens is not None:
            firsts[index] = first_with.setdefault(xxhash.xxh3_64_intdigest(tokens.tobytes()), sample)
    return firsts
