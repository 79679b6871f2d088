"""Turns a deadlock between processes into an error. A timeout would be slow on an idle machine and wrong on a busy one.

A wait is a deadlock if, for `STRICT_DEADLOCK_S` seconds in all, no thread of any process that could end it is runnable.
"""

import os
import threading
import traceback
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

_SAMPLE_S = 0.25
_MAX_FRAMES = 6
_PACKAGE = f"{Path(__file__).parent}/"

watched_pids = set()
"""The processes with which this one shares any group."""


class WatchedFuture(Future):
    """Its waits raise `AssertionError` in a deadlock, which no code under test takes for a lost peer."""

    def __init__(self, description):
        super().__init__()
        self.description = f"{description}, called at {_place()}"

    def result(self):
        self.exception()
        return super().result()

    def exception(self):
        idle_s = 0.0
        while not wait([self], _SAMPLE_S).done:
            if not any(map(_is_runnable, list(watched_pids))):
                idle_s += _SAMPLE_S
            if idle_s >= float(os.environ.get("STRICT_DEADLOCK_S", 5)):
                raise AssertionError(f"NCCL deadlock: {self.description}")
        return super().exception()


def _is_runnable(pid):
    """A thread that waits for a core or for the disk counts, and the one that asks does not."""
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                state = (task / "stat").read_text().rpartition(") ")[2][:1]
                if state in ("R", "D") and int(task.name) != threading.get_native_id():
                    return True
    return False


def _place():
    """The innermost callers outside torch and this package."""
    places = []
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if "/site-packages/" not in file and not file.startswith(_PACKAGE):
            places.append(f"{'/'.join(file.split('/')[-2:])}:{line}")
        if len(places) == _MAX_FRAMES:
            break
    return " < ".join(places)
