"""Telling, from a model's files alone, that it has not learned a token."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.quantized.tensor import dequantized
from atoll.models.loading import source
from atoll.models.loading.weights import stored_tensors

_HEADS = ("head.weight", "embed_out.weight", "output.weight", "output_layer.weight")
_SAMPLED_ROWS = 1024
_NEARLY_ZERO = 0.05
"""Of a typical row's distance from the mean row."""
_NEARLY_PARALLEL = 0.995
"""A cosine. `<|im_end|>` has 0.9996 in SmolLM2-135M, and still 0.968 in its Instruct model, which stops there."""


def has_not_learned_to_stop_at(token: int, folder: Path, model_config: Any, tokenizer: Any) -> bool:
    """A base model has not, if the token is none of its stop tokens or if its head row shows no training."""
    if token not in _stop_ids(folder, model_config, tokenizer):
        return True
    size = model_config.get_text_config().vocab_size
    with source.reading_files(f"the weights in {folder}"):
        tables = {
            name: tensor for name, tensor in stored_tensors(folder).items() if tensor.ndim == 2 and len(tensor) == size
        }
    # A tied head is saved as the embedding.
    matrices = [tensor for name, tensor in tables.items() if name.endswith(_HEADS)] or list(tables.values())
    reserved = [other for other in {*tokenizer.added_tokens_decoder, size - 1} if other != token and other < size]
    return token < size and any(_looks_untrained(matrix, token, reserved) for matrix in matrices)


def _looks_untrained(matrix: Tensor, token: int, reserved: list[int]) -> bool:
    """Rows that no data has reached decay to zero, stay the mean that resizing gave them, or all drift alike.

    They drift because every token that is never a target gets the same gradient in the head (Land and Bartolo, 2024).
    """
    sample = dequantized(matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)], torch.float32)
    mean = sample.mean(0)
    spread = (sample - mean).norm(dim=1).median()
    row = dequantized(matrix[token], torch.float32)
    # The sample's mean is a little off the whole matrix's.
    if min(row.norm(), (row - mean).norm()) < _NEARLY_ZERO * spread:
        return True
    others = dequantized(matrix[torch.tensor(reserved, dtype=torch.int64)], torch.float32)
    return bool((F.cosine_similarity(others - mean, (row - mean)[None]) > _NEARLY_PARALLEL).any())


def _stop_ids(folder: Path, model_config: Any, tokenizer: Any) -> set[int]:
    named = [tokenizer.eos_token_id, getattr(model_config.get_text_config(), "eos_token_id", None)]
    named.append(getattr(model_config, "eos_token_id", None))
    path = folder / "generation_config.json"
    if path.exists():
        with source.reading_files(str(path)):
            named.append(dict(json.loads(path.read_bytes())).get("eos_token_id"))
    return {token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)}
