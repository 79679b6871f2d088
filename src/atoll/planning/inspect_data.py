"""`atoll data`: cleans the data if asked to, and then says what training on the result would need."""

import os
import shutil
from pathlib import Path
from typing import Any

from atoll.config.data import DataConfig
from atoll.config.train import TrainConfig
from atoll.core.units import scaled
from atoll.data.cleaning.run import cleaned_data
from atoll.planning.auto import resolve_training_layout

_DEFAULT_RUNS = "runs"


def inspect_data(config: DataConfig) -> dict[str, Any]:
    """Cleaning needs no model. Without one it ends there, and torch is never imported."""
    with cleaned_data(config) as cleaned:
        result: dict[str, Any] = cleaned.result | {"warnings": cleaned.warnings}
        if config.cleans and not config.model:
            return result
        training = resolve_training_layout(config.for_training(**cleaned.changed_options))

        from atoll.training.dry_run import dry_run

        result = dry_run(training) | result
    folder = _nearest_existing_folder(training)
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < result["disk_bytes"]:
        result["warnings"].append(
            f"The disk is too small: training will write up to {scaled(result['disk_bytes'], 'B')}, and {folder} has "
            f"{scaled(free_bytes, 'B')} free. Free some, give the run an --out on another disk, lower "
            "--keep-checkpoints, or train adapters with --lora."
        )
    return result | {"free_disk_bytes": free_bytes}


def _nearest_existing_folder(config: TrainConfig) -> Path:
    """The one on whose disk the run's folder would be."""
    run = Path(os.path.expanduser(config.out or _DEFAULT_RUNS)).absolute()  # noqa: PTH111
    return next(folder for folder in (run, *run.parents) if os.path.isdir(folder))  # noqa: PTH112 (it never raises)
