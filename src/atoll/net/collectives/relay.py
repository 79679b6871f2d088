"""Carries the bytes of one gloo connection over an encrypted one.

Between machines the bytes travel in pieces with a length in front. A slow link delivers a packet at a time, and the
length lets the receiver sleep in the kernel until the piece is whole, without taking the GIL from training for each.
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
_PIECE_BYTES = 1 << 20
_FIRST_PIECE_BYTES = 1 << 10


class Relay:
    """Copies both ways until either end closes, then closes both.

    `near` is the connection to this process's gloo, or to another island whose tensors this one forwards.
    """

    def __init__(self, near: socket.socket | TlsStream, far: TlsStream) -> None:
        self.ended: Future[None] = Future()
        self.in_use = threading.Event()
        """Set once gloo has written to `near`, which shows that it took this connection for the peer's."""
        self.meters = {"": TrafficMeter()}
        """Of what arrives, by path."""
        self._near = near
        self._far = far
        self._both_ended = threading.Barrier(2)
        if isinstance(near, TlsStream):
            outward = partial(self._receive_pieces, near, partial(_send_piece, far))
            inward = partial(self._receive_pieces, far, partial(_send_piece, near))
        else:
            near.settimeout(None)
            outward = partial(self._send_pieces, near)
            inward = partial(self._receive_pieces, far, near.sendall)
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

    def _send_pieces(self, gloo: socket.socket) -> None:
        buffer = memoryview(bytearray(_PIECE_BYTES))
        most = _FIRST_PIECE_BYTES
        while size := gloo.recv_into(buffer, most):
            self.in_use.set()
            # A burst starts with gloo's word that it is ready to receive, which must not wait for a long piece.
            most = min(16 * most, _PIECE_BYTES) if size == most else _FIRST_PIECE_BYTES
            _send_piece(self._far, buffer[:size])

    def _receive_pieces(self, source: TlsStream, deliver: Callable[[memoryview], None]) -> None:
        header = memoryview(bytearray(_HEADER_BYTES))
        buffer = memoryview(bytearray(_PIECE_BYTES))
        while True:
            source.read_into(header)
            started = time.perf_counter()
            size = int.from_bytes(header)
            if size > _PIECE_BYTES:
                raise ConnectionError("the peer sent too long a piece")
            source.read_into(buffer[:size])
            self.meters[""].add(size, time.perf_counter() - started)
            deliver(buffer[:size])


def _send_piece(stream: TlsStream, piece: memoryview) -> None:
    stream.write(len(piece).to_bytes(_HEADER_BYTES), piece)
