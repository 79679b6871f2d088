"""Saves checkpoints in the background, and computes how often to save."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from atoll.checkpoint.base import Snapshot, Store
from atoll.checkpoint.capture import POLL_S, AsyncCapture

FIRST_INTERVAL_S = 60.0
_MIN_INTERVAL_S = 10.0
_MAX_INTERVAL_S = 1800.0
_ASSUMED_MTBF_S = 12 * 3600.0
"""The time between failures that is assumed until there has been one."""

OnSaved = Callable[[int, str, dict[str, float]], None]


def interval_s(cost_s: float, writing_s: float, trained_s: float, num_failures: int) -> float:
    """Young's formula, which balances the cost of saving against the work that a failure loses.

    It is never so short that saving costs over 2%, or that the disk is busy for over half the time.
    """
    mtbf_s = (trained_s + FIRST_INTERVAL_S) / num_failures if num_failures else max(trained_s, _ASSUMED_MTBF_S)
    best_s = min(math.sqrt(2 * cost_s * mtbf_s), _MAX_INTERVAL_S)
    return max(best_s, _MIN_INTERVAL_S, 50 * cost_s, 2 * writing_s)


class AsyncSaver:
    """One save at a time. An error in the background is raised by the next call."""

    def __init__(self, store: Store, on_saved: OnSaved, heartbeat: Callable[[], None]) -> None:
        """`on_saved(step, where, costs)` is called in the background, and `heartbeat` while the caller waits."""
        self._store = store
        self._on_saved = on_saved
        self._heartbeat = heartbeat
        self._pool = ThreadPoolExecutor(1, "atoll-save")
        self._capture: AsyncCapture | None = None
        self._writing: Future[None] | None = None
        self._fenced = True
        self.blocked_s = 0.0
        """How long training waited for the last save."""
        self.cpu_s = 0.0
        """The CPU time that the last save took in the background."""
        self.writing_s = 0.0
        """The wall-clock time of the last save."""

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def save(
        self, snapshot: Snapshot, unhurried_s: float, max_bytes: float, start: float, scratch: Path | None = None
    ) -> None:
        """The tensors must stay as they are until `fence` or `wait` has returned. Training stopped at `start`."""
        self.wait()
        self._capture = AsyncCapture(snapshot, unhurried_s, max_bytes, scratch)
        self._fenced = False
        self.blocked_s = time.perf_counter() - start  # `_write` may read it before this method ends.
        self._writing = self._pool.submit(self._write, snapshot.step, self._capture)
        self._capture.copy_if_threadless(self._heartbeat)
        self.blocked_s = time.perf_counter() - start

    def fence(self) -> None:
        """Blocks until the snapshot has been copied, after which its tensors may change."""
        if self._capture and not self._fenced:
            start = time.perf_counter()
            self._capture.fence(self._heartbeat)
            self._fenced = True
            self.blocked_s += time.perf_counter() - start
        if not self.busy:
            self.wait()

    def wait(self) -> None:
        """Blocks until the last save is durable."""
        writing = self._writing
        capture = self._capture
        self._writing = None
        self._capture = None
        if writing and capture:
            while not wait([writing], POLL_S).done:
                capture.heartbeat_if_progressing(self._heartbeat)
            writing.result()

    def _write(self, step: int, capture: AsyncCapture) -> None:
        start = time.perf_counter()
        cpu_before_s = time.thread_time()
        try:
            where = self._store.write(step, capture)
        finally:
            capture.cancel()
        self.writing_s = time.perf_counter() - start
        self.cpu_s = time.thread_time() - cpu_before_s + capture.cpu_s
        self._on_saved(step, where, {"blocked_s": self.blocked_s, "cpu_s": self.cpu_s, "writing_s": self.writing_s})
