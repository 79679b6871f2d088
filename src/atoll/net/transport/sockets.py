"""What atoll asks of a TCP socket beyond reading and writing."""

import math
import select
import socket
import struct
from contextlib import suppress

KEEPALIVE_S = 60
"""How long the peer's kernel may leave us unanswered. It answers even while its process is busy."""

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv, in milliseconds.
_TCP_THIN_LINEAR_TIMEOUTS = 16
_LONGEST_POLL_S = 86400.0


def tune(sock: socket.socket) -> None:
    """Send small messages at once, and probe an idle connection, which also keeps a home router from forgetting it."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": KEEPALIVE_S // 4, "TCP_KEEPINTVL": KEEPALIVE_S // 12, "TCP_KEEPCNT": 9}
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def retransmit_promptly(sock: socket.socket) -> None:
    """For heartbeats: when a full link drops one, send it again without backing off."""
    with suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_THIN_LINEAR_TIMEOUTS, 1)


def hang_up(sock: socket.socket) -> None:
    """Unlike `close`, this wakes the threads that are blocked on the socket."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def seconds_since_data(sock: socket.socket) -> float:
    """As Linux's kernel knows it, whether or not the bytes have been read. Infinite where it cannot be known."""
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
    except (OSError, AttributeError):
        return math.inf
    return _LAST_DATA_RECEIVED.unpack(info)[0] / 1000


def wait_for(sock: socket.socket, event: int, timeout_s: float) -> bool:
    """Whether the socket is ready for this `select.POLL*` event in time. One that has ended is ready."""
    descriptor = sock.fileno()
    if descriptor < 0:
        return True
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(1000 * min(max(timeout_s, 0.0), _LONGEST_POLL_S)))
