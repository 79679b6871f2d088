"""The worker processes that a command starts. One that dies after it has been ready is started again."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from atoll.core.errors import AtollError, UserError
from atoll.core.oom import FOR_MEMORY, OomKills
from atoll.core.progress import ProgressDisplay

PROGRAM = [sys.executable, "-P", "-m", "atoll.serving.workers.child"]


class LocalWorkers:
    """Each reads its orders from a pipe, and exits when that closes, however this process ends."""

    def __init__(self, on_failure: Callable[[AtollError], None]) -> None:
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._is_closed = False
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._oom_kills = OomKills()

    def start(self, number: int, orders: dict[str, Any]) -> None:
        threading.Thread(target=self._keep, args=(number, orders), name="atoll-child", daemon=True).start()

    def kill(self, number: int) -> None:
        self._processes[number].kill()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _keep(self, number: int, orders: dict[str, Any]) -> None:
        while True:
            with self._lock:
                if self._is_closed:
                    return
                self._processes[number] = child = subprocess.Popen(PROGRAM, 0, None, subprocess.PIPE, subprocess.PIPE)
            with child, suppress(BrokenPipeError):
                assert child.stdin and child.stdout
                last: dict[str, Any] = {}
                child.stdin.write(json.dumps(orders).encode() + b"\n")
                for line in child.stdout:
                    last = json.loads(line)
            if self._is_closed:
                return
            ending = f"Worker {number} {self._oom_kills.describe_exit(child.returncode)}"
            if not last.get("ready"):
                return self._on_failure(_failure_to_load(ending, last))
            ProgressDisplay().say(f"{ending}. Starting it again.")


def _failure_to_load(ending: str, report: dict[str, Any]) -> AtollError:
    if ending.endswith(FOR_MEMORY):
        return UserError(f"{ending} as it loaded. Start fewer processes, or allow more memory.")
    kind = UserError if report.get("is_mistake") else AtollError
    return kind(report.get("error") or f"{ending} as it loaded.")
