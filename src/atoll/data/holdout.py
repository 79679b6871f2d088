"""Which rows `--holdout` keeps for evaluation. The choice is a pure function of the corpus and the seed."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.data.order import shuffled

_ALWAYS_TOGETHER = 100
"""So many rows with one prompt are held out together even if fewer rows were asked for."""


class HoldoutSplit(NamedTuple):
    """Row numbers, in rising order."""

    training: np.ndarray
    held_out: np.ndarray


@lru_cache(maxsize=4)
def sample_holdout(corpus: Corpus, count: int, seed: int) -> HoldoutSplit:
    """Whole groups of rows with one prompt, in a seeded order, until there are `count` rows. One group is left."""
    group_of = _groups(corpus, largest=min(len(corpus) // 2, max(count, _ALWAYS_TOGETHER)))
    groups, sizes = np.unique(group_of, return_counts=True)
    order = shuffled(len(groups), derive("holdout", seed))
    num_groups = int(np.searchsorted(sizes[order].cumsum(), count)) + 1
    is_held_out = np.isin(group_of, groups[order[: min(num_groups, len(groups) - 1)]])
    return HoldoutSplit(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))


def _groups(corpus: Corpus, largest: int) -> np.ndarray:
    """For each row, the first row with its prompt.

    A prompt with more than `largest` rows, such as "Write a poem.", would swallow the split. Its rows stand alone.
    """
    rows = np.arange(len(corpus))
    if not corpus.has_prompts:
        return rows
    first_with: dict[int, int] = {}
    group_of = rows.copy()
    for row in range(len(corpus)):
        prompt = corpus.prompt_ids(row)
        if prompt is not None:
            group_of[row] = first_with.setdefault(xxhash.xxh3_64_intdigest(prompt.tobytes()), row)
    return np.where(np.bincount(group_of)[group_of] > largest, rows, group_of)
