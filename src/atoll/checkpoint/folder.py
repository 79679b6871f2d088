"""The checkpoints in a run's own folder. Each is written beside its place, and renamed into it when whole."""

import errno
import itertools
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from atoll.checkpoint.base import DamagedCheckpoint, FileChunk, Snapshot
from atoll.checkpoint.best import Scores, best_of
from atoll.checkpoint.format import read
from atoll.core.errors import AtollError, UserError
from atoll.core.files import PARTIAL, replace_folder

if sys.platform == "linux":
    import fcntl


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d{8,})", name)
    return int(match[1]) if match else None


def write_checkpoint(target: Path, chunks: Iterable[FileChunk]) -> None:
    """The folder appears whole or not at all."""
    try:
        with replace_folder(target) as scratch:
            _write_files(scratch, chunks)
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "fix that"
        raise AtollError(
            f"Cannot write the checkpoint {target}: {error}. Earlier checkpoints are intact: "
            f"{remedy}, then run the same command to resume."
        ) from error


def _write_files(folder: Path, chunks: Iterable[FileChunk]) -> None:
    """Uses direct I/O where that is allowed: filling the page cache costs more CPU than all the rest of a save."""
    for name, file_chunks in itertools.groupby(chunks, key=itemgetter(0)):
        with (folder / name).open("wb", buffering=0) as file:
            with suppress(OSError):
                _set_direct_io(file, True)
            for _, data in file_chunks:
                try:
                    data = data[file.write(data) :]
                except OSError as error:
                    if error.errno != errno.EINVAL:  # Which says that the bytes are not whole, aligned blocks.
                        raise
                while data:
                    _set_direct_io(file, False)
                    data = data[file.write(data) :]


def _set_direct_io(file: BinaryIO, is_on: bool) -> None:
    if sys.platform == "linux":
        flags = fcntl.fcntl(file, fcntl.F_GETFL)
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT if is_on else flags & ~os.O_DIRECT)


class FolderStore:
    """A `Store` that keeps the last `keep` steps, and the step with the best of the `scores`."""

    def __init__(self, root: Path, keep: int, warn: Callable[[str], None], scores: Scores = dict) -> None:
        self.root = root
        self.keep = keep
        self.warn = warn
        self._scores = scores
        self._writing = threading.Lock()
        self._damaged: set[int] = set()

    def check_writable(self) -> None:
        """Call it before any training is at stake."""
        if os.path.lexists(self.root) and not (self.root.is_dir() and os.access(self.root, os.W_OK)):
            raise UserError(f"Checkpoints go to {self.root}, which is not a folder that can be written to.")

    def path(self, step: int) -> Path:
        return self.root / step_name(step)

    def steps(self) -> list[int]:
        steps = (step_of(path.name) for path in self.root.glob("step-*"))
        return sorted(step for step in steps if step is not None)

    def write(self, step: int, chunks: Iterable[FileChunk]) -> str:
        with self._writing:
            self._write(step, chunks)
            self._prune(step)
        return str(self.path(step))

    def insert(self, step: int, chunks: Iterable[FileChunk]) -> None:
        """Add the checkpoint of an earlier step, from any thread. Later ones stay."""
        with self._writing:
            self._write(step, chunks)

    def _write(self, step: int, chunks: Iterable[FileChunk]) -> None:
        target = self.path(step)
        for stale in self.root.glob(f"{PARTIAL}*"):
            shutil.rmtree(stale, ignore_errors=True)
        write_checkpoint(target, chunks)
        self._damaged.discard(step)

    def latest(self) -> Snapshot | None:
        for step in reversed(self.steps()):
            try:
                return read(self.path(step))
            except DamagedCheckpoint as error:
                self._damaged.add(step)
                self.warn(f"{error} Going back to the one before it.")
        return None

    def _prune(self, newest: int) -> None:
        # Any later step is damaged, or from a history that was given up.
        steps = self.steps()
        whole = [step for step in steps if step <= newest and step not in self._damaged]
        kept = {*whole[-self.keep :], best_of(whole, self._scores())}
        for step in set(steps) - kept:
            try:
                shutil.rmtree(self.path(step))
            except OSError as error:
                self.warn(f"Cannot delete the old checkpoint {self.path(step)}: {error}.")
