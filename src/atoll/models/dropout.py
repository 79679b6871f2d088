"""Dropout is seeded by sample and block, so it does not depend on the island, micro-batch or rank that runs them."""

import torch

from atoll.core.seeds import derive

OUTSIDE_BLOCKS = -1


def sample_dropout_seed(seed: int, step: int, sample: int) -> int:
    return derive(seed, "dropout", step, sample)


def seed_dropout(key: int | None, block: int) -> None:
    if key is not None:
        torch.manual_seed(derive(key, block))
