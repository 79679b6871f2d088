"""Handles stop signals during training. The first makes the run save and stop; the second exits at once."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from atoll.core import imports
from atoll.core.errors import StopOverdue, Stopped
from atoll.core.output import say_from_handler
from atoll.core.signals import SignalInterrupt, abort_abortable, is_forceful, on_signals

GRACE_S = 3.0
"""How long the step or evaluation under way may take to finish. After that the stop is overdue, and it is dropped."""
_ABORT_EVERY_S = 0.2


class StopSignal:
    """An overdue stop ends the generation as a lost peer does, which leaves the state of the last commit."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.wants_finish = False
        """Whether a callback has asked the run to end early, with its evaluation and export."""
        self.is_overdue = False
        self.aborts_compiling = False
        """Not in a sharded island, whose other processes would be left waiting."""
        self._listening = False
        self._has_had_forceful = False
        self._on_overdue: Callable[[str], None] = lambda _: None

    @contextmanager
    def listening(self, on_overdue: Callable[[str], None] = lambda _: None) -> Iterator[None]:
        """`on_overdue` is called on another thread, with the reason, and must end any wait for other islands."""
        self._on_overdue = on_overdue
        with on_signals(self._on_signal):
            self._listening = True
            try:
                yield
            finally:
                self._listening = False

    def check(self, message: str = "Stopped. Run the same command to resume.") -> None:
        if self.signal is not None:
            raise Stopped(message, self.signal)

    def check_overdue(self) -> None:
        """Call it often, wherever a step or an evaluation can be dropped."""
        if self.is_overdue:
            raise StopOverdue

    def pass_on(self, number: int) -> None:
        """From any thread: the launcher has had this signal. This process may have had it too."""
        if not self._listening:
            os._exit(128 + number)
        self.request(number)

    def _on_signal(self, number: int) -> None:
        if is_forceful(number):
            if self._has_had_forceful and not imports.owns_process:
                raise SignalInterrupt(number)  # Exiting would take a notebook's kernel, with all its variables.
            if self._has_had_forceful:
                os._exit(128 + number)  # Checkpoints are atomic, so the last one is whole.
            self._has_had_forceful = True
        if self.signal is None:
            self.request(number)
            say_from_handler("Stopping once the run is saved. Ctrl-C again exits at once.")

    def request(self, number: int) -> None:
        """Save and stop, as if this signal had come."""
        if self.signal is None:
            self.signal = number
            timer = threading.Timer(GRACE_S, self._expire)
            timer.daemon = True
            timer.start()

    def _expire(self) -> None:
        self.is_overdue = True
        if self._listening:
            self._on_overdue(str(StopOverdue()))
        # Again and again: the compiler may swallow one, or be about to begin its next kernel.
        while self._listening and self.aborts_compiling:
            abort_abortable()
            time.sleep(_ABORT_EVERY_S)
