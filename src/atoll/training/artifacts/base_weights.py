"""The frozen weights that an export needs: those that an adapter is merged into, and a multimodal model's towers."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.files import link_file
from atoll.models.adapters.starting_folder import starting_folder
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.loading import hub, source
from atoll.models.loading.multimodal import is_multimodal
from atoll.models.loading.portable import COMPANION_FILES
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import Job, model_id


def needs_base(config: TrainConfig, model_config: Any) -> bool:
    """Whether the exported model has weights that the checkpoints lack."""
    return bool(config.lora) or is_multimodal(model_config)


class OpenBaseWeights:
    """The base model's files, held open while a run trains, so that they outlive their folder."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        # Only Linux can open a file anew by its descriptor. Elsewhere the export finds the base model by its name.
        is_held = sys.platform == "linux" and needs_base(job.config, job.inputs.model_config)
        is_whole = not source.has_partial_weights(job.inputs.folder)
        paths = source.weight_files(job.inputs.folder) if is_held and is_whole else []
        self._files = {path.name: stack.enter_context(path.open("rb")) for path in paths}
        self._versions = [_size_and_mtime(file) for file in self._files.values()]

    def paths(self) -> dict[str, Path]:
        """The open files by name. It is empty if one of them has been written to since."""
        if self._versions != [_size_and_mtime(file) for file in self._files.values()]:
            return {}
        return {name: Path(f"/dev/fd/{file.fileno()}") for name, file in self._files.items()}


def assemble_base(
    folder: RunDirectory, scratch: Path, open_weights: OpenBaseWeights | None = None, moved_to: str | None = None
) -> Path:
    """A model folder with the weights and the config that the run trained on. `UserError` says why there is none."""
    if source.weight_files(folder.base) and not source.has_partial_weights(folder.base):
        return folder.base
    weights = open_weights.paths() if open_weights else {}
    if not weights:
        if not moved_to or source.is_quantized(folder.base):
            source.refuse_partial_weights(folder.base)
        base = _find_base(folder, moved_to)
        companions = [base / name for name in COMPANION_FILES if (base / name).is_file()]
        weights = {path.name: path for path in [*source.weight_files(base), *companions]}
    # The config is the run's own copy, since the one beside the weights may have been edited.
    links = {path.name: path for path in [folder.base / "config.json", *folder.base.glob("*.py")]} | weights
    assembled = scratch / "base"
    assembled.mkdir()
    for name, path in links.items():
        link_file(assembled / name, path)
    return assembled


def find_cached_base(model: str, identity: str) -> Path | None:
    """For a run that recorded no commit: the downloaded commit of its hub model that has its weights."""
    named = hub.parse(model)
    for snapshot in hub.cached_snapshots(named.name) if named and not named.revision else []:
        if all(path.exists() for path in source.weight_files(snapshot)) and model_id(model, snapshot) == identity:
            return snapshot
    return None


def _find_base(folder: RunDirectory, moved_to: str | None) -> Path:
    config = folder.read_config()
    start = read_starting_point(folder.base)
    identity = start.base_id or folder.identity().get("model")
    name = moved_to or start.base or config.model or ""
    if Path(name).is_absolute() and not Path(name).exists():
        raise UserError(f"The base model {name} is gone.")
    if start.model_id and not start.base_id:
        # The run's adapter or its added tokens have changed the weights, so they are derived again.
        model, named_base = (config.model or "", name) if start.adapter else (name, None)
        base = starting_folder(model, named_base, config.add_tokens, trust_remote_code=config.trust_remote_code)
    else:
        base = find_cached_base(name, identity or "") or source.resolve(name)
    if identity and model_id(name, base) != identity:
        raise UserError(f"{name} no longer has the weights that this run's adapter was trained on.")
    return base


def _size_and_mtime(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
