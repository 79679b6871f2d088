"""Dropout is seeded by sample and block, so it does not depend on the island, micro-batch or rank that runs them."""

import numpy as np
import torch

from atoll.core.seeds import derive

OUTSIDE_BLOCKS = -1
TOKEN_KEY_BITS = 31
"""The product of two such numbers fits an int64."""


def sample_dropout_seed(seed: int, step: int, sample: int) -> int:
    return derive(seed, "dropout", step, sample)


def token_keys(ids: np.ndarray, seed: int) -> np.ndarray:
    """For LoRA dropout: a hash of the step's `seed` and of the sample up to each token.

    Samples that begin alike have equal keys there, so their shared prefix is still computed once.
    """
    positions = np.arange(len(ids), dtype=np.uint64)
    prefixes = np.cumsum(_mix(positions << 32 | ids.astype(np.uint64)), dtype=np.uint64)
    return (_mix(prefixes + np.uint64(seed)) >> 64 - TOKEN_KEY_BITS).astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def seed_dropout(key: int | None, block: int) -> None:
    if key is not None:
        torch.manual_seed(derive(key, block))
