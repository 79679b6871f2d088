"""The content of an `adapter_config.json`, as peft's config object."""

import copy
from collections.abc import Mapping
from typing import Any

_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""Others, such as PiSSA's and OLoRA's, subtract the new adapter from the base model's weights."""
_OF_THE_INIT = ("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config")
_NOT_FOR_A_NEW_ADAPTER = (
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "trainable_token_indices",
    *_OF_THE_INIT,
)
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)


def peft_config(settings: Mapping[str, Any]) -> Any:
    from peft import PeftConfig

    if settings.get("megatron_config"):
        # peft would import whatever module the settings name.
        raise ValueError("it is for Megatron's layers")
    return PeftConfig.from_peft_type(**copy.deepcopy(dict(settings)))


def config_to_continue(settings: Mapping[str, Any]) -> Any:
    """For layers whose values are filled in afterwards: nothing is derived from the base model, or changed in it."""
    kept = {key: value for key, value in settings.items() if key not in _NOT_FOR_A_NEW_ADAPTER}
    if "init_lora_weights" in kept:
        kept["init_lora_weights"] = True
    return peft_config(kept | {"inference_mode": False})


def restore_settings(config: Any, settings: Mapping[str, Any]) -> None:
    """Before saving: what training has set aside, and peft needs to load the adapter on the original base model."""
    if settings:
        original = peft_config(settings)
        for key in ("init_lora_weights", *_OF_THE_INIT, *dropout_keys(settings)):
            if hasattr(original, key):
                setattr(config, key, getattr(original, key))


def is_lora(settings: Mapping[str, Any]) -> bool:
    return settings.get("peft_type") == "LORA"


def is_prompt_learning(settings: Mapping[str, Any]) -> bool:
    return "num_virtual_tokens" in settings


def is_plain_lora(settings: Mapping[str, Any]) -> bool:
    """Whether each adapted layer adds a scaled product of two matrices, and does nothing else."""
    return is_lora(settings) and not any(settings.get(key) for key in _VARIANTS)


def rank_of(settings: Mapping[str, Any]) -> int:
    """As `--lora` takes it. Kinds of adapter that have no rank count as rank 1."""
    rank = settings.get("r")
    return min(rank, 4096) if isinstance(rank, int) and rank > 0 else 1


def init_changes_base(settings: Mapping[str, Any]) -> bool:
    return settings.get("init_lora_weights", True) not in _PLAIN_INITS


def dropout_keys(settings: Mapping[str, Any]) -> list[str]:
    return [key for key, value in settings.items() if key.endswith("dropout") and value]
