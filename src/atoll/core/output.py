"""Standard streams that cannot end or hold up the work, whatever becomes of their reader, terminal or disk."""

import atexit
import io
import os
import queue
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cache
from typing import Any, TextIO

_WRITE_WAIT_S = 0.1
_EXIT_WAIT_S = 2.0
_MAX_QUEUED_WRITES = 10_000


class _BackgroundWriter:
    """Writes on a thread of its own. The caller waits for it only while the reader keeps up.

    It takes no lock that another call could hold, so signal handlers may use it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: queue.SimpleQueue[tuple[bytes, threading.Event]] = queue.SimpleQueue()
        self._last_write = threading.Event()
        self._last_write.set()
        self._is_behind = False
        threading.Thread(target=self._run, name="atoll-output", daemon=True).start()
        atexit.register(self._drain)

    def write(self, data: bytes) -> None:
        if self._queue.qsize() >= _MAX_QUEUED_WRITES:
            return
        if self._last_write.is_set():
            self._is_behind = False
        written = threading.Event()
        self._last_write = written
        self._queue.put((data, written))
        if not self._is_behind:
            self._is_behind = not written.wait(_WRITE_WAIT_S)

    def _drain(self) -> None:
        self._last_write.wait(_EXIT_WAIT_S)

    def _run(self) -> None:
        while True:
            data, written = self._queue.get()
            # This text is lost, but the next is tried: a full disk may have room again.
            with suppress(OSError):
                self._write_all(data)
            written.set()

    def _write_all(self, data: bytes) -> None:
        # Unlike `os.write`, this gives a Windows console characters, and not bytes in its code page.
        with open(self._descriptor, "wb", buffering=0, closefd=False) as stream:
            while data:
                count = stream.write(data)
                if count is None:  # Another process has made the descriptor non-blocking.
                    select.select([], [self._descriptor], [])
                else:
                    data = data[count:]


@cache
def _writer(descriptor: int, _pid: int) -> _BackgroundWriter:
    """One for each process, since a fork keeps no threads."""
    return _BackgroundWriter(descriptor)


class _BestEffortFile(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        _writer(self._descriptor, os.getpid()).write(bytes(data))
        return len(data)


@cache
def _wrap(descriptor: int, encoding: str) -> TextIO:
    """Kept for good, because logging handlers hold on to the stream that they first saw."""
    file: Any = _BestEffortFile(descriptor)
    return io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)


def best_effort(stream: TextIO) -> TextIO:
    """The process's own stream, with writes that never fail or block. A caller's replacement is returned as it is."""
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    return _wrap(stream.fileno(), stream.encoding)


@contextmanager
def best_effort_stderr() -> Iterator[None]:
    """Make `sys.stderr` best-effort within the block, which covers what libraries print too."""
    with redirect_stderr(best_effort(sys.stderr)):
        yield


def send_output_to_stderr() -> None:
    """For good, in a child process whose standard output is a pipe to its parent. Duplicate that pipe first."""
    os.dup2(2, 1)
    sys.stdout = sys.stderr = best_effort(sys.stderr)


def say_from_handler(message: str) -> None:
    """For signal handlers, which may have interrupted a write to `sys.stderr`."""
    _writer(2, os.getpid()).write(f"\n{message}\n".encode())


def open_missing_streams() -> None:
    """After `2>&-`, the next file to be opened would get that descriptor, and all messages with it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115
