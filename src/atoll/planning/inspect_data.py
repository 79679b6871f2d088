"""`atoll data`: cleans the data if asked to, and then says what training on the result would need."""

import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from atoll.config.data import DataConfig
from atoll.config.layout import is_auto
from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.config.train import TrainConfig
from atoll.core.units import scaled
from atoll.data.cleaning.run import cleaned_data
from atoll.planning.auto import resolve_training_layout

_DEFAULT_RUNS = "runs"
_POOL_HINT = (
    "The model does not fit in memory. With more machines, --pool may be faster than offloading. "
    "To compare, describe them in --hardware."
)


def inspect_data(config: DataConfig) -> dict[str, Any]:
    """Cleaning needs no model. Without one it ends there, and torch is never imported."""
    with cleaned_data(config) as cleaned:
        result: dict[str, Any] = cleaned.result | {"warnings": cleaned.warnings}
        if config.cleans and not config.model:
            return result
        given = config.for_training(**cleaned.changed_options)
        training = resolve_training_layout(given if is_auto(given.layout) else replace(given, hardware=None))

        from atoll.training.dry_run import dry_run

        result = dry_run(training) | result
        result["comparison"] = None
        if config.hardware:
            result["comparison"] = _compare(given, result, is_temporary=config.cleans and not config.output_file)
        elif result["block_by_block"]:
            result["notes"].append(_POOL_HINT)
    folder = _nearest_existing_folder(training)
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < result["disk_bytes"]:
        result["warnings"].append(
            f"The disk is too small: training will write up to {scaled(result['disk_bytes'], 'B')}, and {folder} has "
            f"{scaled(free_bytes, 'B')} free. Free some, give the run an --out on another disk, lower "
            "--keep-checkpoints, or train adapters with --lora."
        )
    return result | {"free_disk_bytes": free_bytes}


def _compare(given: TrainConfig, result: dict[str, Any], is_temporary: bool) -> dict[str, Any] | None:
    """Whether a pool, replicas or one machine is fastest on `--hardware`. If that is not planned, a note says why."""
    from atoll.planning.compare.result import why_not_compared
    from atoll.planning.compare.training import compare_training
    from atoll.planning.hardware.find import find_cluster
    from atoll.planning.read_model import planned_model
    from atoll.planning.workload import find_workload
    from atoll.training.job import DEFAULT_MODEL
    from atoll.training.job.prepare import with_lora_if_quantized

    options = asdict(with_lora_if_quantized(given))
    options |= {"model": given.model or DEFAULT_MODEL, "seq_len": result["seq_len"]}
    if not given.data:
        options |= {"steps": result["steps"], "epochs": None}
    config = make(PlanConfig, options)
    cluster = find_cluster(config, None)
    if reason := why_not_compared(config, cluster):
        result["notes"].append(reason)
        return None
    config, shape = planned_model(config)
    run = find_workload(config, shape, cluster)
    if is_temporary:  # The cleaned rows were not saved, so the commands cannot name their files.
        config = replace(config, data="YOUR_CLEANED_DATA", data_weights=None)
    return compare_training(config, run, cluster)


def _nearest_existing_folder(config: TrainConfig) -> Path:
    """The one on whose disk the run's folder would be."""
    run = Path(os.path.expanduser(config.out or _DEFAULT_RUNS)).absolute()  # noqa: PTH111
    return next(folder for folder in (run, *run.parents) if os.path.isdir(folder))  # noqa: PTH112 (it never raises)
