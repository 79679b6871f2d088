"""Which weights go into a GGUF file: a model's own bits, its values in another floating-point type, or new blocks."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor

from atoll.calibration.target import is_four_bit
from atoll.calibration.text import NO_TEXT
from atoll.config.export import ExportConfig
from atoll.config.options import listed
from atoll.core import mapped
from atoll.kernels.quantized.block_types import Q8_0, BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.loading import source
from atoll.models.loading.weights import stored_tensors

_EXPANDED_DTYPE = torch.bfloat16
"""For quantized weights of a type that GGUF lacks."""


def stored_block_types(folder: Path) -> set[BlockType]:
    tensors = stored_tensors(folder).values() if source.is_quantized(folder) else ()
    return {tensor.block_type for tensor in tensors if isinstance(tensor, QuantizedTensor)}


def foreign_types(block_types: Iterable[BlockType]) -> list[str]:
    """The names of those that GGUF lacks."""
    return sorted({each.name for each in block_types} - gguf.GGMLQuantizationType.__members__.keys())


def needs_quantizing(folder: Path, config: ExportConfig) -> bool:
    """Weights that already are what `--quantize` asks for would only lose by it."""
    if not config.quantize:
        return False
    block_types = stored_block_types(folder)
    has_own_text = config.calibrate and listed(config.calibrate) != [NO_TEXT]
    if not block_types or foreign_types(block_types) or config.quantize_size or has_own_text:
        return True
    if config.quantize == "int4":
        return not is_four_bit(stored_tensors(folder))
    if config.quantize in ("int8", "q8_0"):
        return block_types != {Q8_0}
    narrowest = min(block_types, key=lambda each: each.bits_per_weight)
    return narrowest.name.lower() != config.quantize.removesuffix("_m").removesuffix("_s")


def writable_tensors(weights: Mapping[str, Tensor], config: ExportConfig, scratch: Path) -> dict[str, Tensor]:
    """Each tensor once. Quantized ones are expanded on disk if GGUF lacks their type, or `--dtype` alone is given."""
    allocator = mapped.MmapAllocator(scratch)
    dtype = getattr(torch, config.dtype) if config.dtype else _EXPANDED_DTYPE
    first_names = {tensor: name for name, tensor in reversed(list(weights.items()))}
    tensors = {}
    for tensor, name in reversed(first_names.items()):
        is_expanded = isinstance(tensor, QuantizedTensor) and (
            foreign_types([tensor.block_type]) or (config.dtype and not config.quantize)
        )
        tensors[name] = allocator.put(tensor, dtype) if is_expanded else tensor
    return tensors
