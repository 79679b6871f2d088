"""Which samples `--holdout` keeps for evaluation. The choice is a pure function of the corpus and the seed."""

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


@lru_cache(maxsize=4)
def sample_holdout(corpus: Corpus, count: int, seed: int) -> HoldoutSplit:
    """Hold out whole groups of samples with one prompt, in a seeded order, until there are `count` samples.

    At least one group is left for training.
    """
    group_of = _prompt_groups(corpus, largest=min(len(corpus) // 2, max(count, _ALWAYS_TOGETHER)))
    groups, sizes = np.unique(group_of, return_counts=True)
    order = shuffled(len(groups), derive("holdout", seed))
    num_groups = int(np.searchsorted(sizes[order].cumsum(), count)) + 1
    is_held_out = np.isin(group_of, groups[order[: min(num_groups, len(groups) - 1)]])
    return HoldoutSplit(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))


def _prompt_groups(corpus: Corpus, largest: int) -> np.ndarray:
    """For each sample, the first sample with its prompt.

    A prompt with more than `largest` samples, such as "Write a poem.", would fill the whole holdout.
    Each of its samples is a group of its own.
    """
    samples = np.arange(len(corpus))
    if not corpus.has_prompts:
        return samples
    first_with: dict[int, int] = {}
    group_of = samples.copy()
    for sample in range(len(corpus)):
        prompt = corpus.prompt_ids(sample)
        if prompt is not None:
            group_of[sample] = first_with.setdefault(xxhash.xxh3_64_intdigest(prompt.tobytes()), sample)
    return np.where(np.bincount(group_of)[group_of] > largest, samples, group_of)
