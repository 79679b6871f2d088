"""A child process's side of its pipes to a `Supervisor`, and the format of the messages on them."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from atoll.core.errors import AtollError, Stopped, UserError
from atoll.core.output import send_output_to_stderr

Message = dict[str, Any]

_READ_BYTES = 1 << 16


class ParentPipe:
    """Takes over standard input and output, and reads the start message. Open it before any slow import.

    From then on, the process exits as soon as its parent has gone, and what it prints goes to standard error.
    """

    def __init__(self, on_message: Callable[[Message], None] | None = None) -> None:
        """`on_message` is called on another thread, with each message after the start message."""
        # Unbuffered, since a daemon thread must hold no lock of sys.stdin when the interpreter exits.
        messages = read_messages(open(0, "rb", buffering=0, closefd=False))  # noqa: SIM115
        self._output = os.dup(1)
        self._output_lock = threading.Lock()
        send_output_to_stderr()
        start_message = next(messages, None)
        if start_message is None:
            os._exit(1)
        self.start_message = start_message
        watch_parent(messages, on_message)

    def send(self, **message: Any) -> None:
        with self._output_lock:
            write_message(self._output, message)

    def send_error(self, error: AtollError) -> None:
        """The parent finds it in `ChildExit.error`."""
        self.send(error=str(error), exit_code=error.exit_code)


def decode_error(message: Message) -> AtollError | None:
    """The error in a message from `ParentPipe.send_error`."""
    exit_code = message.get("exit_code")
    if exit_code is None:
        return None
    if exit_code > 128:
        return Stopped(message["error"], exit_code - 128)
    if exit_code == UserError.exit_code:
        return UserError(message["error"])
    return AtollError(message["error"])


def watch_parent(messages: Iterator[Message], on_message: Callable[[Message], None] | None = None) -> None:
    """Read the parent's messages in the background, and end this process when they end."""

    def watch() -> None:
        for message in messages:
            if on_message:
                on_message(message)
        os._exit(1)

    threading.Thread(target=watch, name="atoll-parent", daemon=True).start()


def write_message(descriptor: int, message: Message) -> None:
    data = json.dumps(message).encode() + b"\n"
    while data:  # A signal can cut a write short.
        data = data[os.write(descriptor, data) :]


def read_messages(pipe: IO[bytes]) -> Iterator[Message]:
    """Other lines are skipped: a library may print as it is imported, and a kill may cut the last line short."""
    for line in _lines(pipe):
        try:
            message = json.loads(line)
        except ValueError:
            continue
        if isinstance(message, dict):
            yield message


def _lines(pipe: IO[bytes]) -> Iterator[bytes]:
    """`pipe` is unbuffered, so its own lines would take a system call for each byte of a pickled closure."""
    unfinished = bytearray()
    while chunk := pipe.read(_READ_BYTES):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(unfinished) + end
            unfinished.clear()
        unfinished += rest
