"""`timings/owner.json`: which process is recording. It is left behind only by one that ends without a word."""

import fcntl
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from atoll.diagnose import host
from atoll.diagnose.entries import FORMAT, Count, Incident, Name, What
from atoll.diagnose.log import FOLDER

STALE_S = 5.0
_BLAME_KERNEL_S = 3600.0
"""After this long, a kill for lack of memory may as well have hit another process."""
_BYTES = 4096


class _Mark(msgspec.Struct):
    format: int
    island: Name
    process: Name
    epoch: Name
    step: Count
    host: Name
    oom_kills: Count


@dataclass(frozen=True)
class Presence:
    is_live: bool = False
    incident: Incident | None = None


def _path(run: Path) -> Path:
    return run / FOLDER / "owner.json"


def presence(run: Path) -> Presence:
    try:
        with _path(run).open("rb") as file:
            mark = msgspec.json.decode(file.read(_BYTES), type=_Mark)
            age_s = time.time() - os.fstat(file.fileno()).st_mtime
            is_live = True
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_live = False
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return Presence()
    what: What = "vanished"
    text = "ended without a word: it was killed, or its machine went down"
    if is_live and age_s < STALE_S:
        return Presence(True)
    if is_live:
        what = "frozen"
        text = f"still holds its folder, but has given no sign of life for {age_s:.0f} s"
    elif mark.host == host.host_id() and host.oom_kills() > mark.oom_kills and age_s < _BLAME_KERNEL_S:
        what = "killed_for_memory"
        text = "ended without a word, and the kernel has killed a process for lack of memory"
    return Presence(is_live, Incident(what, mark.island, mark.process, mark.epoch, mark.step, mark.island, text))


class RecordingOwner:
    """Make it only while holding the run's folder."""

    def __init__(self, run: Path, island: str, process: str) -> None:
        self._path = _path(run)
        self._mark = _Mark(FORMAT, island, process, "", 0, host.host_id(), 0)
        self._file = self._path.open("wb", buffering=0)
        self._lock = threading.Lock()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.touch("", 0, host.oom_kills())

    def touch(self, epoch: str, step: int, oom_kills: int) -> None:
        """Call it well within `STALE_S`."""
        self._mark.epoch = epoch
        self._mark.step = step
        self._mark.oom_kills = oom_kills
        # In place and of one length, so that a reader never finds the file empty.
        with self._lock:
            if not self._file.closed:
                os.pwrite(self._file.fileno(), msgspec.json.encode(self._mark).ljust(1023) + b"\n", 0)

    def close(self) -> None:
        with self._lock:
            try:
                self._path.unlink(missing_ok=True)
            finally:
                self._file.close()
