"""Train, fine-tune and serve Hugging Face language models on the machines you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from atoll.core.errors import AtollError, UserError

if TYPE_CHECKING:
    from atoll.api import (
        GenerateConfig,
        PlanConfig,
        RlConfig,
        ServeConfig,
        TrainConfig,
        TrainResult,
        generate,
        plan,
        rl,
        serve,
        train,
    )

__all__ = [
    "AtollError",
    "GenerateConfig",
    "PlanConfig",
    "RlConfig",
    "ServeConfig",
    "TrainConfig",
    "TrainResult",
    "UserError",
    "generate",
    "plan",
    "rl",
    "serve",
    "train",
]


def __getattr__(name: str) -> Any:
    # Late, so that `atoll --help` answers at once.
    if name in __all__:
        return getattr(import_module("atoll.api"), name)
    raise AttributeError(f"module 'atoll' has no attribute {name!r}")
