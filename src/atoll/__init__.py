"""Train, fine-tune and serve Hugging Face language models on the machines you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from atoll.core.errors import AtollError, UserError

if TYPE_CHECKING:
    from atoll.api import (
        ExportConfig,
        GenerateConfig,
        PlanConfig,
        RlConfig,
        ServeConfig,
        TrainConfig,
        TrainResult,
        export,
        generate,
        plan,
        rl,
        serve,
        train,
    )

__all__ = [
    "AtollError",
    "ExportConfig",
    "GenerateConfig",
    "PlanConfig",
    "RlConfig",
    "ServeConfig",
    "TrainConfig",
    "TrainResult",
    "UserError",
    "export",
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
