"""Waits for work on a GPU on a thread of its own, so that the training thread stays free and can be interrupted."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch

from atoll.core.device import make_current
from atoll.core.errors import describe

IsDone = Callable[[], bool]
"""Says without blocking whether work on a device has completed. It raises `RuntimeError` if the work has failed."""

_POLL_S = 0.001


class DeviceWaiter:
    """It polls, since a blocking wait for a GPU cannot be given up."""

    def __init__(self, device: torch.device, on_error: Callable[[str], None]) -> None:
        self._device = device
        self._on_error = on_error
        self._jobs: SimpleQueue[tuple[IsDone, Callable[[], None]] | None] = SimpleQueue()
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="atoll-device-waiter", daemon=True)
        self.thread.start()

    def after(self, is_done: IsDone, action: Callable[[], None]) -> None:
        """Run `action` once the work has completed, and after all earlier actions."""
        self._jobs.put((is_done, action))

    def close(self) -> None:
        """Actions that have not run are dropped."""
        self._closed.set()
        self._jobs.put(None)

    def _run(self) -> None:
        try:
            make_current(self._device)  # Or the first query would take memory on the first GPU, for a context.
            while self._run_next():
                pass
        except RuntimeError as error:
            self._on_error(describe(error))

    def _run_next(self) -> bool:
        """A function of its own, so that a job's tensors are freed before the wait for the next job."""
        job = self._jobs.get()
        if job is None:
            return False
        is_done, action = job
        while not is_done():
            if self._closed.wait(_POLL_S):
                return False
        action()
        return True
