"""Stop signals and broken output on cue. Each public function gives something for a `Process` to `prepare`."""

import fcntl
import os
import pkgutil
import pty
import signal
import threading
from contextlib import suppress
from functools import partial
from itertools import count

from atoll.training import stop


def _before_call(target, number, action):
    owner_name, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    real = getattr(owner, name)
    calls = count(1)

    def on_cue(*arguments, **options):
        if next(calls) == number:
            action()
        return real(*arguments, **options)

    setattr(owner, name, on_cue)


def _signal_and_outlast_grace():
    overdue = threading.Event()
    expire = stop.StopSignal._expire

    def expire_and_tell(self):
        self.is_overdue = True
        overdue.set()
        expire(self)

    stop.StopSignal._expire = expire_and_tell
    stop.GRACE_S = 0.01
    signal.raise_signal(signal.SIGTERM)
    overdue.wait()


def overdue_in(target, number=1):
    """That call of the function takes longer than a stop may wait."""
    return partial(_before_call, target, number, _signal_and_outlast_grace)


def _signal_and_hang():
    stop.GRACE_S = 0.01
    signal.raise_signal(signal.SIGTERM)
    threading.Event().wait()


def hanging_in(target, number=1):
    """That call of the function gets SIGTERM, and would never end."""
    return partial(_before_call, target, number, _signal_and_hang)


def _signal_and_ignore():
    with suppress(BaseException):
        _signal_and_hang()
    threading.Event().wait()


def deaf_in(target):
    """As a library call that swallows the exception that was to end it."""
    return partial(_before_call, target, 1, _signal_and_ignore)


def _dead_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def _closed_terminal():
    master, terminal = pty.openpty()
    os.close(master)
    return terminal


def _full_disk():
    return os.open("/dev/full", os.O_WRONLY)


def _stalled_pipe():
    _, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    return writer


def _redirect(make):
    descriptor = make()
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


BROKEN_OUTPUTS = {
    make.__name__.lstrip("_"): partial(_redirect, make)
    for make in (_dead_pipe, _closed_terminal, _full_disk, _stalled_pipe)
}


def nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
