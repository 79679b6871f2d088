"""The worker processes that a command starts. One that dies after it has been ready is started again."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from atoll.core.errors import AtollError, UserError

PROGRAM = [sys.executable, "-P", "-m", "atoll.serving.cluster.child"]


class Children:
    """Each reads its orders from a pipe, and exits when that closes, however this process ends."""

    def __init__(self, on_failure: Callable[[AtollError], None]) -> None:
        self._on_failure, self._lock, self._is_closed = on_failure, threading.Lock(), False
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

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
            if not (last.get("ready") or self._is_closed):
                kind, status = UserError if last.get("is_mistake") else AtollError, child.returncode
                return self._on_failure(
                    kind(last.get("error") or f"Worker {number} ended with status {status} as it loaded.")
                )
