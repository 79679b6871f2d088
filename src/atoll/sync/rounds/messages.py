"""The messages that islands send each other outside collectives, and the one lock under which they are handled."""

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


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class WorkerStatus(_Message, frozen=True):
    """Sent to the coordinator when an island begins a step or has something new to ask."""

    step: int
    requests: int
    follower_rate: float
    fingerprint: list[float]


class AssignmentMessage(_Message, frozen=True):
    """Sent by the coordinator. The requests take effect with the first of the commits."""

    assignment: Assignment
    requests: int
    follower_rate: float


class Waiting(_Message, frozen=True):
    """The sender has waited too long for this step's all-reduce."""

    step: int
    coordinator_rank: int
    still_s: float
    """An island whose computation has progressed within this time is only slow, and is about to finish."""


class Busy(_Message, frozen=True):
    """Sent to the coordinator in reply to `Waiting`: the sender's computation has stalled."""

    step: int


class VoidStep(_Message, frozen=True):
    """Sent by the coordinator: nobody will commit this step's all-reduce. Tasks follow."""

    step: int
    late: list[int]


RoundMessage = WorkerStatus | AssignmentMessage | TaskResult | Waiting | Busy | VoidStep
MessageT = TypeVar("MessageT", bound=RoundMessage)
_POLL_S = 0.05


class RoundMessages:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.changed = threading.Condition()
        self._handlers: dict[type, Callable[[int, Any, Tensor], None]] = {}
        self._failure: Exception | None = None

    def on(self, kind: type[MessageT], handler: Callable[[int, MessageT, Tensor], None]) -> None:
        """The handler is given the sender, the message and the body, on any thread, with the lock held."""
        self._handlers[kind] = handler

    def open(self, max_body_bytes: int) -> None:
        self.link.listen(self._receive, max_body_bytes)

    def send(self, message: RoundMessage, to: Collection[int] | None = None, body: Tensor = NO_BODY) -> None:
        """Send to these ranks, or by default to all. This island handles its own message at once."""
        to = range(self.link.size) if to is None else to
        own_rank = self.link.rank
        with self.changed:
            self.link.post([rank for rank in to if rank != own_rank], msgspec.msgpack.encode(message), body)
            if own_rank in to:
                self._handlers[type(message)](own_rank, message, body)
                self.changed.notify_all()

    def wait(self) -> None:
        """Wait a moment for a message, with the lock held. Raises `PeerLost` if none can come."""
        self.link.check()
        if self._failure:
            raise self._failure
        self.changed.wait(_POLL_S)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Holds the lock on a background thread, and passes any error on to the training thread."""
        with self.changed:
            try:
                yield
            except Exception as error:
                self._failure = error
            self.changed.notify_all()

    def _receive(self, sender: int, encoded: bytes, body: Tensor) -> None:
        with self.in_background():
            try:
                message = msgspec.msgpack.decode(encoded, type=RoundMessage)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ProtocolError(f"An island sent a damaged message: {error}") from None
            self._handlers[type(message)](sender, message, body)
