"""Registers the Ladder architecture with transformers, so that the code in a model's folder is never run."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.models.modeling_ladder import TYPE_PREFIX, first_ladder_block, ladder_classes, sublayer

__all__ = ["family_of", "first_ladder_block", "ladder_layers", "register_for", "sublayer"]


def ladder_layers(config: Any) -> int:
    return 0 if first_ladder_block(config) is None else config.ladder_layers


def family_of(model_type: str) -> Any:
    """The config class of the stock causal model behind a type, be it a Ladder one or not. None if there is none."""
    name = model_type.removeprefix(TYPE_PREFIX)
    family = transformers.CONFIG_MAPPING[name] if name in transformers.CONFIG_MAPPING else None  # noqa: SIM401
    is_stock = family and family.__module__.startswith("transformers.")
    return family if is_stock and family in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def register_for(folder: Path) -> None:
    """If the folder holds a Ladder model, tell transformers its classes. It prefers them even to trusted code."""
    try:
        model_type = str(json.loads((folder / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        return  # transformers says what is wrong with it.
    family = family_of(model_type) if model_type.startswith(TYPE_PREFIX) else None
    if family:
        config_class, model_class = ladder_classes(family)
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
