"""`timings/owner.json` says which process is recording. Only a process that dies without warning leaves it behind."""

import os
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from atoll.core.files import retry_while_in_use
from atoll.core.locks import is_locked, locked_file
from atoll.diagnose import host
from atoll.diagnose.entries import FORMAT, Count, Incident, IncidentKind, Name
from atoll.diagnose.log import FOLDER

STALE_S = 5.0
_BLAME_KERNEL_S = 3600.0
"""After this long, a kill for lack of memory may as well have hit another process."""
_MAX_BYTES = 4096


class _OwnerRecord(msgspec.Struct):
    format: int
    island: Name
    process: Name
    epoch: Name
    step: Count
    host: Name
    oom_kills: Count


@dataclass(frozen=True)
class OwnerStatus:
    is_live: bool = False
    incident: Incident | None = None
    """What happened to an owner that has died or is frozen."""


def _path(run: Path) -> Path:
    return run / FOLDER / "owner.json"


def owner_status(run: Path) -> OwnerStatus:
    try:
        with _path(run).open("rb") as file:
            record = msgspec.json.decode(file.read(_MAX_BYTES), type=_OwnerRecord)
            age_s = time.time() - os.fstat(file.fileno()).st_mtime
        is_live = is_locked(_path(run))
        if not _path(run).exists():
            return OwnerStatus()  # The owner has just finished.
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return OwnerStatus()
    what: IncidentKind = "vanished"
    text = "ended without a word: it was killed, or its machine went down"
    if is_live and age_s < STALE_S:
        return OwnerStatus(is_live=True)
    if is_live:
        what = "frozen"
        text = f"still holds its folder, but has given no sign of life for {age_s:.0f} s"
    elif record.host == host.host_id() and host.oom_kills() > record.oom_kills and age_s < _BLAME_KERNEL_S:
        what = "killed_for_memory"
        text = "ended without a word, and the kernel has killed a process for lack of memory"
    return OwnerStatus(
        is_live, Incident(what, record.island, record.process, record.epoch, record.step, record.island, text)
    )


class RecordingOwner:
    """Marks this process as the one that records. Create it only while holding the run's folder."""

    def __init__(self, run: Path, island: str, process: str) -> None:
        self._path = _path(run)
        self._record = _OwnerRecord(FORMAT, island, process, "", 0, host.host_id(), 0)
        self._file = self._path.open("wb", buffering=0)
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._held.enter_context(locked_file(self._file, wait=True))
        self.touch("", 0, host.oom_kills())

    def touch(self, epoch: str, step: int, oom_kills: int) -> None:
        """Shows that the process is alive. Call it well within `STALE_S`."""
        self._record.epoch = epoch
        self._record.step = step
        self._record.oom_kills = oom_kills
        # In place and of one length, so that a reader never finds the file empty.
        with self._lock:
            if not self._file.closed:
                self._file.seek(0)
                self._file.write(msgspec.json.encode(self._record).ljust(1023) + b"\n")

    def close(self) -> None:
        with self._lock, self._held:
            self._file.close()
            retry_while_in_use(lambda: self._path.unlink(missing_ok=True))
