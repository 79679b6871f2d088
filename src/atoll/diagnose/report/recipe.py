"""The options of a run that its report shows."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from atoll.config.options import flag

# The page is passed on, so it names what shapes the model, and never an address, a store or a prompt.
_SHOWN = (
    *("model", "base", "quantize", "data", "data_weights", "columns", "eval_data", "holdout", "seq_len"),
    *("objective", "beta", "simpo_gamma", "*desirable_weight", "teacher", "teacher_*", "distill_*"),
    *("reward", "reward_*", "loss", "group_size", "max_tokens", "temperature", "ratio_clip*", "kl", "staleness"),
    *("steps", "epochs", "batch", "lr", "min_lr*", "warmup", "schedule", "sweep"),
    *("optimizer", "adam_*", "muon_*", "zo_epsilon", "weight_decay", "clip"),
    *("lora", "lora_*", "rslora", "dora", "train_embeddings", "metric", "patience"),
    *("dtype", "layout", "pool", "pool_codec", "sync", "sync_*", "outer_*", "seed"),
)
_DEFAULT_CHOICE = "auto"


def recipe_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Each flag with its value, from the run's `config.toml`. A switch that is on has an empty value."""
    recipe = {}
    for pattern in _SHOWN:
        for option, value in config.items():
            if not fnmatchcase(option, pattern) or value is False or value in ([], _DEFAULT_CHOICE):
                continue
            values = value if isinstance(value, list) else [value]
            recipe[flag(option)] = "" if value is True else " ".join(map(_value_in_words, values))
    return recipe


def without_folders(text: str) -> str:
    """An absolute path's last part. The run may have been on another system."""
    for path in (PurePosixPath(text), PureWindowsPath(text)):
        if path.is_absolute():
            return path.name
    return text


def _value_in_words(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else without_folders(str(value))
