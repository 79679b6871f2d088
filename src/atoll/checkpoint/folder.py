"""The checkpoints in a run's own folder. Each is written beside its place, and renamed into it when whole."""

import errno
import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from atoll.checkpoint.base import Damaged, Piece, Snapshot
from atoll.checkpoint.format import read
from atoll.core.errors import AtollError
from atoll.core.files import PARTIAL, replace_folder


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"step-(\d{8,})", name)) else None


def write_files(folder: Path, pieces: Iterable[Piece]) -> None:
    """Past the system's cache where that is allowed: filling the cache costs more CPU than all the rest of a save."""
    for name, own in itertools.groupby(pieces, key=itemgetter(0)):
        with (folder / name).open("wb", buffering=0) as file:
            flags = fcntl.fcntl(file, fcntl.F_GETFL)
            with suppress(OSError, AttributeError):
                fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
            for _, data in own:
                try:
                    data = data[file.write(data) :]
                except OSError as error:
                    if error.errno != errno.EINVAL:  # Which says that the bytes are not whole, aligned blocks.
                        raise
                while data:
                    fcntl.fcntl(file, fcntl.F_SETFL, flags)
                    data = data[file.write(data) :]


class FolderStore:
    """A `Store` that keeps the last `keep` steps."""

    def __init__(self, root: Path, keep: int, warn: Callable[[str], None]) -> None:
        self.root, self.keep, self.warn = root, keep, warn

    def path(self, step: int) -> Path:
        return self.root / step_name(step)

    def steps(self) -> list[int]:
        return sorted(step for path in self.root.glob("step-*") if (step := step_of(path.name)) is not None)

    def write(self, step: int, pieces: Iterable[Piece]) -> str:
        target = self.path(step)
        for stale in self.root.glob(f"{PARTIAL}*"):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with replace_folder(target) as scratch:
                write_files(scratch, pieces)
        except OSError as error:
            raise AtollError(
                f"Cannot write the checkpoint {target}: {error}. Earlier checkpoints are intact: "
                "free some space, then run the same command to resume."
            ) from error
        # Any later step is damaged, or from a history that was given up.
        steps = self.steps()
        for other in set(steps) - set([earlier for earlier in steps if earlier <= step][-self.keep :]):
            shutil.rmtree(self.path(other))
        return str(target)

    def latest(self) -> Snapshot | None:
        for step in reversed(self.steps()):
            try:
                return read(self.path(step))
            except Damaged as error:
                self.warn(f"{error} Going back to the one before it.")
        return None
