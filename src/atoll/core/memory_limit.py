"""`--memory`: what a process may still take, and a monitor that keeps freed memory from counting against it."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from atoll.core.device import release_memory, trim_heap
from atoll.core.errors import UserError

MARGIN_BYTES = 128 << 20
"""For what no plan counts: code that is loaded later, threads, and a checkpoint's buffers."""
_TRIM_WITHIN_BYTES = 96 << 20
_TRIM_GAIN_BYTES = 8 << 20
_POLL_S = 0.01
_RUN_TO_RUN_BYTES = 30 << 20
"""How much the memory use differs between two starts of one command."""


def runtime_bytes() -> int:
    """What this process takes now, with the margin."""
    release_memory()
    return psutil.Process().memory_info().rss + MARGIN_BYTES


def memory_too_low_error(asked: str | None, needed_bytes: float, reason: str) -> UserError:
    """With nothing `asked`, it is the machine's free memory that is too little."""
    smallest = f"{math.ceil((needed_bytes + _RUN_TO_RUN_BYTES) / 1e7) * 10}MB"
    if asked is None:
        return UserError(f"Too little memory is free {reason}. A process needs {smallest}.")
    return UserError(f"--memory {asked} is too little {reason}. The smallest that works is --memory {smallest}.")


@contextmanager
def enforce_memory_limit(
    ceiling_bytes: int | None, on_broken: Callable[[int], None] = lambda _: None
) -> Iterator[None]:
    """The heap keeps what is freed, which is faster. Near the ceiling it is made to give that back.

    `on_broken` is called with the resident bytes, the first time that the process is above the ceiling all the same.
    """
    if ceiling_bytes is None:
        yield
        return

    def watch() -> None:
        process = psutil.Process()
        baseline = 0
        has_reported = False
        while not ended.wait(_POLL_S):
            resident = process.memory_info().rss
            baseline = min(baseline, resident)
            if resident > max(ceiling_bytes - _TRIM_WITHIN_BYTES, baseline + _TRIM_GAIN_BYTES):
                trim_heap()
                baseline = process.memory_info().rss
            if resident > ceiling_bytes and not has_reported:
                has_reported = True
                on_broken(resident)

    ended = threading.Event()
    thread = threading.Thread(target=watch, name="atoll-ceiling", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
