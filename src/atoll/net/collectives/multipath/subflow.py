"""Segments and ACKs as frames on one path's connection. Nothing here blocks."""

import socket
import struct
import threading
import time
from collections.abc import Iterator

from atoll.net.collectives.multipath.reassembly import MAX_SEGMENT_BYTES, Ack, Segment
from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.net.transport.tls import TlsStream

_HEADER = struct.Struct("!QqI")
"""A serial, an offset and a size. Serial 0 is an ACK, whose offset is what has been consumed."""


class Subflow:
    """One path's connection. If it has ended, or breaks the format, its methods raise `OSError`."""

    def __init__(self, stream: TlsStream, num_paths: int, meter: TrafficMeter) -> None:
        self.stream = stream
        self.socket = stream.socket
        self._meter = meter
        self.closed = threading.Event()
        self.ack: Ack | None = None
        """Still to be sent. A newer one takes its place, so that none pile up on a dead path."""
        self._ack_format = struct.Struct(f"!{1 + 2 * num_paths}Q")
        self._header: tuple[int, int, float] | None = None
        self._buffer: memoryview
        self._unfilled: memoryview
        self._expect(_HEADER.size)

    def close(self) -> None:
        self.stream.close()
        self.closed.set()

    def discard_unsent(self) -> None:
        """At `close`, when the kernel would go on sending it."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def flush(self, segments: list[Segment]) -> None:
        parts: list[bytes | memoryview] = []
        ack = self.ack
        if ack and self.stream.flush():
            latest = (number for serial, when in ack.latest for number in (serial, round(when * 1e6)))
            body = self._ack_format.pack(round(ack.time * 1e6), *latest)
            self.ack = None
            parts.append(_HEADER.pack(0, ack.consumed, len(body)) + body)
        for serial, offset, data in segments:
            parts += [_HEADER.pack(serial, offset, len(data)), data]
        self.stream.write_nowait(*parts)

    def read(self) -> Iterator[Segment | Ack]:
        """The frames that are whole by now, up to a limit that leaves the other paths their turn."""
        budget = 4 * MAX_SEGMENT_BYTES
        while budget > 0:
            size = self.stream.read_nowait(self._unfilled)
            self._unfilled = self._unfilled[size:]
            budget -= max(size, 4096)
            if self._unfilled:
                break
            if not self._header:
                self._parse_header()
            if not self._unfilled:
                yield self._parse_body()
        self.stream.wake_for(len(self._unfilled))

    def _expect(self, num_bytes: int) -> None:
        self._buffer = memoryview(bytearray(num_bytes))
        self._unfilled = self._buffer

    def _parse_header(self) -> None:
        serial, offset, size = _HEADER.unpack(self._buffer)
        if size > MAX_SEGMENT_BYTES or (not serial and size != self._ack_format.size):
            raise ConnectionError("the peer sent a frame of the wrong size")
        self._header = serial, offset, time.perf_counter()
        self._expect(size)

    def _parse_body(self) -> Segment | Ack:
        assert self._header
        serial, offset, began = self._header
        body = self._buffer
        self._header = None
        self._expect(_HEADER.size)
        if not serial:
            now_us, *latest = self._ack_format.unpack(body)
            serials = latest[::2]
            arrivals = [arrived_us / 1e6 for arrived_us in latest[1::2]]
            return Ack(now_us / 1e6, offset, tuple(zip(serials, arrivals, strict=True)))
        if body:
            self._meter.add(len(body), time.perf_counter() - began)
        return Segment(serial, offset, body)
