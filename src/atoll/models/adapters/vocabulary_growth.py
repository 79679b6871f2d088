"""New tokens in a tokenizer, and rows for them in a model's embedding and head."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AddedToken

from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor, set_data
from atoll.quantization.encoders import ENCODERS
from atoll.quantization.rounding import quantize

_TYPICAL_ROWS = 4096


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> dict[int, list[int]]:
    """For the id of each token that is new, the ids that spelled its text before."""
    known = tokenizer.get_vocab()
    spellings = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens if token not in known}
    # Adding a token again would replace its settings, and a special token would then show in completions.
    added = tokenizer.get_added_vocab()
    missing = [token for token in tokens if token not in added]
    # Not special, so that they stay in a decoded completion.
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in missing])
    return {tokenizer.convert_tokens_to_ids(token): ids for token, ids in spellings.items()}


@torch.no_grad()
def resize_vocabulary(
    model: Any, size: int, spellings: Mapping[int, Sequence[int]], allocator: mapped.MmapAllocator
) -> None:
    """The rows of a token in `spellings` become the mean of its pieces' rows, and other new rows a mean of old ones.

    Nothing is drawn at random, so every machine gets the same model.
    """
    old_size = len(model.get_input_embeddings().weight)
    if size == old_size and not spellings:
        return
    stored = [weight.detach() for weight in _ends(model)]
    expand_ends(model, allocator)
    if size != old_size:
        model.resize_token_embeddings(size, mean_resizing=False)
    head = model.get_output_embeddings()
    for tensor in {model.get_input_embeddings().weight, head.weight, head.bias} - {None}:
        tensor.data = allocator.put(tensor)
        _fill_new_rows(tensor, old_size, spellings)
    new_ids = sorted({*spellings, *range(old_size, size)})
    for weight, before in zip(_ends(model), stored, strict=True):
        # A tied head has been packed with the embedding.
        if not isinstance(before, QuantizedTensor) or isinstance(weight, QuantizedTensor):
            continue
        if before.block_type in ENCODERS:  # A rare type, which atoll only reads, stays expanded.
            _pack_again(weight, before, new_ids, allocator)


def expand_ends(model: Any, allocator: mapped.MmapAllocator) -> None:
    """Dequantizes the embedding and the head to disk, for code that writes to them or to copies of their rows."""
    for weight in _ends(model):
        if isinstance(weight, QuantizedTensor):
            set_data(weight, allocator.put(weight))


def _fill_new_rows(tensor: Tensor, old_size: int, spellings: Mapping[int, Sequence[int]]) -> None:
    old = tensor[:old_size]
    typical = old[:: max(old_size // _TYPICAL_ROWS, 1)].double().mean(0)
    tensor[old_size:] = typical.to(tensor.dtype)
    for token, pieces in spellings.items():
        known = [piece for piece in pieces if piece < len(old)]
        if known:
            tensor[token] = old[known].double().mean(0).to(tensor.dtype)


def _ends(model: Any) -> tuple[Tensor, Tensor]:
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


def _pack_again(weight: Tensor, before: QuantizedTensor, new_ids: list[int], allocator: mapped.MmapAllocator) -> None:
    """Only the new rows are quantized. The others keep their bits."""
    blocks = allocator.zeros((len(weight), before.blocks.shape[1]), torch.uint8)
    mapped.copy(blocks[: len(before)], before.blocks[: len(blocks)])
    if new_ids:
        blocks[new_ids] = quantize(weight[new_ids], before.block_type).blocks
    set_data(weight, before.with_blocks(blocks))
