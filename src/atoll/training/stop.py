"""Ctrl-C and SIGTERM. The first asks the run to save and stop; the second ends the process at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from atoll.core.errors import Stopped
from atoll.core.signals import on_signals


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._listening = self._passed_on = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with on_signals(self._hear):
            self._listening = True
            try:
                yield
            finally:
                self._listening = False

    def check(self, message: str = "Stopped. Run the same command to resume.") -> None:
        if self.signal is not None:
            raise Stopped(message, self.signal)

    def pass_on(self, number: int) -> None:
        """From any thread: the launcher has had this signal. This process may have had it too."""
        if not self._listening:
            os._exit(128 + number)
        self._passed_on, self.signal = self.signal is None, number

    def _hear(self, number: int) -> None:
        if self._passed_on:
            self._passed_on = False
            return
        if self.signal is not None:
            os._exit(128 + number)  # Checkpoints are atomic, so the last one is whole.
        self.signal = number
        os.write(2, b"\nStopping once the run is saved. Ctrl-C again exits at once.\n")
