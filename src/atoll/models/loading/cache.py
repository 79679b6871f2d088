"""Folders that are derived from a model's files, and written once in the cache."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from atoll.core.errors import UserError
from atoll.core.files import cache_dir, remembered_sha256, replace_folder
from atoll.net.files.partial import is_partial
from atoll.net.files.server import whole_file_info


def hash_of(files: Sequence[Path], *words: str) -> str:
    try:
        return hashlib.sha256(" ".join([*map(_sha256, files), *words]).encode()).hexdigest()[:24]
    except OSError as error:
        raise UserError(f"Cannot read the model's file {error.filename}: {error.strerror}.") from None


def _sha256(path: Path) -> str:
    return whole_file_info(path).sha256 if is_partial(path) else remembered_sha256(path)


def cached_folder(kind: str, key: str, write: Callable[[Path], None]) -> Path:
    folder = cache_dir(kind) / key
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            try:
                with replace_folder(folder) as scratch:
                    write(scratch)
            except OSError as error:
                raise UserError(f"Cannot write a model to {folder.parent}: {error}. Set ATOLL_CACHE.") from None
    return folder
