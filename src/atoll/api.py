"""The public functions. They import nothing heavy until they are called."""

import os
from dataclasses import asdict
from typing import Any

from atoll.training.config import TrainConfig, make, override, read_toml
from atoll.training.result import TrainResult


def train(config: TrainConfig | str | os.PathLike[str] | None = None, /, **options: Any) -> TrainResult:
    """Do what `atoll train` does. `config` is a `TrainConfig` or a TOML file, and `options` override it.

    A single island runs in the calling process, and sets its torch threads. Failures raise `AtollError`.
    """
    given = asdict(config) if isinstance(config, TrainConfig) else read_toml(config) if config else {}
    checked = make(TrainConfig, override(given, options))

    if checked.islands > 1:
        from atoll.training.launch import launch

        return launch(checked)

    from atoll.training.run import run

    return run(checked)
