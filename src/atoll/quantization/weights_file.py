"""The file of a model that atoll has quantized: safetensors, in which a quantized tensor is stored as its blocks."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor

from atoll.core.formats import Versioned, check_format
from atoll.core.tensor_file import open_tensors, stream_tensors, write_tensors
from atoll.kernels.quantized.block_types import block_type_named
from atoll.kernels.quantized.tensor import QuantizedTensor

NAME = "quantized.safetensors"
"""Not transformers' name for weights, since it cannot read these."""
FORMAT = 1
_KEY = "atoll"


class _Header(msgspec.Struct):
    format: int
    block_types: dict[str, str]


def write_quantized(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_tensors(path, *_as_stored(tensors))


def stream_quantized(path: Path, like: Mapping[str, Tensor], pieces_of: Callable[[str], Iterable[Tensor]]) -> None:
    """As `stream_tensors`. The pieces of a quantized tensor are its blocks."""
    stored, metadata = _as_stored(like)
    stream_tensors(path, stored, pieces_of, metadata)


def _as_stored(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    stored = dict(tensors)
    block_types = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor):
            stored[name] = tensor.blocks
            block_types[name] = tensor.block_type.name
    return stored, {_KEY: msgspec.json.encode(_Header(FORMAT, block_types)).decode()}


def open_quantized(path: Path) -> dict[str, Tensor]:
    """Mapped tensors. A malformed file raises `SafetensorError`, `KeyError` or `ValueError`."""
    tensors = open_tensors(path)
    with safe_open(path, "np") as file:
        text = (file.metadata() or {})[_KEY]
    check_format(path, msgspec.json.decode(text, type=Versioned).format, FORMAT)
    for name, type_name in msgspec.json.decode(text, type=_Header).block_types.items():
        block_type = block_type_named(type_name)
        blocks = tensors[name]
        if blocks.dtype != torch.uint8 or blocks.ndim < 2 or blocks.shape[-1] % block_type.num_bytes:
            raise ValueError(f"{name} does not hold whole blocks of {type_name}.")
        tensors[name] = QuantizedTensor(blocks, block_type)
    return tensors
