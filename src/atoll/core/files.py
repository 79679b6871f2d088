"""The cache folder, content hashes, and writes that a crash cannot leave half done."""

import gc
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.locks import LOCK_FILE, take_lock

PARTIAL = ".partial-"
"""Starts the name of a file or folder that is still being written."""
_LOCKED_PARTIAL = f"{PARTIAL}atoll-"
"""Starts the name of a scratch folder whose writer holds the lock on `LOCK_FILE` in it for as long as it lives."""
_ABANDONED_S = 3600
_REMEMBER_BYTES = 8 << 20
_IN_USE_WAITS_S = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)


def cache_root() -> Path:
    if given := os.environ.get("ATOLL_CACHE"):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "atoll"


def make_cache_root() -> None:
    """A new one is private, since it holds copies of the user's data."""
    cache_root().mkdir(mode=0o700, parents=True, exist_ok=True)


def cache_dir(kind: str) -> Path:
    """The folder for one kind of thing that atoll can make or fetch again. It exists and can be written to."""
    folder = cache_root() / kind
    try:
        make_cache_root()
        folder.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {folder}: {error.strerror}. Set ATOLL_CACHE to a folder that you may write to."
        ) from None
    for sibling in folder.parent.glob("*/"):
        remove_abandoned(sibling)
    remove_abandoned(folder, unlocked_after_s=_ABANDONED_S)
    return folder


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_sha256(path: Path) -> str:
    """Large files, such as weights, are hashed once for as long as they stay as they are."""
    status = path.stat()
    if status.st_size < _REMEMBER_BYTES:
        return sha256(path)
    memo = cache_root() / "hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    with suppress(OSError, ValueError):
        seen_stamp, _, digest = memo.read_text().rpartition(" ")
        if seen_stamp == stamp:
            return digest
    digest = sha256(path)
    with suppress(OSError):  # It only saves time.
        make_cache_root()
        write_text(memo, f"{stamp} {digest}")
    return digest


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if sys.platform == "win32":
        # It flushes only what is open for writing, which a folder or a link to a read-only file cannot be.
        with suppress(PermissionError), path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def retry_while_in_use(operation: Callable[..., object], *arguments: Path) -> None:
    """Rename, replace or delete. Windows refuses that while a file is open, as in a virus scanner, or is mapped."""
    if sys.platform == "win32":
        for wait_s in _IN_USE_WAITS_S:
            try:
                operation(*arguments)
                return
            except PermissionError:
                gc.collect()  # A model that is no longer used may still map the file.
                time.sleep(wait_s)
    operation(*arguments)


def link_file(link: Path, target: Path) -> None:
    """Make a symbolic link. Windows allows one only with a privilege, so there a hard link or a copy will do."""
    try:
        link.symlink_to(target.absolute())
    except OSError:
        if sys.platform != "win32" or os.path.lexists(link):
            raise
        try:
            link.hardlink_to(target.resolve())
        except OSError:  # As between two drives.
            shutil.copyfile(target, link)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder, removed at the end. If this process is killed, the next one to write in `parent` removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_LOCKED_PARTIAL, dir=parent))
        try:
            lock = _lock(folder)
        except (BlockingIOError, FileNotFoundError):
            continue  # Before it was locked, another process took it for abandoned.
        except OSError:
            lock = None  # Where nothing can be locked, nothing is taken for abandoned either.
        break
    try:
        yield folder
    finally:
        _remove(folder, lock)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A path to write, then rename to `target`. Whatever is still there at the end is removed."""
    with scratch_folder(target.parent) as folder:
        yield folder / target.name


def remove_abandoned(parent: Path, unlocked_after_s: float | None = None) -> None:
    """Remove the scratch folders of dead processes.

    A partial folder without a lock cannot be told from a user's. Give `unlocked_after_s` only in a folder of atoll's
    own, to remove those too once nothing in them has changed for that long.
    """
    for folder in parent.glob(f"{PARTIAL}*"):
        with suppress(OSError):
            if folder.is_symlink() or not folder.is_dir():
                continue
            if folder.name.startswith(_LOCKED_PARTIAL):
                _remove(folder, _lock(folder))
            elif unlocked_after_s is not None:
                changed = max(path.lstat().st_mtime for path in [folder, *folder.rglob("*")])
                if time.time() - changed >= unlocked_after_s:
                    shutil.rmtree(folder)


def _lock(folder: Path) -> int:
    """A descriptor that holds the folder's lock. It is on a file, since NFS shares no lock on a folder."""
    path = folder / LOCK_FILE
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
    try:
        take_lock(descriptor)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(path)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int | None) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if sys.platform == "win32" and any(path.name != LOCK_FILE for path in folder.glob("*")):
        gc.collect()  # A model that is no longer used may still map what is left.
        shutil.rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)
    with suppress(OSError):
        if sys.platform == "win32":
            (folder / LOCK_FILE).unlink(missing_ok=True)  # It could not be deleted while it was open.
        folder.rmdir()  # NFS keeps a file, under another name, for as long as it is open.


def write_text(path: Path, text: str, is_private: bool = False) -> None:
    """After a crash, `path` holds the old text or the new. Only its owner can read one that `is_private`."""
    with scratch_beside(path) as scratch:
        if is_private:
            scratch.touch(mode=0o600)
        scratch.write_text(text, encoding="utf-8", newline="\n")
        flush(scratch)
        retry_while_in_use(scratch.replace, path)


@contextmanager
def replace_folder(target: Path) -> Iterator[Path]:
    """An empty folder to fill. It replaces `target` whole, if the block succeeds. For users' folders, use `publish`."""
    with scratch_beside(target) as scratch:
        scratch.mkdir()
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            flush(path)
        old = scratch.with_name(f"{target.name}.old")
        try:
            if target.exists():
                retry_while_in_use(target.rename, old)
            retry_while_in_use(scratch.rename, target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)  # It would be removed with the scratch folder.
        flush(target.parent)
