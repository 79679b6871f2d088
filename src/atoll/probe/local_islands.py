"""The other islands of `probe --islands`. Each is a process that joins, and lives while its pipe from here is open."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from atoll.core.errors import AtollError
from atoll.core.oom import require_memory_for
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.session import ProbeSession

_START_S = 120.0


class _Order(msgspec.Struct):
    name: str
    index: int
    num_islands: int
    threads: int | None
    folder: bytes
    machine: str
    token: bytes
    first: str
    host: str | None


class LocalIslands:
    def __init__(self, session: ProbeSession) -> None:
        self._session = session
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._deadline = time.monotonic() + _START_S

    def start(self, first: str, name: str, host: str | None = None) -> None:
        """They join `first`, and are named after `name`."""
        own = self._session
        bench = self._session.bench
        require_memory_for(bench.num_islands - 1, f"--islands {bench.num_islands}")
        for index in range(1, bench.num_islands):
            called = f"island-{index}" if name == "island-0" else f"{name[:60]}-{index}"
            # In a session of its own, so that Ctrl-C reaches this process alone. Descriptor 2 is standard error.
            command = [sys.executable, "-P", "-m", __name__]
            process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
            self._processes[called] = process
            folder = os.fsencode(bench.folder)
            token = os.fsencode(own.token or "")
            order = _Order(called, index, bench.num_islands, bench.threads, folder, own.machine, token, first, host)
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(msgspec.json.encode(order) + b"\n")

    def check(self, alone: bool) -> None:
        """While the probe waits for islands. If this machine is `alone`, they are the only ones that can be late."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise AtollError(f"Local island {name} ended with status {process.returncode} before the probe began.")
        if alone and time.monotonic() > self._deadline:
            raise AtollError(f"The local islands have not all joined in {_START_S:g} s. Try fewer --islands.")

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.communicate()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.readline() or sys.exit(1), type=_Order)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    bench = DeviceAllocation(Path(os.fsdecode(order.folder)), order.threads, order.index, order.num_islands)
    session = ProbeSession(
        bench, order.name, True, order.machine, os.fsdecode(order.token) or None, lambda *_, **__: None
    )
    try:
        session.join([order.first], None, lambda *_: None, order.host)
    except AtollError as error:
        sys.exit(error.exit_code)  # The first island says what became of this one.


if __name__ == "__main__":
    main()
