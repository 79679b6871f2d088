"""The cache folder, content hashes, and writes that a crash cannot leave half done."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial-"
"""Starts the name of a file or folder that is still being written."""
_REMEMBER_BYTES = 8 << 20


def cache_dir(kind: str) -> Path:
    """The folder for one kind of thing that atoll can make or fetch again. It is created if needed."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("ATOLL_CACHE") or home / "atoll") / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_sha256(path: Path) -> str:
    """Large files, such as weights, are hashed once for as long as they stay as they are."""
    status = path.stat()
    if status.st_size < _REMEMBER_BYTES:
        return sha256(path)
    memo = cache_dir("hashes") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    with suppress(OSError, ValueError):
        seen, _, digest = memo.read_text().rpartition(" ")
        if seen == stamp:
            return digest
    digest = sha256(path)
    write_text(memo, f"{stamp} {digest}")
    return digest


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A path to write, then rename to `target`. Whatever is still there at the end is removed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=target.parent))
    try:
        yield holder / target.name
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """After a crash, `path` holds the old text or the new."""
    with scratch_beside(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
        flush(scratch)
        scratch.replace(path)


@contextmanager
def replace_folder(target: Path) -> Iterator[Path]:
    """An empty folder to fill. It replaces `target` only if the block succeeds."""
    with scratch_beside(target) as scratch:
        scratch.mkdir()
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            flush(path)
        if target.exists():
            target.rename(scratch.with_name(f"{target.name}.old"))
        scratch.rename(target)
        flush(target.parent)
