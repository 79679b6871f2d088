"""Dropout is keyed by row and block, so that it does not depend on which island, pass or process computes them."""

import torch

from atoll.core.seeds import derive

OUTSIDE_BLOCKS = -1


def masks_key(seed: int, step: int, row: int) -> int:
    return derive(seed, "dropout", step, row)


def draw_masks(key: int | None, block: int) -> None:
    if key is not None:
        torch.manual_seed(derive(key, block))
