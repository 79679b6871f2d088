"""Carries the bytes of one gloo connection over an encrypted one.

Between machines the bytes travel in frames with a length in front. A slow link delivers a packet at a time, and the
length lets the receiver sleep in the kernel until the frame is whole, without taking the GIL from training for each.
"""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.net.transport.sockets import hang_up
from atoll.net.transport.tls import TlsStream

_HEADER_BYTES = 4
_MAX_FRAME_BYTES = 1 << 20
_FIRST_FRAME_BYTES = 1 << 10


class Relay:
    """Copies both ways until either end closes, then closes both.

    `near` is the connection to this process's gloo, or to another island whose tensors this one forwards.
    """

    def __init__(self, near: socket.socket | TlsStream, far: TlsStream) -> None:
        self.ended: Future[None] = Future()
        self.in_use = threading.Event()
        """Set once gloo has written to `near`, which shows that it took this connection for the peer's."""
        self.meters = {"": TrafficMeter()}
        """The incoming traffic, by path."""
        self._near = near
        self._far = far
        self._both_ended = threading.Barrier(2)
        if isinstance(near, TlsStream):
            outward = partial(self._receive_frames, near, partial(_send_frame, far))
            inward = partial(self._receive_frames, far, partial(_send_frame, near))
        else:
            near.settimeout(None)
            outward = partial(self._send_frames, near)
            inward = partial(self._receive_frames, far, near.sendall)
        for copy in (outward, inward):
            threading.Thread(target=self._run, args=(copy,), name="atoll-relay", daemon=True).start()

    def close(self) -> None:
        hang_up(self._near.socket if isinstance(self._near, TlsStream) else self._near)
        hang_up(self._far.socket)

    def _run(self, copy: Callable[[], None]) -> None:
        with suppress(OSError):
            copy()
        self.close()
        if self._both_ended.wait() == 0:
            self._near.close()
            self._far.close()
            self.ended.set_result(None)

    def _send_frames(self, gloo: socket.socket) -> None:
        buffer = memoryview(bytearray(_MAX_FRAME_BYTES))
        max_bytes = _FIRST_FRAME_BYTES
        while size := gloo.recv_into(buffer, max_bytes):
            self.in_use.set()
            # A burst starts with gloo's notice that it is ready to receive, which must not wait for a long frame.
            max_bytes = min(16 * max_bytes, _MAX_FRAME_BYTES) if size == max_bytes else _FIRST_FRAME_BYTES
            _send_frame(self._far, buffer[:size])

    def _receive_frames(self, source: TlsStream, deliver: Callable[[memoryview], None]) -> None:
        header = memoryview(bytearray(_HEADER_BYTES))
        buffer = memoryview(bytearray(_MAX_FRAME_BYTES))
        while True:
            source.read_into(header)
            started = time.perf_counter()
            size = int.from_bytes(header)
            if size > _MAX_FRAME_BYTES:
                raise ConnectionError("the peer sent too long a frame")
            source.read_into(buffer[:size])
            self.meters[""].add(size, time.perf_counter() - started)
            deliver(buffer[:size])


def _send_frame(stream: TlsStream, frame: memoryview) -> None:
    stream.write(len(frame).to_bytes(_HEADER_BYTES), frame)
