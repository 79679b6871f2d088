"""Writes any model as a folder that transformers loads, in a floating-point type."""

from pathlib import Path

import torch

from atoll.core import mapped
from atoll.models.adapters.peft_model import save_derived, save_small_files
from atoll.models.loading import portable, source
from atoll.models.loading.weights import make_writable, mapped_model


def write_float_folder(folder: Path, out: Path, dtype: str, trust_remote_code: bool) -> None:
    """A few rows are in memory at a time. Quantized weights are expanded."""
    allocator = mapped.MmapAllocator(out.parent)
    model = mapped_model(folder, allocator, trust_remote_code=trust_remote_code, keep_towers=True)
    make_writable(model, allocator, getattr(torch, dtype))
    tokenizer = source.load_tokenizer(folder, trust_remote_code)
    save_derived(model, out, allocator)
    save_small_files(tokenizer, [folder], out)
    portable.add_legacy_keys(out, model.config, tokenizer)
