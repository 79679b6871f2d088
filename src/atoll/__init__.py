"""Train, fine-tune and serve Hugging Face language models on the machines you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from atoll.core.errors import AtollError, StopTraining, UserError

if TYPE_CHECKING:
    from atoll.api.background import Server
    from atoll.api.public import evaluate, export, generate, plan, prepare_data, relay, rl, serve, start_server, train
    from atoll.config.data import DataConfig
    from atoll.config.export import ExportConfig
    from atoll.config.plan import PlanConfig
    from atoll.config.relay import RelayConfig
    from atoll.config.rl import RlConfig
    from atoll.config.serve import GenerateConfig, ServeConfig
    from atoll.config.train import EvalConfig, TrainConfig
    from atoll.models.rows import Rows
    from atoll.training.objectives.base import Objective
    from atoll.training.result import TrainResult

__all__ = [
    "AtollError",
    "DataConfig",
    "EvalConfig",
    "ExportConfig",
    "GenerateConfig",
    "Objective",
    "PlanConfig",
    "RelayConfig",
    "RlConfig",
    "Rows",
    "ServeConfig",
    "Server",
    "StopTraining",
    "TrainConfig",
    "TrainResult",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "plan",
    "prepare_data",
    "relay",
    "rl",
    "serve",
    "start_server",
    "train",
]
_MODULES_WITH_TORCH = {"Objective": "atoll.training.objectives.base", "Rows": "atoll.models.rows"}


def __getattr__(name: str) -> Any:
    # Late, so that `atoll --help` answers at once.
    if name not in __all__:
        raise AttributeError(f"module 'atoll' has no attribute {name!r}")
    if name in _MODULES_WITH_TORCH:
        return getattr(import_module(_MODULES_WITH_TORCH[name]), name)
    return getattr(import_module("atoll.api.public" if name.islower() else "atoll.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
