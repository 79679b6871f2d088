"""The signals that ask a command to stop: Ctrl-C, SIGTERM, and a closed terminal's SIGHUP or Windows' Ctrl-Break."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from atoll.core.errors import StopOverdue

if sys.platform == "win32":
    _STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    _STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNWIND_S = 3.0


class SignalInterrupt(KeyboardInterrupt):
    """A stop signal came while there was nothing to save. Like Ctrl-C, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = 128 + number


class _Abort(BaseException):
    """It is no `Exception`, so that libraries do not catch it."""


def is_forceful(number: int) -> bool:
    """Whether two such signals mean "exit at once". A closing terminal sends SIGHUP twice, and systemd adds one."""
    return sys.platform == "win32" or number != signal.SIGHUP


@contextmanager
def on_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread may handle signals, so on any other this does nothing. Under nohup, SIGHUP stays ignored."""
    with _handling(lambda number, _: handler(number)):
        yield


def ignore_signals() -> None:
    """For a worker process that its parent needs while it stops."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Outside any inner `on_signals`, a stop signal raises `SignalInterrupt`, so that unfinished files are removed.

    If the block has not ended a few seconds later, as in a long call into a library, the process exits.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()
    reader, writer = socket.socketpair()  # Windows has no non-blocking pipe.
    writer.setblocking(False)
    threading.Thread(target=_exit_if_stuck, args=(reader, ended), name="atoll-signals", daemon=True).start()
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        with _handling(_interrupt):
            yield
    finally:
        ended.set()
        signal.set_wakeup_fd(before)
        writer.close()


@contextmanager
def abortable() -> Iterator[None]:
    """Around a long library call that changes none of the run's state: `abort_abortable` ends it with `StopOverdue`.

    Windows has no signal to spare for that, so there the call runs to its end.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.getsignal(signal.SIGURG)  # It is ignored by default, so it does nothing outside this block.
    try:
        try:
            signal.signal(signal.SIGURG, _abort)
            yield
        finally:
            signal.signal(signal.SIGURG, before)
    except _Abort:
        raise StopOverdue from None


def abort_abortable() -> None:
    """End the main thread's `abortable` block, if it is in one. Any thread may call this."""
    if sys.platform != "win32":
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


def _abort(_number: int, _frame: object) -> None:
    raise _Abort


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = list(_STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else []
    if sys.platform != "win32" and numbers and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def _interrupt(number: int, _frame: object) -> None:
    raise SignalInterrupt(number)


def _exit_if_stuck(reader: socket.socket, ended: threading.Event) -> None:
    """Python writes each signal's number to the socket at once, even while the main thread cannot run its handler."""
    with reader:
        reader.settimeout(None)  # A library may have set a default.
        while byte := reader.recv(1):
            number = byte[0]
            if signal.getsignal(number) is not _interrupt or ended.wait(_UNWIND_S):
                continue
            if signal.getsignal(number) is _interrupt:  # Otherwise an inner handler has it, and may be saving.
                os._exit(128 + number)
