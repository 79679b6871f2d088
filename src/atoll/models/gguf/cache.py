"""Cached folders of what is derived from GGUF files. They are keyed by the files' sizes and times, not by a hash."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from atoll.core.errors import UserError
from atoll.core.files import cache_dir, replace_folder

FORMAT = 1
_RECORD = ".gguf-source"


class _Record(msgspec.Struct):
    paths: list[bytes]
    stamps: list[str]


def derived_folder(kind: str, files: Sequence[Path], write: Callable[[Path], None], name: str = "") -> Path:
    """The folder that `write` has filled for the files as they are now. `name` is a further part of the key."""
    try:
        stamps = [_stamp(file) for file in files]
    except OSError as error:
        raise UserError(f"Cannot read the model's file {Path(error.filename).resolve()}: {error.strerror}.") from None
    folder = cache_dir(kind) / hashlib.sha256(ascii((FORMAT, name, stamps)).encode()).hexdigest()[:24]
    if (folder / _RECORD).exists():
        return folder
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / _RECORD).exists():
            _remove_outdated(folder.parent)
            record = _Record([os.fsencode(file) for file in files], stamps)
            try:
                with replace_folder(folder) as scratch:
                    write(scratch)
                    (scratch / _RECORD).write_bytes(msgspec.json.encode(record))
            except OSError as error:
                raise UserError(f"Cannot write to the cache {folder.parent}: {error}. Set ATOLL_CACHE.") from None
    return folder


def source_files(folder: Path) -> list[Path]:
    """The GGUF files that a cached folder was derived from. Any other folder has none."""
    record = _read_record(folder)
    return [Path(os.fsdecode(path)) for path in record.paths] if record else []


def _read_record(folder: Path) -> _Record | None:
    try:
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=_Record)
    except (OSError, ValueError):
        return None


def _stamp(file: Path) -> str:
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"


def _remove_outdated(parent: Path) -> None:
    """Nothing can use what was derived from a file that has changed or gone, and it may be large."""
    for folder in parent.glob("*/"):
        record = _read_record(folder)
        stamps = None
        with suppress(OSError):
            stamps = [_stamp(file) for file in source_files(folder)]
        if record and record.stamps != stamps:
            with suppress(OSError):
                (folder / _RECORD).unlink()  # First, so that whatever cannot be removed does not count as complete.
            shutil.rmtree(folder, ignore_errors=True)
