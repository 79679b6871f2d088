"""Exports a checkpoint as folders that stock transformers and peft load."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from atoll.chat.tokenizer import end_of_turn_ids
from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import MANIFEST, read
from atoll.config.sweep import variants
from atoll.config.train import TrainConfig, as_toml
from atoll.core.errors import UserError
from atoll.core.files import scratch_folder, write_text
from atoll.core.owned_files import FolderUpdate, publish, run_that_needs, staging_parent
from atoll.core.progress import ProgressDisplay
from atoll.models.adapters.folder import AdapterFolder, find_adapter, resolve_base
from atoll.models.adapters.peft_model import write_merged
from atoll.models.loading import hub, source
from atoll.models.loading.portable import without_legacy_keys
from atoll.training.artifacts.base_weights import OpenBaseWeights, assemble_base, needs_base
from atoll.training.artifacts.run_directory import RunDirectory, generation_config_stopping_at
from atoll.training.artifacts.sweep_results import best_run, lines_of_run, snapshot_of_run
from atoll.training.artifacts.weight_export import write_model
from atoll.training.telemetry.logger import encode_line, read_lines

_OTHER_MODEL_FILES = re.compile(
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?|additional_chat_templates"
    r"|(special_tokens_map|added_tokens|chat_template)\.json"
)
"""Another model's files, which transformers would load beside an export's own."""
_MAX_HEADER_BYTES = 100_000_000
_QLORA_MODEL_DTYPE = torch.bfloat16
_MERGING_COPIES = 2.25
_SYNC_OPTIONS = ("stragglers", "burst", "window", "grace", "delay_profile")
_FLEET_OPTIONS = ("out", "store", "listen", "min_islands", "join", "advertise")
_STANDALONE_OPTIONS: dict[str, Any] = {"sync": "exact"} | dict.fromkeys(_SYNC_OPTIONS + _FLEET_OPTIONS)
"""With these, the options of one run of a sweep repeat it on one machine."""


def export_checkpoint(
    run: Path,
    out: Path,
    step: int | None,
    trust_remote_code: bool,
    variant: str | None = None,
    moved_base: str | None = None,
) -> dict[str, Any]:
    """`run` is a run's folder, one of its checkpoints, or an adapter. In `out`, only an earlier export is replaced."""
    source.quiet_libraries()
    is_checkpoint = (run / MANIFEST).exists()
    folder = RunDirectory(run.resolve().parents[1] if is_checkpoint else run)
    adapter = None if folder.config.exists() else _adapter_at(run, trust_remote_code)
    if adapter and not folder.record.exists():
        if step is not None or variant:
            raise UserError(f"{run} is an adapter, which has no steps or variants. Leave out --step and --variant.")
        return _export_adapter(adapter, out, moved_base, trust_remote_code)

    folder.identity()  # Raises if it is not a run's folder.
    snapshot = _read_checkpoint(folder, step, run if is_checkpoint else None)
    config = folder.read_config()
    names = list(variants(config))
    if variant and variant not in names:
        raise UserError(f"{folder.path} has no run {variant}. It has: {' '.join(names) or 'no sweep'}.")
    variant = variant or best_run(names, [line for line in read_lines(folder.metrics) if line["step"] <= snapshot.step])
    if moved_base and not needs_base(config, source.load_config(folder.base, trust_remote_code)):
        raise UserError(f"The checkpoints of {folder.path} hold the whole model. Leave out --base.")
    _require_not_an_input(out, folder, config, moved_base)

    with _staged_export(out) as staged:
        base, missing = _base_for(folder, config, trust_remote_code, staged.parent, moved_to=moved_base)
        if missing and (out / "config.json").exists():
            # The merged model that is there could not be made again, and would not match the new adapter.
            part = "adapter" if config.lora else "language model"
            raise UserError(f"{missing} Give an empty --out to get the {part} alone.")
        chosen = snapshot_of_run(names.index(variant), snapshot)
        model = None if missing and config.lora else staged
        write_model(folder, chosen, base, model, staged / "adapter", trust_remote_code, moved_base)
    if missing:
        raise _not_merged(out / "adapter", missing) if config.lora else _no_towers(out, missing)
    return {"out": str(out), "step": snapshot.step} | ({"variant": variant} if variant else {})


def _read_checkpoint(folder: RunDirectory, step: int | None, path: Path | None) -> Snapshot:
    """The checkpoint at `path`, or else that of `step`, or else the latest."""
    store = FolderStore(folder.checkpoints, keep=1, warn=ProgressDisplay().say)
    if step is not None and step not in store.steps():
        raise UserError(f"{folder.path} has no checkpoint of step {step}. It has: {store.steps() or 'none'}.")
    if path:
        return read(path)
    snapshot = store.latest() if step is None else read(store.path(step))
    if snapshot is None:
        raise UserError(f"{folder.path} has no whole checkpoint yet.")
    return snapshot


def _require_not_an_input(out: Path, folder: RunDirectory, config: TrainConfig, moved_base: str | None) -> None:
    origin = Path(config.model or folder.base)
    bases = [Path(name) for name in (config.base, moved_base) if name]
    if out.resolve() in (path.resolve() for path in (folder.base, origin, origin / "model", *bases)):
        raise UserError(f"--out {out} is the model that the run started from. Give another folder.")
    if (out / "adapter").resolve() == origin.resolve():
        raise UserError(f"--out {out} holds the adapter that the run started from. Give another folder.")


