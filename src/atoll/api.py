"""The public functions. They import nothing heavy until they are called."""

import os
from dataclasses import asdict
from typing import Any

from atoll import preflight
from atoll.config.export import ExportConfig
from atoll.config.options import C, make, read_toml
from atoll.config.plan import PlanConfig
from atoll.config.platforms import check_platform
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import TrainConfig, override
from atoll.core.errors import UserError
from atoll.core.output import best_effort_stderr
from atoll.core.urls import refuse_url
from atoll.planning.auto import resolve_serving_layout, resolve_training_layout
from atoll.training.executors.sharded.rank_info import check_not_launched
from atoll.training.result import TrainResult


@best_effort_stderr()
def train(config: TrainConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> TrainResult:
    """Do what `atoll train` does. `config` is a `TrainConfig` or a TOML file, and `options` override it.

    A single island runs in the calling process, and sets its torch threads. Failures raise `AtollError`.
    """
    checked = _config(TrainConfig, config, options)
    preflight.check_training(checked)
    checked = resolve_training_layout(checked)
    check_platform("train", checked)

    if checked.islands > 1:
        from atoll.training.launch.islands import launch

        return launch(checked)

    from atoll.training.run import run

    return run(checked)


@best_effort_stderr()
def rl(config: RlConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll rl` does, and return what its `--json` prints. The arguments are as for `train`."""
    checked = _config(RlConfig, config, options)
    check_platform("rl", checked)
    preflight.check_rl(checked)

    from atoll.reinforcement.launch import launch

    return launch(checked)


@best_effort_stderr()
def generate(config: GenerateConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll generate` does, and return what its `--json` prints. The arguments are as for `train`."""
    check_not_launched("generate")
    checked = _config(GenerateConfig, config, options)
    refuse_url("--out", checked.out)
    preflight.check_generation(checked)
    checked = resolve_serving_layout(checked)
    check_platform("generate", checked)

    from atoll.serving.offline.generate import run

    return run(checked)


@best_effort_stderr()
def serve(config: ServeConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> None:
    """Do what `atoll serve` does, until SIGTERM or Ctrl-C. The arguments are as for `train`."""
    checked = resolve_serving_layout(_config(ServeConfig, config, options))
    check_platform("serve", checked)
    if not checked.join:
        check_not_launched("serve")

    from atoll.serving.api.server import run

    run(checked)


@best_effort_stderr()
def export(run: ExportConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll export` does, and return what its `--json` prints. `run` is its first argument, or a config."""
    check_not_launched("export")
    given = asdict(run) if isinstance(run, ExportConfig) else {"run": run}
    if "out" not in given | options:
        raise UserError("Give out: the folder to write, or for the format gguf the file.")
    checked = make(ExportConfig, given | options)

    from atoll.exporting.run import export

    return export(checked)


def plan(config: PlanConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, Any]:
    """Do what `atoll plan` does, and return what its `--json` prints. The arguments are as for `train`."""
    checked = _config(PlanConfig, config, options)

    from atoll.planning.run import run

    return run(checked)


def _config(config_class: type[C], config: Any, options: dict[str, Any]) -> C:
    given = {}
    if isinstance(config, config_class):
        given = asdict(config)  # type: ignore[call-overload]
    elif config:
        given = read_toml(config)
    return make(config_class, override(given, options))
