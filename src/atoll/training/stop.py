"""Ctrl-C and SIGTERM. The first asks the run to save and stop; the second ends the process at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from atoll.core.errors import Stopped


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._listening = self._passed_on = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may handle signals.
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._hear) for number in numbers}
        self._listening = True
        try:
            yield
        finally:
            self._listening = False
            for number, handler in before.items():
                signal.signal(number, handler)

    def check(self, message: str = "Stopped. Run the same command to resume.") -> None:
        if self.signal is not None:
            raise Stopped(message, self.signal)

    def pass_on(self, number: int) -> None:
        """From any thread: the launcher has had this signal. This process may have had it too."""
        if not self._listening:
            os._exit(128 + number)
        self._passed_on, self.signal = self.signal is None, number

    def _hear(self, number: int, _frame: Any) -> None:
        if self._passed_on:
            self._passed_on = False
            return
        if self.signal is not None:
            os._exit(128 + number)  # Checkpoints are atomic, so the last one is whole.
        self.signal = number
        os.write(2, b"\nStopping once the run is saved. Ctrl-C again exits at once.\n")
