"""The `atoll` command in real processes. They fork from one that has imported torch, so each starts in milliseconds."""

import json
import multiprocessing
import os
import socket
import sys
import time
from functools import cache, partial
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import psutil
from delay_line import enter

_FORKS = sys.platform == "linux"
"""On macOS, a forked process cannot use the GPU."""
_context = multiprocessing.get_context("forkserver" if _FORKS else "spawn")
_context.set_forkserver_preload(["warm_up"])
_MAX_RESERVATIONS = 64 if sys.platform == "linux" else 0
_reservations = []


@cache
def _start_fork_server():
    """It finds `warm_up` only through PYTHONPATH, since Python 3.11 does not pass `sys.path` on to it."""
    folders = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(folders)):
        forkserver.ensure_running()


def _run(arguments, log, environment, folder, prepare):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    # The fork server ignores an ImportError, which would only make every test slower.
    assert not _FORKS or "warm_up" in sys.modules, "The fork server could not import tests/warm_up.py."
    for step in prepare:
        step()

    from atoll.cli import run

    sys.exit(run(arguments))


class Process:
    def __init__(self, arguments, log, prepare=(), environment=None):
        """`prepare` holds functions that the new process calls first."""
        if _FORKS:
            _start_fork_server()
        self.log = log
        settings = ([*map(str, arguments)], log, {**os.environ, **(environment or {})}, log.parent, prepare)
        self.process = _context.Process(target=_run, args=settings)
        self.process.start()

    @property
    def output(self):
        return self.log.with_suffix(".out").read_text()

    @property
    def errors(self):
        path = self.log.with_suffix(".err")
        return path.read_text() if path.exists() else ""

    @property
    def is_stopped(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    def signal(self, number):
        os.kill(self.process.pid, number)

    def wait(self, code=0, timeout_s=120):
        self.process.join(timeout_s)
        assert self.process.exitcode == code, self.errors
        assert "Traceback" not in self.errors, self.errors
        return self

    def wait_for(self, text):
        until(lambda: text in self.errors or not self.process.is_alive())
        assert text in self.errors, self.errors
        return self


def as_flags(options):
    flags = []
    for name, value in options.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else map(str, values))]
    return flags


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def free_address():
    """An address that refuses connections until somebody listens there.

    On Linux the port stays bound, so the system gives it to no other test, not even while its server restarts.
    A server that names the port can still take it, since both sockets have SO_REUSEADDR and this one never listens.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    _reservations.append(reservation)
    while len(_reservations) > _MAX_RESERVATIONS:
        _reservations.pop(0).close()
    return f"127.0.0.1:{port}"


def lines(folder, key="loss", name="metrics.jsonl"):
    """The log's lines that have `key`."""
    path = Path(folder, name)
    found = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [line for line in found if key in line]


def column(folder, key="loss"):
    return [line[key] for line in lines(folder, key)]


def events(folder, kind):
    return [event for event in lines(folder, "kind", "events.jsonl") if event["kind"] == kind]


def on_host(network, index):
    return partial(enter, network.names[index])
