"""What Linux reports about this machine and this thread. On other systems, the values are 0 or empty."""

import os
import platform
import socket
import sys
from contextlib import suppress
from pathlib import Path

from atoll.core.seeds import derive


def _read_proc_field(path: str, name: str) -> str:
    with suppress(OSError), Path(path).open(encoding="utf-8") as file:
        return next((line[len(name) :].strip(" \t\n:") for line in file if line.startswith(name)), "")
    return ""


def host_id() -> str:
    """Identifies the running kernel. It changes with each boot, and containers on one machine share it."""
    boot_id = _read_proc_field("/proc/sys/kernel/random/boot_id", "") or socket.gethostname()
    return f"{derive(boot_id) % 16**12:012x}"


def cpu_name() -> str:
    return _read_proc_field("/proc/cpuinfo", "model name") or platform.machine()


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, in any container."""
    return int(_read_proc_field("/proc/vmstat", "oom_kill ") or 0)


class RunQueue:
    """Measures how long the thread that created it has been ready to run, with no core to run on."""

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def seconds(self) -> float:
        if sys.platform != "linux" or self._file is None:
            return 0.0
        return int(os.pread(self._file, 64, 0).split()[1]) * 1e-9

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None
