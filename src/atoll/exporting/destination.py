"""Where an export goes. It is written and checked in a scratch folder, and only then replaces an earlier one."""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.files import flush, retry_while_in_use, scratch_folder, sha256
from atoll.core.owned_files import FolderUpdate, read_record, run_that_needs
from atoll.core.progress import ProgressDisplay
from atoll.core.units import scaled
from atoll.exporting.checksum import has_valid_checksum
from atoll.models.loading.portable import without_legacy_keys

_OTHER_MODEL_FILES = re.compile(
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?|additional_chat_templates"
    r"|(special_tokens_map|added_tokens|chat_template)\.json"
)
"""Another model's files, which transformers would load beside an export's own."""
_MAX_HEADER_BYTES = 100_000_000


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """Yields an empty folder inside a scratch folder. If no error is raised, its files then move to `out`."""
    is_new = not out.exists()
    try:
        with _staging(out, out) as staged:
            yield staged
            update = FolderUpdate.plan(staged, out)
            _require_no_foreign_files(update)
            update.apply(ProgressDisplay().say)
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()  # It is empty only if the export has failed.


@contextmanager
def staged_files(files: Sequence[Path], copy_of: Path | None) -> Iterator[Path]:
    """As `staged_folder`, for GGUF files that lie side by side. Each is to be written under its own name.

    A copy of another tool's file is not known as atoll's, but the same export may write the same bytes again.
    """
    is_repeated = copy_of is not None and files[0].is_file() and filecmp.cmp(copy_of, files[0], shallow=False)
    guarded = [] if is_repeated else files
    for path in guarded:
        _require_own_gguf(path)
    with _staging(files[0], files[0].parent) as staged:
        yield staged
        for path in guarded:
            _require_own_gguf(path)
        for path in reversed(files):
            flush(staged / path.name)
            retry_while_in_use((staged / path.name).replace, path)
        flush(files[0].parent)


@contextmanager
def _staging(out: Path, parent: Path) -> Iterator[Path]:
    owner = run_that_needs(out)
    if owner:
        raise UserError(f"--out {out} belongs to the run in {owner}, which needs it. Give another folder.")
    try:
        with scratch_folder(parent) as scratch:
            staged = scratch / "export"
            staged.mkdir()
            yield staged
    except OSError as error:
        raise UserError(f"Cannot write to --out {out}: {error.strerror}.") from None


def _require_own_gguf(path: Path) -> None:
    if os.path.lexists(path) and not path.is_file():
        raise UserError(f"{path} is not a file. With --format gguf, give --out a file name, such as model.gguf.")
    try:
        is_own = not (path.exists() and path.stat().st_size) or has_valid_checksum(path)
    except OSError as error:
        raise UserError(f"Cannot check what {path} holds: {error.strerror}. Give another --out.") from None
    if not is_own:
        raise UserError(
            f"atoll did not write {path}, or it was edited since. Nothing was changed. Move it, or give another --out."
        )


def require_free_names(out: Path, names: Collection[str]) -> None:
    """For an Ollama folder. `staged_folder` would find the same, but only after the work is done."""
    recorded = read_record(out)
    # Recorded files, such as an adapter or the models of a sweep, would be removed as an earlier export.
    if (out / "config.json").exists() or any(name.endswith(".safetensors") for name in recorded):
        raise UserError(f"--out {out} holds a model in transformers' format. Give another folder.")
    for name in names:
        path = out / name
        if os.path.lexists(path) and not (path.is_file() and sha256(path) in recorded.get(name, ())):
            raise _foreign_file_error(out, name)


def require_not_inputs(replaced: Collection[Path], inputs: Collection[Path]) -> None:
    resolved = {path.resolve() for path in inputs}
    for path in replaced:
        if path.resolve() in resolved:
            raise UserError(f"The export would replace {path}, which it is made from. Give another --out.")


def require_disk(folder: Path, num_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if 0 < free_bytes < num_bytes:  # A file system that does not know its size reports 0.
        raise UserError(
            f"The export needs about {scaled(num_bytes, 'B')} of disk under {folder} while it is made, and only "
            f"{scaled(free_bytes, 'B')} are free. Free some, or give --out a place on another disk."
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
        raise _foreign_file_error(out, foreign[0])


def _foreign_file_error(out: Path, name: str) -> UserError:
    return UserError(
        f"--out {out} holds {name}, which atoll did not write or which was edited since. "
        "Nothing was changed. Give another --out, or move that model's files away."
    )


def _is_unrecorded_export(update: FolderUpdate) -> bool:
    """Whether an atoll that kept no record has exported this run there. Files that differ are then kept as backups."""

    def settings(folder: Path) -> list[dict[str, Any]]:
        files = [folder / "config.json", folder / "generation_config.json"]
        return [without_legacy_keys(json.loads(file.read_bytes())) | {"transformers_version": None} for file in files]

    weights = [name for name in update.hashes if name.endswith(".safetensors")]
    if not (weights and all((update.target / name).is_file() for name in weights)):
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
