"""What atoll asks of a TCP socket beyond reading and writing."""

import math
import select
import socket
import struct
import sys
from contextlib import suppress

KEEPALIVE_S = 60
"""How long the peer's kernel may leave us unanswered. It answers even while its process is busy."""

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv, in milliseconds.
_RETRANSMISSION = struct.Struct("2xB5xI")  # tcpi_retransmits, and tcpi_rto in microseconds.
_TCP_THIN_LINEAR_TIMEOUTS = 16
_LONGEST_POLL_S = 86400.0


class RelayedSocket(socket.socket):
    """A connection to a relay, which forwards it to another machine."""

    origin = "the relay"
    """What messages say in place of the other machine's address."""


def tune(sock: socket.socket) -> None:
    """Send small messages at once, and probe an idle connection, which also keeps a home router from forgetting it."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": KEEPALIVE_S // 4, "TCP_KEEPINTVL": KEEPALIVE_S // 12, "TCP_KEEPCNT": 9}
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def retransmit_promptly(sock: socket.socket) -> None:
    """For heartbeats: when a full link drops one, send it again without backing off."""
    if sys.platform == "linux":  # Elsewhere that number is another option's.
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_THIN_LINEAR_TIMEOUTS, 1)


def hang_up(sock: socket.socket) -> None:
    """Unlike `close`, this wakes the threads that are blocked on the socket."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def seconds_since_data(sock: socket.socket) -> float:
    """As Linux's kernel knows it, whether or not the bytes have been read. Infinite where it cannot be known."""
    info = _tcp_info(sock, _LAST_DATA_RECEIVED)
    return info[0] / 1000 if info else math.inf


def backoff_s(sock: socket.socket) -> float:
    """How long Linux now waits before it sends lost data again, if that has been lost twice already. Otherwise 0."""
    num_retransmissions, timeout_us = _tcp_info(sock, _RETRANSMISSION) or (0, 0)
    return timeout_us / 1e6 if num_retransmissions >= 2 else 0.0


def _tcp_info(sock: socket.socket, fields: struct.Struct) -> tuple[int, ...] | None:
    if sys.platform != "linux":
        return None
    try:
        return fields.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size))
    except OSError:
        return None


def wait_for(sock: socket.socket, event: int, timeout_s: float) -> bool:
    """Whether the socket is ready for this `select.POLL*` event in time. One that has ended is ready."""
    descriptor = sock.fileno()
    if descriptor < 0:
        return True
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(1000 * min(max(timeout_s, 0.0), _LONGEST_POLL_S)))
