"""LoRA dropout whose mask is a function of the layer and of each token's key, so that samples stay packed.

A token's mask is a window of one fixed random table, at an offset that is hashed from the two. That takes one gather,
so backward makes the mask again and keeps none.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from atoll.core.device import upload
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.models.dropout import TOKEN_KEY_BITS
from atoll.models.packing import current_packing

_TABLE_BITS = 18
_TABLE_SIZE = 1 << _TABLE_BITS


class KeyedDropout(nn.Module):
    """Takes the place of an adapter's `nn.Dropout`. It acts if the packing has keys, whatever the module's mode."""

    def __init__(self, probability: float, layer_name: str) -> None:
        super().__init__()
        self.probability = probability
        self.input_columns: tuple[tuple[int, int], ...] | None = None
        """The starts and stops of this rank's part of the input, if tensor parallelism has split that."""
        self._layer_name = layer_name
        self._multiplier = derive("lora dropout", layer_name) % (1 << TOKEN_KEY_BITS) | 1

    def forward(self, x: Tensor) -> Tensor:
        keys = self.keys_for(x.shape[:-1].numel())
        return x if keys is None else x * self.mask(keys, x).view(x.shape) / (1 - self.probability)

    def keys_for(self, num_tokens: int) -> Tensor | None:
        """Of the current forward pass, or None if that has no dropout."""
        packing = current_packing(None)
        keys = packing.lora_dropout_keys if packing else None
        if keys is not None and len(keys) != num_tokens:
            raise UserError(
                f"LoRA dropout needs layers that see each token once, and {self._layer_name} does not. "
                "Leave that layer out of --lora-targets, or give --lora-dropout 0."
            )
        return keys

    def mask(self, keys: Tensor, like: Tensor) -> Tensor:
        """Ones and zeros, with a row for each key, and the width and type of `like`."""
        offsets = (keys * self._multiplier >> TOKEN_KEY_BITS - _TABLE_BITS) & _TABLE_SIZE - 1
        columns = self.input_columns or ((0, like.shape[-1]),)
        table = _table(self.probability, max(stop for _, stop in columns), like.dtype, like.device)
        parts = [table[start:].unfold(0, stop - start, 1)[offsets] for start, stop in columns]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


@lru_cache(maxsize=16)
def _table(probability: float, overlap: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It wraps around, and has exactly the expected number of zeros, so every column is dropped equally often."""
    # numpy promises the same raw bits in every release, and does not promise that of its distributions.
    order = np.argsort(np.random.PCG64(0).random_raw(_TABLE_SIZE))
    is_kept = np.resize(order >= round(probability * _TABLE_SIZE), _TABLE_SIZE + overlap)
    return upload(torch.from_numpy(is_kept).to(dtype), device)
