"""Exports a checkpoint of a run into its folder, as folders that stock transformers and peft load."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from atoll.checkpoint.base import Snapshot
from atoll.config.sweep import variants
from atoll.config.train import TrainConfig, as_toml
from atoll.core.errors import UserError
from atoll.core.files import scratch_folder, write_text
from atoll.core.owned_files import publish, staging_parent
from atoll.core.progress import ProgressDisplay
from atoll.models.loading import source
from atoll.training.artifacts.base_weights import OpenBaseWeights, assemble_base, needs_base
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.sweep_results import best_run, lines_of_run, snapshot_of_run
from atoll.training.artifacts.weight_export import write_model
from atoll.training.early_stopping import checkpoint_to_export
from atoll.training.telemetry.logger import encode_line, read_lines

_QLORA_MODEL_DTYPE = torch.bfloat16
_MERGING_COPIES = 2.25
_SYNC_OPTIONS = ("stragglers", "burst", "window", "grace", "delay_profile")
_FLEET_OPTIONS = ("out", "store", "listen", "min_islands", "join", "relay", "advertise")
_STANDALONE_OPTIONS: dict[str, Any] = {"sync": "exact"} | dict.fromkeys(_SYNC_OPTIONS + _FLEET_OPTIONS)
"""With these, the options of one run of a sweep repeat it on one machine."""


def export_final(
    folder: RunDirectory,
    config: TrainConfig,
    open_weights: OpenBaseWeights | None = None,
    say: Callable[[str], None] | None = None,
) -> Snapshot:
    """Exports the last checkpoint, or under `--patience` the best, into the run's folder.

    The best run of a sweep is its model. Each of its runs also gets a folder, which with LoRA holds no merged model.
    """
    say = say or ProgressDisplay().say
    snapshot = checkpoint_to_export(config, folder, say)
    assert snapshot is not None
    runs = variants(config)
    names = list(runs)
    trust_remote_code = config.trust_remote_code
    lines = list(read_lines(folder.metrics)) if config.sweep else []
    best = snapshot_of_run(names.index(best_run(names, lines)), snapshot)
    with ExitStack() as stack:

        def stage(name: str) -> Path:
            return stack.enter_context(scratch_folder(staging_parent(folder.path / name))) / name

        scratch = stack.enter_context(scratch_folder(folder.path))
        # A machine of a pool may have only its own layers of the base model. Fetching the rest could take hours.
        lacks_base = source.has_partial_weights(folder.base) and needs_base(
            config, source.load_config(folder.base, trust_remote_code)
        )
        base, missing = (
            (None, None) if lacks_base else base_for(folder, config, trust_remote_code, scratch, open_weights)
        )
        if lacks_base:
            left_out = "the adapter is not merged" if config.lora else "the model lacks its vision or audio towers"
            say(f"This machine has only a part of the base model, so {left_out}. The run's first machine has all.")
        adapter = stage("adapter")
        model = None if (missing or lacks_base) and config.lora else stage("model")
        if model and base and source.is_quantized(base) and not _has_room_to_merge(folder, config, say):
            # An earlier merged model would not match the new adapter.
            model.mkdir()
            if (folder.path / "model").is_dir():
                publish(model, folder.path / "model", say)
            model = None
        write_model(folder, best, base, model, adapter, trust_remote_code, dtype=_QLORA_MODEL_DTYPE)
        if config.lora:
            publish(adapter, folder.path / "adapter", say)
        if model:
            publish(model, folder.path / "model", say)
        if config.sweep:
            sweep = stage("sweep")
            for index, (name, run) in enumerate(runs.items()):
                own = RunDirectory(sweep / name)
                write_text(own.config, as_toml(replace(run, **_STANDALONE_OPTIONS)))
                write_text(own.metrics, "".join(map(encode_line, lines_of_run(name, names, lines))))
                model = None if config.lora else own.path / "model"
                write_model(
                    folder, snapshot_of_run(index, snapshot), base, model, own.path / "adapter", trust_remote_code
                )
            publish(sweep, folder.path / "sweep", say)
    if missing:
        if config.lora:
            raise not_merged_error(folder.path / "adapter", missing)
        raise no_towers_error(folder.path / "model", missing)
    return snapshot


def _has_room_to_merge(folder: RunDirectory, config: TrainConfig, say: Callable[[str], None]) -> bool:
    """A merged model is several times as large as its quantized base, and goes through a scratch file of its size."""
    trusted = config.trust_remote_code
    model = source.empty_model(source.load_config(folder.base, trusted), trusted, keep_towers=True)
    needed_bytes = int(_MERGING_COPIES * model.num_parameters() * _QLORA_MODEL_DTYPE.itemsize)
    free_bytes = shutil.disk_usage(folder.path).free
    if needed_bytes > free_bytes:
        say(
            f"Merging the adapter needs {needed_bytes / 1e6:,.0f} MB of disk, and {folder.path} has "
            f"{free_bytes / 1e6:,.0f} MB free, so only the adapter is written. To get {folder.path / 'model'} too, "
            "free some and run the same command."
        )
    return needed_bytes <= free_bytes


def base_for(
    folder: RunDirectory,
    config: TrainConfig,
    trust_remote_code: bool,
    scratch: Path,
    open_weights: OpenBaseWeights | None = None,
    moved_to: str | None = None,
) -> tuple[Path | None, UserError | None]:
    """The model with the run's frozen weights, or why it cannot be had. A run without any has neither."""
    if not needs_base(config, source.load_config(folder.base, trust_remote_code)):
        return None, None
    try:
        return assemble_base(folder, scratch, open_weights, moved_to), None
    except UserError as error:
        return None, error


def not_merged_error(adapter: Path, missing: UserError) -> UserError:
    return UserError(
        f"Wrote {adapter}, but no merged model. {missing} Restore the base model, and run the same command to merge."
    )


def no_towers_error(model: Path, missing: UserError) -> UserError:
    return UserError(
        f"Wrote {model} without its vision or audio towers. {missing} Restore the base model, and run the same command."
    )
