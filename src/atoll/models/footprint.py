"""What one block keeps for backward, counted on a stand-in as it runs the model's own code."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from atoll.models.attention import LONGEST_SQUARE
from atoll.models.fused import Fuse
from atoll.models.packing import pack
from atoll.models.staged import StagedModel
from atoll.models.transforms import blocks

_LENGTHS = (4, 8, 12)
_PACKING = 1.25
"""Rows of unequal lengths, or with a shared prefix, are copied on their way through attention."""


@dataclass(frozen=True)
class ActivationFootprint:
    """In bytes, of the largest block."""

    per_pass: int
    per_token: int
    per_pair: int
    """Of tokens in one row, where attention is not fused."""
    tiles: bool = False
    """Whether only short rows have all their pairs at once."""

    def per_token_in(self, row: int) -> int:
        return self.per_token + self.per_pair * (min(row, LONGEST_SQUARE) if self.tiles else row)

    def of_pass(self, tokens: int, row: int) -> int:
        return self.per_pass + max(tokens, row) * self.per_token_in(row)


def measure(opened: StagedModel) -> ActivationFootprint:
    """It uses up the stand-in."""
    kinds = {str([p.shape for p in block.parameters()]): index for index, block in enumerate(opened.blocks)}
    opened.model.train(opened.traits.random)
    counts = []
    for index in kinds.values():
        Fuse(opened.kernels, opened.traits.packed)(opened.blocks[index])
        counts.append([_kept_bytes(opened, index, length) for length in _LENGTHS])
    per_pair, per_token, per_pass = np.polyfit(_LENGTHS, np.max(counts, axis=0), 2).clip(0).round().tolist()
    # A row this short needs no mask for its window.
    mask = 5 * bool(getattr(opened.model.config.get_text_config(), "sliding_window", None))
    tiles = opened.traits.packed and not opened.traits.random
    return ActivationFootprint(int(per_pass), int(_PACKING * per_token), int(per_pair) + mask, tiles)


def guess(model: Any) -> ActivationFootprint:
    """For a model that cannot be cut open. It errs on the high side, and counts whole logits."""
    layers = blocks(model) or [model]
    vocabulary = len(model.get_input_embeddings().weight)
    matrices = [p for layer in layers for p in layer.parameters() if p.ndim > 1]
    values = 2 * sum(sum(p.shape[-2:]) for p in matrices) + 3 * vocabulary
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
    return ActivationFootprint(
        2 * sum(p.numel() for p in matrices) // len(layers), 4 * values // len(layers), 12 * heads
    )


def _kept_bytes(opened: StagedModel, index: int, length: int) -> int:
    packing = pack([(np.arange(length + 1), np.ones(length + 1, bool))], opened.kernels.device)
    hidden, calls = opened.enter(packing)
    hidden = hidden.new_ones(1, length, opened.traits.widths[index - 1]) if index else hidden.detach()
    kept: set[torch.UntypedStorage] = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.add(tensor.untyped_storage()), lambda _: _):
        opened.block(index, hidden.requires_grad_(), calls[index])
    return sum(storage.nbytes() for storage in kept - {p.untyped_storage() for p in opened.model.parameters()})
