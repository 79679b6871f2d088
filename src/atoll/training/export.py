"""From a checkpoint to folders that stock transformers and peft load."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import read
from atoll.core.errors import UserError
from atoll.core.files import replace_folder, scratch_beside, write_text
from atoll.core.progress import Display
from atoll.models import source
from atoll.training.config import TrainConfig, as_toml
from atoll.training.folder import RunFolder
from atoll.training.journal import as_line, read_lines
from atoll.training.stock import write_model
from atoll.training.sweep_results import best_run, lines_of, snapshot_of
from atoll.training.variants import variants

# What transformers would load beside the new files or in their place, and what describes another architecture.
_OLD_EXPORT = re.compile(
    r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|additional_chat_templates"
    r"|(adapter_config|special_tokens_map|added_tokens|chat_template)\.json|modeling_ladder\.py|README_LADDER\.md"
)
_OF_THE_CODE = ("stragglers", "burst", "window", "grace", "delay_profile")
_OF_THE_FLEET = ("out", "store", "listen", "min_islands", "join", "advertise")
_ON_ITS_OWN: dict[str, Any] = {"sync": "exact"} | dict.fromkeys(_OF_THE_CODE + _OF_THE_FLEET)
"""With these, the options of one run of a sweep repeat it on one machine."""


def _is_exported(path: Path) -> bool:
    return (path / "adapter_config.json").exists() if path.name == "adapter" else bool(_OLD_EXPORT.fullmatch(path.name))


def export_checkpoint(
    run: Path, out: Path, step: int | None, trust_remote_code: bool, variant: str | None = None
) -> dict[str, Any]:
    """`run` is a run's folder, or one of its checkpoints. Files in `out` that are no part of a model stay."""
    source.quiet_libraries()
    named = (run / "checkpoint.json").exists()
    folder = RunFolder(run.resolve().parents[1] if named else run)
    folder.identity()
    store = FolderStore(folder.checkpoints, 1, Display().say)
    if step is not None and step not in store.steps():
        raise UserError(f"{folder.path} has no checkpoint of step {step}. It has: {store.steps() or 'none'}.")
    snapshot = read(run) if named else store.latest() if step is None else read(store.path(step))
    if snapshot is None:
        raise UserError(f"{folder.path} has no whole checkpoint yet.")
    names = list(variants(config := folder.read_config()))
    if variant and variant not in names:
        raise UserError(f"{folder.path} has no run {variant}. It has: {' '.join(names) or 'no sweep'}.")
    variant = variant or best_run(names, [line for line in read_lines(folder.metrics) if line["step"] <= snapshot.step])
    origin = Path(config.model or folder.base)
    if out.resolve() in (path.resolve() for path in (folder.base, origin, origin / "model")):
        raise UserError(f"--out {out} is the model that the run started from. Give another folder.")
    if config.lora and (out / "adapter").exists() and not _is_exported(out / "adapter"):
        raise UserError(f"{out / 'adapter'} is no adapter, and the export would replace it. Give another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with scratch_beside(out / "export") as scratch:
            chosen = snapshot_of(names.index(variant), snapshot)
            write_model(folder, chosen, scratch, scratch.with_name("adapter"), trust_remote_code)
            for old in [path for path in out.iterdir() if _is_exported(path)]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            for path in [*scratch.iterdir(), *scratch.parent.glob("adapter")]:
                path.replace(out / path.name)
    except OSError as error:
        raise UserError(f"Cannot write to --out {out}: {error.strerror}.") from None
    return {"out": str(out), "step": snapshot.step} | ({"variant": variant} if variant else {})


def export_final(folder: RunFolder, config: TrainConfig) -> Snapshot:
    """The best run of a sweep is its model. Each also gets a folder, which with LoRA holds no merged model."""
    snapshot = FolderStore(folder.checkpoints, 1, Display().say).latest()
    assert snapshot is not None
    names, trusted = list(runs := variants(config)), config.trust_remote_code
    lines = list(read_lines(folder.metrics)) if config.sweep else []
    _write_into(folder.path, folder, snapshot_of(names.index(best_run(names, lines)), snapshot), trusted)
    if config.sweep:
        with replace_folder(folder.path / "sweep") as sweep:
            for index, (name, run) in enumerate(runs.items()):
                (own := RunFolder(sweep / name)).path.mkdir()
                write_text(own.config, as_toml(replace(run, **_ON_ITS_OWN)))
                write_text(own.metrics, "".join(map(as_line, lines_of(name, names, lines))))
                model = None if config.lora else own.path / "model"
                write_model(folder, snapshot_of(index, snapshot), model, own.path / "adapter", trusted)
    return snapshot


def _write_into(place: Path, folder: RunFolder, snapshot: Snapshot, trust_remote_code: bool) -> None:
    with replace_folder(place / "model") as model, scratch_beside(place / "adapter") as adapter:
        write_model(folder, snapshot, model, adapter, trust_remote_code)
        if adapter.exists():
            shutil.rmtree(place / "adapter", ignore_errors=True)
            adapter.rename(place / "adapter")