@contextmanager
def _staged_export(out: Path) -> Iterator[Path]:
    """Yields an empty folder inside a scratch folder. If no error is raised, its files then move to `out`."""
    owner = run_that_needs(out)
    if owner:
        raise UserError(f"--out {out} belongs to the run in {owner}, which needs it. Give another folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with scratch_folder(out) as scratch:
            staged = scratch / "export"
            staged.mkdir()
            yield staged
            update = FolderUpdate.plan(staged, out)
            _require_no_foreign_files(update)
            update.apply(ProgressDisplay().say)
    except OSError as error:
        raise UserError(f"Cannot write to --out {out}: {error.strerror}.") from None


def _adapter_at(path: Path, trust_remote_code: bool) -> AdapterFolder | None:
    if path.is_dir():
        return find_adapter(str(path))
    # A mistyped run, such as runs/one, lies in a folder that exists.
    if not hub.parse(path.as_posix()) or path.parent.exists():
        return None
    try:
        adapter = find_adapter(path.as_posix(), trust_remote_code)
    except UserError as error:
        raise UserError(str(error).removeprefix("--model ")) from None
    if not adapter:
        raise UserError(f"{path} is a whole model on the hub. Give a run's folder, a checkpoint or an adapter.")
    return adapter


def _export_adapter(adapter: AdapterFolder, out: Path, base: str | None, trust_remote_code: bool) -> dict[str, Any]:
    _, base_folder = resolve_base(adapter, base, True, trust_remote_code)
    # An earlier export in `out` would be replaced together with its adapter/.
    replaced = {out.resolve(), (out / "adapter").resolve()}
    if replaced & {adapter.path.resolve(), base_folder.resolve()}:
        raise UserError(f"--out {out} holds the adapter or its base model. Give another folder.")
    with _staged_export(out) as staged:
        write_merged(adapter, base_folder, staged, trust_remote_code)
        _stop_at_end_of_turn(staged, trust_remote_code)
    return {"out": str(out)}


def _stop_at_end_of_turn(model: Path, trust_remote_code: bool) -> None:
    """An adapter has no generation config, and that of a base model lacks the token that ends the adapter's turns."""
    tokenizer = source.load_tokenizer(model, trust_remote_code)
    try:
        stop_ids = end_of_turn_ids(tokenizer) if tokenizer.chat_template else []
    except UserError:
        return  # Merging does not need a template that atoll can use.
    if stop_ids:
        generation = generation_config_stopping_at(stop_ids, model, source.load_config(model, trust_remote_code))
        (model / "generation_config.json").write_text(generation.to_json_string(), encoding="utf-8")


def export_final(
    folder: RunDirectory,
    config: TrainConfig,
    open_weights: OpenBaseWeights | None = None,
    say: Callable[[str], None] | None = None,
) -> Snapshot:
    """Exports the last checkpoint into the run's folder.

    The best run of a sweep is its model. Each of its runs also gets a folder, which with LoRA holds no merged model.
    """
    say = say or ProgressDisplay().say
    snapshot = FolderStore(folder.checkpoints, 1, say).latest()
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
        base, missing = _base_for(folder, config, trust_remote_code, scratch, open_weights)
        adapter = stage("adapter")
        model = None if missing and config.lora else stage("model")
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
            raise _not_merged(folder.path / "adapter", missing)
        raise _no_towers(folder.path / "model", missing)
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


def _base_for(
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


def _not_merged(adapter: Path, missing: UserError) -> UserError:
    return UserError(
        f"Wrote {adapter}, but no merged model. {missing} Restore the base model, and run the same command to merge."
    )


def _no_towers(model: Path, missing: UserError) -> UserError:
    return UserError(
        f"Wrote {model} without its vision or audio towers. {missing} Restore the base model, and run the same command."
    )


def _require_no_foreign_files(update: FolderUpdate) -> None:
    out = update.target
    if not update.recorded and _is_unrecorded_export(update):
        return
    known = {name.partition("/")[0] for name in [*update.hashes, *update.recorded]}
    strays = sorted(
        path.name for path in out.iterdir() if _OTHER_MODEL_FILES.fullmatch(path.name) and path.name not in known
    )
    # Beside an export of atoll's, such a file is something that the user added to it.
    foreign = update.conflicts if update.recorded else update.conflicts + strays
    if foreign:
        raise UserError(
            f"--out {out} holds {foreign[0]}, which atoll did not write or which was edited since. "
            "Nothing was changed. Give another --out, or move that model's files away."
        )


def _is_unrecorded_export(update: FolderUpdate) -> bool:
    """Whether an atoll that kept no record has exported this run there. Files that differ are then kept as backups."""

    def settings(folder: Path) -> list[dict[str, Any]]:
        files = [folder / "config.json", folder / "generation_config.json"]
        return [without_legacy_keys(json.loads(file.read_bytes())) | {"transformers_version": None} for file in files]

    weights = [name for name in update.hashes if name.endswith(".safetensors")]
    if not all((update.target / name).is_file() for name in weights):
        return False
    if not set(weights) & set(update.changed):
        return True
    try:
        return settings(update.target) == settings(update.staged) and all(
            _header(update.target / name) == _header(update.staged / name) for name in weights
        )
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def _header(path: Path) -> bytes:
    """A safetensors file's header. atoll keeps the model's order of tensors, and transformers sorts them by name."""
    with path.open("rb") as file:
        return file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
