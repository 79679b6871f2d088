"""Pieces and receipts as frames on one path's connection. Nothing here blocks."""

import socket
import struct
import threading
import time
from collections.abc import Iterator

from atoll.net.collectives.multipath.reassembly import MAX_PIECE_BYTES, Receipt, Segment
from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.net.transport.tls import TlsStream

_HEAD = struct.Struct("!QqI")
"""A serial, an offset and a size. Serial 0 is a receipt, whose offset is what has been consumed."""


class Subflow:
    """A connection that has ended, or that breaks the format, raises `OSError`."""

    def __init__(self, stream: TlsStream, num_paths: int, meter: TrafficMeter) -> None:
        self.stream = stream
        self.socket = stream.socket
        self._meter = meter
        self.closed = threading.Event()
        self.receipt: Receipt | None = None
        """Still to be sent. A newer one takes its place, so that none pile up on a dead path."""
        self._times = struct.Struct(f"!{1 + 2 * num_paths}Q")
        self._head: tuple[int, int, float] | None = None
        self._buffer = self._rest = memoryview(bytearray(_HEAD.size))

    def close(self) -> None:
        self.stream.close()
        self.closed.set()

    def discard_unsent(self) -> None:
        """At `close`, when the kernel would go on sending it."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def flush(self, pieces: list[Segment]) -> None:
        parts: list[bytes | memoryview] = []
        if (receipt := self.receipt) and self.stream.flush():
            latest = (number for serial, when in receipt.latest for number in (serial, round(when * 1e6)))
            body = self._times.pack(round(receipt.time * 1e6), *latest)
            self.receipt = None
            parts.append(_HEAD.pack(0, receipt.consumed, len(body)) + body)
        for serial, offset, data in pieces:
            parts += [_HEAD.pack(serial, offset, len(data)), data]
        self.stream.write_nowait(*parts)

    def read(self) -> Iterator[Segment | Receipt]:
        """The frames that are whole by now, up to a limit that leaves the other paths their turn."""
        budget = 4 * MAX_PIECE_BYTES
        while budget > 0:
            size = self.stream.read_nowait(self._rest)
            self._rest = self._rest[size:]
            budget -= max(size, 4096)
            if self._rest:
                break
            if not self._head:
                self._begin()
            if not self._rest:
                yield self._finish()
        self.stream.wake_for(len(self._rest))

    def _begin(self) -> None:
        serial, offset, size = _HEAD.unpack(self._buffer)
        if size > MAX_PIECE_BYTES or (not serial and size != self._times.size):
            raise ConnectionError("the peer sent a frame of the wrong size")
        self._head = serial, offset, time.perf_counter()
        self._buffer = self._rest = memoryview(bytearray(size))

    def _finish(self) -> Segment | Receipt:
        assert self._head
        (serial, offset, began), body, self._head = self._head, self._buffer, None
        self._buffer = self._rest = memoryview(bytearray(_HEAD.size))
        if not serial:
            now, *latest = self._times.unpack(body)
            return Receipt(now / 1e6, offset, tuple(zip(latest[::2], (t / 1e6 for t in latest[1::2]), strict=True)))
        if body:
            self._meter.add(len(body), time.perf_counter() - began)
        return Segment(serial, offset, body)
