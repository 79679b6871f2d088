"""Exclusive locks on files and folders, which end with their process however it ends.

On Linux and macOS the lock is a `flock` on the file or folder itself, which is what every release of atoll takes.
Windows cannot lock a folder, and its lock on a file would keep readers out. So there, an empty lock file is locked.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import lock_descriptor

if sys.platform != "win32":
    import fcntl

LOCK_FILE = ".atoll-lock"


def take_lock(descriptor: int, wait: bool = False) -> None:
    """Lock an open file until it is closed. Unless told to `wait`, it raises `BlockingIOError` if another has it."""
    if not lock_descriptor(descriptor, blocking=wait):
        raise BlockingIOError


def locked_folder(folder: Path) -> AbstractContextManager[None]:
    if sys.platform == "win32":
        return _holding_lock_file(folder, wait=False)
    return _holding(os.open(folder, os.O_RDONLY), wait=False)


def locked_file(file: IO[Any], wait: bool = False) -> AbstractContextManager[None]:
    """The lock outlasts the closing of `file`, which Windows demands before a file is replaced or deleted."""
    if sys.platform == "win32":
        return _holding_lock_file(Path(file.name), wait)
    return _holding(os.dup(file.fileno()), wait)


def is_locked(path: Path) -> bool:
    """Whether `locked_folder` or `locked_file` holds `path`, in any process. It writes nothing."""
    try:
        descriptor = os.open(_lock_file_of(path) if sys.platform == "win32" else path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        if sys.platform == "win32":
            take_lock(descriptor)
        else:
            # filelock has no shared lock. One misleads no other process that asks, and NFS grants it to a reader.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


@contextmanager
def _holding(descriptor: int, wait: bool) -> Iterator[None]:
    try:
        take_lock(descriptor, wait)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _holding_lock_file(path: Path, wait: bool) -> Iterator[None]:
    lock_file = _lock_file_of(path)
    try:
        with _holding(os.open(lock_file, os.O_RDWR | os.O_CREAT), wait):
            yield
    finally:
        with suppress(OSError):  # Windows refuses while any process has it open, so no holder loses its lock.
            lock_file.unlink()


def _lock_file_of(path: Path) -> Path:
    return path / LOCK_FILE if path.is_dir() else path.with_name(f".{path.name}{LOCK_FILE}")
