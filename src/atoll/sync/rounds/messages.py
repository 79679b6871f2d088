"""What islands tell each other outside collectives, and the one lock under which it is handled."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from torch import Tensor

from atoll.core.errors import ProtocolError
from atoll.net.collectives.link import NO_BODY, Link
from atoll.sync.rounds.scheduler import Assignment, TaskResult


class _Note(Struct, frozen=True, tag=True, array_like=True):
    pass


class WorkerStatus(_Note, frozen=True):
    """To the referee, when an island begins a step or has something new to ask."""

    step: int
    requests: int
    follower_rate: float
    fingerprint: list[float]


class AssignmentMessage(_Note, frozen=True):
    """From the referee. The requests come with the first of the verdicts."""

    ruling: Assignment
    requests: int
    follower_rate: float


class Waiting(_Note, frozen=True):
    """The sender has waited too long for this step's sum."""

    step: int
    referee: int
    still_s: float
    """An island whose computing has moved within this time is only slow, and is about to finish."""


class Busy(_Note, frozen=True):
    """To the referee, in answer to `Waiting`: the sender is stuck in its rows."""

    step: int


class VoidStep(_Note, frozen=True):
    """From the referee: nobody will commit this step's sum. Tasks follow."""

    step: int
    late: list[int]


Note = WorkerStatus | AssignmentMessage | TaskResult | Waiting | Busy | VoidStep
N = TypeVar("N", bound=Note)
_POLL_S = 0.05


class RoundMessages:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.changed = threading.Condition()
        self._handlers: dict[type, Callable[[int, Any, Tensor], None]] = {}
        self._failure: Exception | None = None

    def on(self, kind: type[N], handler: Callable[[int, N, Tensor], None]) -> None:
        """It is given the sender, the note and the body, on any thread, with the lock held."""
        self._handlers[kind] = handler

    def open(self, max_body_bytes: int) -> None:
        self.link.listen(self._receive, max_body_bytes)

    def tell(self, note: Note, to: Collection[int] | None = None, body: Tensor = NO_BODY) -> None:
        """By default to all. This island handles its own at once."""
        to = range(self.link.size) if to is None else to
        own = self.link.rank
        with self.changed:
            self.link.post([rank for rank in to if rank != own], msgspec.msgpack.encode(note), body)
            if own in to:
                self._handlers[type(note)](own, note, body)
                self.changed.notify_all()

    def wait(self) -> None:
        """With the lock held: for a note, or a moment. Raises `PeerLost` if none can come."""
        self.link.check()
        if self._failure:
            raise self._failure
        self.changed.wait(_POLL_S)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Holds the lock on another thread than the training's, and passes any error on to that one."""
        with self.changed:
            try:
                yield
            except Exception as error:
                self._failure = error
            self.changed.notify_all()

    def _receive(self, sender: int, text: bytes, body: Tensor) -> None:
        with self.in_background():
            try:
                note = msgspec.msgpack.decode(text, type=Note)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ProtocolError(f"An island sent a damaged note: {error}") from None
            self._handlers[type(note)](sender, note, body)
