"""Writes any model as a folder that transformers loads, in a floating-point type."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.models.adapters.peft_model import save_derived, save_small_files
from atoll.models.loading import portable, source
from atoll.models.loading.weights import make_writable, mapped_model


def write_float_folder(folder: Path, out: Path, dtype: str, trust_remote_code: bool) -> None:
    """A few rows are in memory at a time. Quantized weights are expanded."""
    allocator = mapped.MmapAllocator(out.parent)
    model = mapped_model(folder, allocator, trust_remote_code=trust_remote_code, keep_towers=True)
    make_writable(model, allocator, getattr(torch, dtype))
    if dtype == "float16":
        _require_finite_in_float16(model.named_parameters())
    tokenizer = source.load_tokenizer(folder, trust_remote_code)
    save_derived(model, out, allocator)
    save_small_files(tokenizer, [folder], out)
    portable.add_legacy_keys(out, model.config, tokenizer)


def _require_finite_in_float16(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """The export's check would miss a weight that its text does not use, such as a rare token's."""
    for name, tensor in tensors:
        if any(chunk.isinf().any() for (chunk,) in mapped.chunks(tensor.detach())):
            raise UserError(f"Some values of {name} are too large for float16. Give --dtype bfloat16 or float32.")
