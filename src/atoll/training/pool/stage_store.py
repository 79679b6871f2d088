"""The stage checkpoints in an island's folder: its own, and the copies that other islands have sent it.

Each is a checkpoint in the usual format, with the tensors of one stage. Those of one version make a whole checkpoint.
"""

import re
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from atoll.checkpoint.base import DamagedCheckpoint, FileChunk, Snapshot
from atoll.checkpoint.folder import step_name, write_checkpoint
from atoll.checkpoint.format import read
from atoll.core.files import PARTIAL
from atoll.core.seeds import derive
from atoll.training.pool.recovery import Version
from atoll.training.pool.state import version_of

_NAME = re.compile(r"step-(\d{8,18})-([0-9a-f]{8})-(\d{1,6})-(\d{1,6})")


def stage_name(version: Version, units: range) -> str:
    return f"{step_name(version.step)}-{derive(version.generation) % 16**8:08x}-{units.start}-{units.stop}"


def is_stage_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


class StageStore:
    """Any thread may use it. As a `Store`, it writes under the name that was last put in `next_name`."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self.root = root
        self.next_name = ""
        self._warn = warn
        self._lock = threading.Lock()
        self._versions: dict[str, Version] = {}
        """Of the stage checkpoints that are whole, by name."""
        for path in root.glob(f"{PARTIAL}*"):
            shutil.rmtree(path, ignore_errors=True)
        for path in sorted(root.glob("step-*")):
            if is_stage_name(path.name):
                self.verify(path.name)

    def write(self, step: int, chunks: Iterable[FileChunk]) -> str:
        name = self.next_name
        write_checkpoint(self.root / name, chunks)
        self._add(name, read(self.root / name, verify=False))
        return name

    def verify(self, name: str) -> bool:
        """Take up a folder that this process has not written, if its checksums match."""
        try:
            self._add(name, read(self.root / name))
        except DamagedCheckpoint as error:
            self._warn(f"{error} It is left out.")
            return False
        return True

    def latest(self) -> Snapshot | None:
        return max(self.snapshots(), key=lambda snapshot: snapshot.step, default=None)

    def snapshots(self, version: Version | None = None) -> list[Snapshot]:
        """Their tensors are mapped."""
        with self._lock:
            names = [name for name, own in self._versions.items() if version in (None, own)]
            return [read(self.root / name, verify=False) for name in names]

    def version_named(self, name: str) -> Version | None:
        return self._versions.get(name)

    def versions(self) -> set[Version]:
        with self._lock:
            return set(self._versions.values())

    def keep_only(self, is_kept: Callable[[Version], bool]) -> None:
        with self._lock:
            for name, version in list(self._versions.items()):
                if not is_kept(version):
                    del self._versions[name]
                    shutil.rmtree(self.root / name, ignore_errors=True)

    def clear(self) -> None:
        """Once nothing more can arrive."""
        self.keep_only(lambda _: False)
        with suppress(OSError):
            self.root.rmdir()

    def _add(self, name: str, snapshot: Snapshot) -> None:
        version = version_of(snapshot)
        with self._lock:
            self._versions[name] = version
