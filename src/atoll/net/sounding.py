"""Timing a link on purpose. A ring uses one link from each island, which cannot tell a link from its two ends."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from atoll.net.mesh import Mesh
from atoll.net.messages import Sound
from atoll.net.wire import Connection

_MAX_BYTES, _PIECE_BYTES = 8 << 20, 1 << 18
_SHORTEST_S, _LONGEST_S, _ROUND_TRIPS = 0.2, 2.0, 3
_PATIENCE_S = 5.0

OnSounding = Callable[[str, int, float], None]
"""Called at the receiving end, with the sender's id, bytes and seconds."""


def sound(mesh: Mesh, own: str, peer: str, inward: bool, heard: OnSounding) -> None:
    """One direction. It blocks, and a link that is down gives nothing."""
    with suppress(OSError):
        start = time.perf_counter()
        connection = mesh.connect(peer, Sound(own, inward))
        _take_part(connection, peer, inward, time.perf_counter() - start, heard)


def answer(connection: Connection, purpose: Sound, heard: OnSounding) -> None:
    _take_part(connection, purpose.sender, not purpose.inward, 0.0, heard)


def _take_part(connection: Connection, peer: str, receives: bool, greeting_s: float, heard: OnSounding) -> None:
    connection.socket.settimeout(_PATIENCE_S)
    with suppress(OSError):
        if receives:
            connection.socket.sendall(b"\0")
            heard(peer, *_time(connection.socket, greeting_s))
        elif connection.socket.recv(1):
            # Random, since a tunnel may compress.
            noise = os.urandom(_PIECE_BYTES)
            for _ in range(_MAX_BYTES // _PIECE_BYTES):
                connection.socket.sendall(noise)
            connection.socket.recv(1)
    connection.close()


def _time(sock: socket.socket, greeting_s: float) -> tuple[int, float]:
    """The second half, since the first may be a shaper's burst or TCP's slow start."""
    buffer, asked = bytearray(_PIECE_BYTES), time.perf_counter()
    marks = [(sock.recv_into(buffer), start := time.perf_counter())]
    end = start + min(max(_SHORTEST_S, _ROUND_TRIPS * max(start - asked, greeting_s / 3)), _LONGEST_S)
    while marks[-1][0] < _MAX_BYTES and (marks[-1][1] < end or len(marks) < 3):
        if not (size := sock.recv_into(buffer)):
            raise ConnectionError("the connection was closed")
        marks.append((marks[-1][0] + size, time.perf_counter()))
    num_bytes, last = marks[-1]
    half_bytes, middle = max(mark for mark in marks[:-1] if mark[1] <= (start + last) / 2)
    return num_bytes - half_bytes, last - middle
