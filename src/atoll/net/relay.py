"""Carries the bytes of one gloo connection over an authenticated one.

Between machines the bytes travel in pieces with a length in front. A slow link delivers a packet at a time, and the
length lets the receiver sleep in the kernel until the piece is whole, without taking the GIL from training for each.
"""

import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from atoll.net.meter import Meter
from atoll.net.wire import hang_up

_HEAD = 4
_PIECE_BYTES = 1 << 20
_FIRST_PIECE_BYTES = 1 << 10


class Relay:
    """Copies both ways until either socket ends, then closes both.

    `near` is the connection to this process's gloo or, when `forwarding`, to another island.
    """

    def __init__(self, near: socket.socket, far: socket.socket, forwarding: bool = False) -> None:
        self._sockets = near, far
        self.ended: Future[None] = Future()
        self.meters = {"": Meter()}
        """Of what arrives, by path."""
        self._both_ended = threading.Barrier(2)
        for sock in self._sockets:
            sock.settimeout(None)
        for way in (near, far, forwarding, True), (far, near, True, forwarding):
            threading.Thread(target=self._pump, args=way, name="atoll-relay", daemon=True).start()

    def close(self) -> None:
        for sock in self._sockets:
            hang_up(sock)

    def _pump(self, source: socket.socket, target: socket.socket, reads_heads: bool, writes_heads: bool) -> None:
        buffer = memoryview(bytearray(_HEAD + _PIECE_BYTES))
        most = _FIRST_PIECE_BYTES
        with suppress(OSError):
            while size := self._read_piece(source, buffer) if reads_heads else source.recv_into(buffer[_HEAD:], most):
                # A burst starts with gloo's word that it is ready to receive, which must not wait for a long piece.
                most = min(16 * most, _PIECE_BYTES) if size == most else _FIRST_PIECE_BYTES
                buffer[:_HEAD] = size.to_bytes(_HEAD)
                target.sendall(buffer[0 if writes_heads else _HEAD : _HEAD + size])
        self.close()
        is_first = self._both_ended.wait() == 0
        source.close()
        if is_first:
            self.ended.set_result(None)

    def _read_piece(self, source: socket.socket, buffer: memoryview) -> int:
        _fill(source, buffer[:_HEAD])
        size, start = int.from_bytes(buffer[:_HEAD]), time.perf_counter()
        if size > _PIECE_BYTES:
            raise ConnectionError("the peer sent too long a piece")
        _fill(source, buffer[_HEAD : _HEAD + size])
        self.meters[""].add(size, time.perf_counter() - start)
        return size


def _fill(source: socket.socket, view: memoryview) -> None:
    while view:
        size = source.recv_into(view, 0, socket.MSG_WAITALL)
        if not size:
            raise ConnectionError("the connection was closed")
        view = view[size:]
