"""A helper program that exchanges messages of bytes with its parent, over its standard input and output.

`multiprocessing.Pipe` would need a child that inherits further descriptors, which on Windows it cannot.
"""

import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

_LENGTH_BYTES = 8

if sys.platform == "win32":
    OWN_SESSION: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OWN_SESSION: dict[str, Any] = {"start_new_session": True}
"""The options of `Popen` with which a child hears no Ctrl-C from the terminal."""


class PipeConnection:
    """Like a `multiprocessing` connection, it raises `EOFError` or `OSError` once the other end has gone."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def send_bytes(self, message: bytes) -> None:
        self._outgoing.write(len(message).to_bytes(_LENGTH_BYTES))
        self._outgoing.write(message)
        self._outgoing.flush()

    def recv_bytes(self) -> bytes:
        return self._read(int.from_bytes(self._read(_LENGTH_BYTES)))

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data


class ChildProgram(PipeConnection):
    """The parent's end. The child is killed by `stop`, or once nothing refers to this object."""

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **OWN_SESSION, **popen_options
        )
        assert process.stdin and process.stdout
        super().__init__(process.stdout, process.stdin)
        self.stop = weakref.finalize(self, _stop, process)


def connect_to_parent() -> PipeConnection:
    """The child's end. From then on, what the child prints to standard output is dropped."""
    connection = PipeConnection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.close(nothing)
    return connection


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin and process.stdout
    process.kill()
    process.wait()
    process.stdout.close()
    with suppress(OSError):  # Closing tries again to send what the child never read.
        process.stdin.close()
