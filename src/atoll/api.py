"""The public functions. They import nothing heavy until they are called."""

import os
from dataclasses import asdict
from typing import Any

from atoll.core.options import C, make, read_toml
from atoll.planning.auto import settle_serving, settle_training
from atoll.planning.config import PlanConfig
from atoll.reinforcement.config import RlConfig
from atoll.serving.config import GenerateConfig, ServeConfig
from atoll.training.config import TrainConfig, override
from atoll.training.result import TrainResult


def train(config: TrainConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> TrainResult:
    """Do what `atoll train` does. `config` is a `TrainConfig` or a TOML file, and `options` override it.

    A single island runs in the calling process, and sets its torch threads. Failures raise `AtollError`.
    """
    checked = settle_training(_config(TrainConfig, config, options))

    if checked.islands > 1:
        from atoll.training.launch import launch

        return launch(checked)

    from atoll.training.run import run

    return run(checked)


def rl(config: RlConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll rl` does, and return what its `--json` prints. The arguments are as for `train`."""
    checked = _config(RlConfig, config, options)

    from atoll.reinforcement.run import run

    return run(checked)


def generate(config: GenerateConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll generate` does, and return what its `--json` prints. The arguments are as for `train`."""
    checked = settle_serving(_config(GenerateConfig, config, options))

    from atoll.serving.generate import run

    return run(checked)


def serve(config: ServeConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> None:
    """Do what `atoll serve` does, until SIGTERM or Ctrl-C. The arguments are as for `train`."""
    checked = settle_serving(_config(ServeConfig, config, options))

    from atoll.serving.http.server import run

    run(checked)


def plan(config: PlanConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll plan` does, and return what its `--json` prints. The arguments are as for `train`."""
    checked = _config(PlanConfig, config, options)

    from atoll.planning.run import run

    return run(checked)


def _config(kind: type[C], config: Any, options: dict[str, Any]) -> C:
    given = asdict(config) if isinstance(config, kind) else read_toml(config) if config else {}  # type: ignore[call-overload]
    return make(kind, override(given, options))
