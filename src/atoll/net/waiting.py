"""Cancellable waits. Neither torch nor a socket can be interrupted while it waits for a peer that has died."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed, wait
from typing import Any, TypeVar

T = TypeVar("T")

POLL_S = 0.02

Check = Callable[[], None]
"""Called many times a second during a wait, which it can end by raising."""


def start(work: Callable[[], T], daemon: bool = True) -> "Future[T]":
    """Run `work` on a new thread."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="atoll-connect", daemon=daemon).start()
    return future


def result(future: "Future[T]", check: Check) -> T:
    """Wait for the future, unless `check` raises first."""
    while not wait([future], POLL_S).done:
        check()
    return future.result()


def first(futures: "Sequence[Future[T]]") -> "Future[T]":
    """The first that succeeds. If none does, this raises the error of one."""
    for future in as_completed(futures):
        if not future.exception():
            break
    future.result()
    return future


def close_result(future: "Future[Any]") -> None:
    """A callback, for a connection that is no longer wanted."""
    if not future.exception():
        future.result().close()
