"""The activation memory that one block keeps for backward, measured on a dummy model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from atoll.kernels.reference.packed_attention import MAX_UNTILED_LENGTH
from atoll.models.fused import Fuse
from atoll.models.packing import pack
from atoll.models.staged import StagedModel
from atoll.models.transforms import blocks

_TRIAL_LENGTHS = (4, 8, 12)
_PACKING_OVERHEAD = 1.25
"""Sequences of unequal lengths, or with a shared prefix, are copied on their way through attention."""


@dataclass(frozen=True)
class ActivationFootprint:
    """The bytes of the largest block, as a polynomial in a micro-batch's tokens."""

    per_micro_batch: int
    per_token: int
    per_pair: int
    """For each pair of tokens in one sequence, where attention is not fused."""
    tiles: bool = False
    """Whether long sequences go through attention in tiles, so that only short ones have all their pairs at once."""

    def per_token_in(self, seq_len: int) -> int:
        return self.per_token + self.per_pair * (min(seq_len, MAX_UNTILED_LENGTH) if self.tiles else seq_len)

    def micro_batch_bytes(self, tokens: int, seq_len: int) -> int:
        return self.per_micro_batch + max(tokens, seq_len) * self.per_token_in(seq_len)


def measure_footprint(staged: StagedModel) -> ActivationFootprint:
    """It fuses the dummy model in place, and runs one block of each kind."""
    kinds = {str([p.shape for p in block.parameters()]): index for index, block in enumerate(staged.blocks)}
    staged.model.train(staged.traits.random)
    counts = []
    for index in kinds.values():
        Fuse(staged.backend, staged.traits.packed)(staged.blocks[index])
        counts.append([_kept_bytes(staged, index, length) for length in _TRIAL_LENGTHS])
    per_pair, per_token, per_micro_batch = (
        np.polyfit(_TRIAL_LENGTHS, np.max(counts, axis=0), 2).clip(0).round().tolist()
    )
    # The measured sequences are too short to need a sliding window's mask.
    has_window = getattr(staged.model.config.get_text_config(), "sliding_window", None)
    mask_bytes = 5 if has_window else 0
    tiles = staged.traits.packed and not staged.traits.random
    return ActivationFootprint(
        int(per_micro_batch), int(_PACKING_OVERHEAD * per_token), int(per_pair) + mask_bytes, tiles
    )


def estimate_footprint(model: Any) -> ActivationFootprint:
    """For a model that cannot be staged. It errs on the high side, and counts whole logits."""
    layers = blocks(model) or [model]
    vocabulary = len(model.get_input_embeddings().weight)
    matrices = [p for layer in layers for p in layer.parameters() if p.ndim > 1]
    floats_per_token = 2 * sum(sum(p.shape[-2:]) for p in matrices) + 3 * vocabulary
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
    return ActivationFootprint(
        per_micro_batch=2 * sum(p.numel() for p in matrices) // len(layers),
        per_token=4 * floats_per_token // len(layers),
        per_pair=12 * heads,
    )


def _kept_bytes(staged: StagedModel, index: int, length: int) -> int:
    packing = pack([(np.arange(length + 1), np.ones(length + 1, bool))], staged.backend.device)
    hidden, calls = staged.enter(packing)
    hidden = hidden.new_ones(1, length, staged.traits.widths[index - 1]) if index else hidden.detach()
    kept: set[torch.UntypedStorage] = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.add(tensor.untyped_storage()), lambda _: _):
        staged.block(index, hidden.requires_grad_(), calls[index])
    return sum(storage.nbytes() for storage in kept - {p.untyped_storage() for p in staged.model.parameters()})
