"""Typed point-to-point messages on a `Link`, with a queue for each topic, so that several parts can share the link."""

from collections.abc import Callable, Collection
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from torch import Tensor

from atoll.core.errors import ProtocolError
from atoll.net.collectives.link import NO_BODY, Link

T = TypeVar("T")

_POLL_S = 0.1


class Received(NamedTuple, Generic[T]):
    sender: int
    message: T
    body: Tensor


class Topic(Generic[T]):
    """Any thread may post, and one receives. Messages from one sender arrive in order."""

    def __init__(self, link: Link, index: int, kind: Any) -> None:
        self._link = link
        self._prefix = bytes([index])
        self._kind = kind
        self.queue: SimpleQueue[tuple[int, bytes, Tensor]] = SimpleQueue()

    def post(self, targets: Collection[int], message: T, body: Tensor = NO_BODY) -> None:
        """It does not wait. `body` is uint8, and must not change afterwards."""
        if targets:
            self._link.post(targets, self._prefix + msgspec.msgpack.encode(message), body)

    def poll(self, timeout_s: float = 0.0) -> Received[T] | None:
        try:
            sender, header, body = self.queue.get(block=timeout_s > 0, timeout=timeout_s)
        except Empty:
            return None
        try:
            return Received(sender, msgspec.msgpack.decode(header, type=self._kind), body)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ProtocolError(f"An island sent a damaged message: {error}") from None

    def receive(self, check: Callable[[], None]) -> Received[T]:
        """It waits without a deadline, until a message comes, `check` raises, or the link fails with `PeerLost`."""
        while (received := self.poll(_POLL_S)) is None:
            check()
            self._link.check()
        return received


class Topics:
    """All members add the same topics in the same order, and then `listen`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._topics: list[Topic[Any]] = []

    def add(self, kind: Any) -> Topic[Any]:
        """`kind` is the type against which its messages are checked."""
        self._topics.append(Topic(self._link, len(self._topics), kind))
        return self._topics[-1]

    def listen(self, max_body_bytes: int) -> None:
        queues = [topic.queue for topic in self._topics]

        def deliver(sender: int, header: bytes, body: Tensor) -> None:
            if not header or header[0] >= len(queues):
                raise ProtocolError("An island sent a message on an unknown topic.")
            queues[header[0]].put((sender, header[1:], body))

        self._link.listen(deliver, max_body_bytes)
