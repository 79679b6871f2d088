"""TensorBoard and Weights & Biases, which are optional extras."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any, Protocol

from atoll.core.errors import UserError
from atoll.training.config import TrainConfig

_OF_A_RUN = ("loss", "lr", "grad_norm")


class Tracker(Protocol):
    def log(self, values: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


def require_trackers(config: TrainConfig) -> None:
    for name in config.report_to:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--report-to {name} needs its package. Run: pip install {name}")


def open_trackers(config: TrainConfig, folder: Path) -> list[Tracker]:
    return [_TensorBoard(folder) if name == "tensorboard" else _Wandb(config, folder) for name in set(config.report_to)]


def _curves(values: dict[str, Any]) -> dict[str, Any]:
    """Each run of a sweep gets its own."""
    suffix = f"/{values['run']}" if "run" in values else ""
    curves = {key + suffix * (key in _OF_A_RUN): value for key, value in values.items() if key not in ("step", "time")}
    curves |= {f"eval_loss/{name}": loss for name, loss in values.get("eval_losses", {}).items()}
    return {key: value for key, value in curves.items() if isinstance(value, int | float)}


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard")

    def log(self, values: dict[str, Any]) -> None:
        for key, value in _curves(values).items():
            self._writer.add_scalar(key, value, values["step"])

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: TrainConfig, folder: Path) -> None:
        import wandb

        try:
            self._run = wandb.init(name=folder.name, dir=folder, config=dataclasses.asdict(config))
        except wandb.Error as error:
            raise UserError(f"Weights & Biases did not start: {error}") from None

    def log(self, values: dict[str, Any]) -> None:
        self._run.log(_curves(values), step=values["step"])

    def close(self) -> None:
        self._run.finish()
