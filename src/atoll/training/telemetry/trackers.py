"""Sends metrics to TensorBoard and Weights & Biases, which are optional extras."""

import dataclasses
import importlib.util
import os
import re
import secrets
from pathlib import Path
from typing import Any, Protocol

from atoll.checkpoint.remote import RemoteStore
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.files import write_text

_PER_RUN_METRICS = ("loss", "lr", "grad_norm")
_FLUSH_S = 5


class Tracker(Protocol):
    def log(self, values: dict[str, Any]) -> None: ...

    def rewind(self, next_step: int, logged_step: int) -> None:
        """The run goes on at `next_step`, though it may have logged up to `logged_step`. Each must appear once."""

    def close(self) -> None: ...


def require_trackers(config: TrainConfig) -> None:
    for name in config.report_to:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--report-to {name} needs its package. Run: pip install {name}")


def open_trackers(config: TrainConfig, folder: Path) -> list[Tracker]:
    return [_TensorBoard(folder) if name == "tensorboard" else _Wandb(config, folder) for name in set(config.report_to)]


def _scalars(values: dict[str, Any]) -> dict[str, Any]:
    """The numbers in a line of metrics, by curve. Each run of a sweep gets its own curves."""
    suffix = f"/{values['run']}" if "run" in values else ""
    scalars = {}
    for key, value in values.items():
        if key not in ("step", "time"):
            scalars[key + suffix if key in _PER_RUN_METRICS else key] = value
    scalars |= {f"eval_loss/{name}": loss for name, loss in values.get("eval_losses", {}).items()}
    scalars |= {f"eval_metrics/{name}": value for name, value in values.get("eval_metrics", {}).items()}
    return {key: value for key, value in scalars.items() if isinstance(value, int | float)}


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", flush_secs=_FLUSH_S)
        self._mark_start(2**62)  # TensorBoard purges nothing at the first such mark, and older runs wrote none.

    def log(self, values: dict[str, Any]) -> None:
        for key, value in _scalars(values).items():
            self._writer.add_scalar(key, value, values["step"])

    def rewind(self, next_step: int, logged_step: int) -> None:
        self._mark_start(next_step)

    def close(self) -> None:
        self._writer.close()

    def _mark_start(self, step: int) -> None:
        """Readers drop the earlier events from this step on, as with `SummaryWriter`'s `purge_step`."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        assert self._writer.file_writer
        self._writer.file_writer.add_event(Event(step=step, session_log=SessionLog(status=SessionLog.START)))


class _Wandb:
    """W&B cannot take steps back, so those that a resumed run repeats keep their first values."""

    def __init__(self, config: TrainConfig, folder: Path) -> None:
        import wandb

        id_file = folder / "wandb" / "run-id"
        earlier_id = _earlier_wandb_id(id_file)
        run_id = os.environ.get("WANDB_RUN_ID") or earlier_id or _new_wandb_id(config, folder)
        settings: dict[str, Any] = {"name": folder.name, "dir": folder, "config": dataclasses.asdict(config)}
        try:
            self._run = wandb.init(id=run_id, resume="allow", allow_val_change=True, **settings)
        except wandb.Error as error:
            hint = f" If its run {run_id} was deleted, set WANDB_RUN_ID to a new id." if earlier_id else ""
            raise UserError(f"Weights & Biases did not start: {error}{hint}") from None
        write_text(id_file, f"{run_id}\n")
        self._first_step = self._run.step if self._run.resumed else 0
        # Offline, no server tells how far the run has come.
        self._follows_log = self._run.offline and run_id == earlier_id

    def log(self, values: dict[str, Any]) -> None:
        if values["step"] >= self._first_step:
            self._run.log(_scalars(values), step=values["step"])
            self._first_step = values["step"]  # An evaluation of this step may follow.
            self._follows_log = False

    def rewind(self, next_step: int, logged_step: int) -> None:
        if self._follows_log:
            self._first_step = max(self._first_step, logged_step + 1)

    def close(self) -> None:
        self._run.finish()


def _earlier_wandb_id(id_file: Path) -> str | None:
    """Without that file, the id comes from W&B's own files, whose folders are named after their start time."""
    if id_file.is_file():
        text = id_file.read_text(encoding="utf-8", errors="replace").strip()
        if re.fullmatch(r"[\w.-]{1,128}", text):
            return text
    records = sorted(id_file.parent.glob("*run-*/run-*.wandb"), key=lambda path: path.parent.name.partition("run-")[2])
    return records[-1].stem.removeprefix("run-") if records else None


def _new_wandb_id(config: TrainConfig, folder: Path) -> str:
    """With a store, a new machine that resumes from it gets the same id. A joiner has a W&B run of its own."""
    if config.store and not config.join:
        store = RemoteStore(config.store, keep=1, scratch=folder, warn=lambda _: None)
        return f"{store.id % 16**12:012x}"
    return secrets.token_hex(6)
