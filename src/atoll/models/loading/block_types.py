"""Which of a model's weights are quantized, and a meta model that shows it, for planning before any is loaded."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from atoll.core.files import cache_dir
from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.loading import source
from atoll.models.loading.weights import open_weights


def block_types_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, BlockType]:
    return {name: tensor.block_type for name, tensor in tensors.items() if isinstance(tensor, QuantizedTensor)}


def stored_block_types(folder: Path, trust_remote_code: bool = False) -> dict[str, BlockType]:
    """By the names in the stock model. It is empty for a model that is not quantized."""
    if not source.is_quantized(folder):
        return {}
    with open_weights(folder, cache_dir("scratch"), trust_remote_code=trust_remote_code) as weights:
        return block_types_of(weights)


def quantize_meta_model(model: nn.Module, block_types: Mapping[str, BlockType]) -> None:
    """In place, before adapters. Those parameters become frozen `QuantizedTensor`s, and tied ones stay tied."""
    for name, parameter in model.named_parameters():
        if name not in block_types:
            continue
        block_type = block_types[name]
        blocks = torch.empty(block_type.blocks_shape(parameter.shape), dtype=torch.uint8, device="meta")
        torch.utils.swap_tensors(parameter, nn.Parameter(QuantizedTensor(blocks, block_type, parameter.dtype), False))
