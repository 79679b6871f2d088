"""Train, fine-tune and serve Hugging Face language models on the machines you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from atoll.core.errors import AtollError, UserError

if TYPE_CHECKING:
    from atoll.api import (
        GenerateConfig,
        PlanConfig,
        ServeConfig,
        TrainConfig,
        TrainResult,
        generate,
        plan,
        serve,
        train,
    )

__all__ = [
    "AtollError",
    "GenerateConfig",
    "PlanConfig",
    "ServeConfig",
    "TrainConfig",
    "TrainResult",
    "UserError",
    "generate",
    "plan",
    "serve",
    "train",
]


def __getattr__(name: str) -> Any:
    # Late, so that `atoll --help` answers at once.
    if name in __all__:
        return getattr(import_module("atoll.api"), name)
    raise AttributeError(f"module 'atoll' has no attribute {name!r}")
