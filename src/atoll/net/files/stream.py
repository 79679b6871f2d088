"""A one-way stream of large items, from an island to one that follows it."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from atoll.core.errors import ProtocolError
from atoll.net import messages as m
from atoll.net.link_timing import grow_transfer, without_latency
from atoll.net.transport.channel import STALL_S, Channel, unexpected
from atoll.net.waiting import Check

_FIRST_BYTES = 2**14
_MAX_BYTES = 2**23
_LONG_ENOUGH_S = 0.15
_WRITE_BYTES = 2**20


def size_within(item: m.StreamItem, limit: int) -> int:
    if item.size > limit:
        raise ProtocolError(f"A peer announced {item.size} bytes; the limit is {limit}.")
    return item.size


class StreamSender:
    def __init__(self, connection: Channel) -> None:
        """Answers the follower's probes, and so learns `bytes_per_s`."""
        self.connection = connection
        while isinstance(message := connection.receive(), m.LatencyProbe):
            self.send(b"", memoryview(bytes(message.size)))
        if not isinstance(message, m.StreamBegin):
            raise unexpected(message)
        self.bytes_per_s = message.bytes_per_s

    def send(self, header: bytes, data: memoryview) -> None:
        self.send_parts(header, len(data), [data])

    def send_parts(self, header: bytes, size: int, parts: Iterable[memoryview]) -> None:
        """One item of `size` bytes. Each part has been sent when the next is asked for."""
        self.connection.send(m.StreamItem(header, size))
        for part in parts:
            for start in range(0, len(part), _WRITE_BYTES):
                self.connection.stream.write(part[start : start + _WRITE_BYTES], timeout_s=STALL_S)


class StreamReceiver:
    """A broken stream raises `OSError`."""

    def __init__(self, connection: Channel, check: Check) -> None:
        self.connection = connection
        self._check = check

    def begin(self) -> tuple[float, float]:
        """Time the link, tell the sender, and return its bandwidth in bytes per second and its one-way latency."""
        latency_s = min(self._time_probe(0, b"") for _ in range(2))
        buffer = bytearray(_MAX_BYTES)

        def time_transfer(size: int) -> float:
            return self._time_probe(min(size, _MAX_BYTES), buffer)

        size, _ = grow_transfer(time_transfer, _FIRST_BYTES, _MAX_BYTES, _LONG_ENOUGH_S + 2 * latency_s)
        # The first long one may have met a shaper with credit to spare. Later ones can only be slowed by a busy core.
        seconds = min(time_transfer(size) for _ in range(2))
        bytes_per_s = min(size, _MAX_BYTES) / without_latency(seconds, latency_s)
        self.connection.send(m.StreamBegin(bytes_per_s))
        return bytes_per_s, latency_s / 2

    def next(self, timeout_s: float) -> m.StreamItem | None:
        """The next item if it begins in time. Its bytes must then be taken with `fill`."""
        if not self.connection.stream.wait_readable(timeout_s):
            self._check()
            return None
        message = self.connection.receive()
        if isinstance(message, m.Rejection):
            raise ConnectionError(message.reason)
        if not isinstance(message, m.StreamItem):
            raise unexpected(message)
        return message

    def wait(self) -> m.StreamItem:
        while not (item := self.next(0.1)):
            pass
        return item

    def fill(self, item: m.StreamItem, limit: int, allocate: Callable[[int], Any]) -> memoryview:
        """Read the item's bytes into a buffer from `allocate`."""
        buffer = memoryview(allocate(size_within(item, limit)))[: item.size]
        self.read(buffer)
        return buffer

    def read(self, remaining: memoryview) -> None:
        """In place of `fill`: take the item's next bytes."""
        stream = self.connection.stream
        deadline = time.monotonic() + STALL_S
        while remaining:
            self._check()
            stream.wait_readable(0.1, len(remaining))
            if size := stream.read_nowait(remaining):
                remaining = remaining[size:]
                deadline = time.monotonic() + STALL_S
            elif time.monotonic() > deadline:
                raise TimeoutError("no answer in time")

    def _time_probe(self, size: int, buffer: Any) -> float:
        start = time.perf_counter()
        self.connection.send(m.LatencyProbe(size))
        self.fill(self.wait(), size, lambda _: buffer)
        return time.perf_counter() - start
