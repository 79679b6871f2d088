"""Loads a whole model with its adapters, for a process that holds all of it."""

from pathlib import Path
from typing import Any

import torch

from atoll.config.train import EvalConfig
from atoll.models.adapters.starting_point import load_starting_adapter
from atoll.models.loading.weights import resident_model
from atoll.models.transforms import AddLora


def load_with_adapters(folder: Path, add_lora: AddLora | None, dtype: torch.dtype, config: EvalConfig) -> Any:
    """On the CPU, so that every kind of device draws the same adapters."""
    model = resident_model(folder, dtype, config.seed, config.trust_remote_code)
    if not add_lora:
        return model
    model = add_lora(model)
    load_starting_adapter(model, folder)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.float()  # A CPU takes any input with fp32 weights, but no fp32 input with narrower ones.
    return model
