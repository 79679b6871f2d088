"""Frames on a TCP connection: four bytes of length, then one message as MessagePack."""

import functools
import math
import operator
import select
import socket
import struct
import threading
import time
from contextlib import suppress

import msgspec

from atoll.core.errors import ProtocolError
from atoll.net.messages import Message

MAX_FRAME_BYTES = 16 << 20
FRAME_S = 300.0
"""How long one frame may take, on a slow link that is busy with tensors too."""
SILENCE_S = 60
"""How long the peer's kernel may leave us unanswered. It answers even while its process is busy."""

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv, in milliseconds.
_THIN_LINEAR_TIMEOUTS = 16
_DECODER = msgspec.msgpack.Decoder(functools.reduce(operator.or_, Message.__subclasses__()))


def hang_up(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Unlike `close`, this wakes the threads that are blocked on the socket."""
    with suppress(OSError):
        sock.shutdown(how)


def seconds_since_data(sock: socket.socket) -> float:
    """As Linux's kernel knows it, whether or not the bytes have been read."""
    try:
        return _LAST_DATA_RECEIVED.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56))[0] / 1000
    except (OSError, AttributeError):
        return math.inf


class Connection:
    """Any thread may send, and one receives. A broken or late connection raises `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._sending = threading.Lock()
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        sock.settimeout(FRAME_S)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # The probes also keep a home router from forgetting an idle connection.
        self._tune(TCP_NODELAY=1, TCP_KEEPIDLE=SILENCE_S // 4, TCP_KEEPINTVL=max(1, SILENCE_S // 12), TCP_KEEPCNT=9)

    def favour(self) -> None:
        """For heartbeats: when a full link drops one, send it again without backing off."""
        with suppress(OSError):
            self.socket.setsockopt(socket.IPPROTO_TCP, _THIN_LINEAR_TIMEOUTS, 1)

    def _tune(self, **options: int) -> None:
        for name, value in options.items():
            if hasattr(socket, name):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        with self._sending:
            self.socket.sendall(len(body).to_bytes(4) + body)

    def tell(self, message: Message) -> None:
        """Send, and leave it to the receiving thread to find that the connection is broken."""
        try:
            self.send(message)
        except OSError:
            hang_up(self.socket)

    def receive(self, timeout_s: float | None = FRAME_S) -> Message:
        """With no timeout, a frame may begin at any time, but must then end within `FRAME_S`."""
        if timeout_s is None:
            self._readable.poll()
        deadline = time.monotonic() + (timeout_s or FRAME_S)
        size = int.from_bytes(self.read(4, deadline))
        if size > MAX_FRAME_BYTES:
            raise ProtocolError(f"A peer announced a message of {size} bytes; the limit is {MAX_FRAME_BYTES}.")
        body = self.read(size, deadline)
        try:
            return _DECODER.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"A peer sent a damaged message: {error}") from None

    def readable(self, timeout_s: float) -> bool:
        return bool(self._readable.poll(max(0.0, timeout_s) * 1000))

    def wait_closed(self) -> None:
        """Close once the other end has, or has said anything more."""
        self._readable.poll()
        self.close()

    def read(self, size: int, deadline: float) -> bytes:
        """Exactly `size` bytes. It never reads ahead, so the socket can be handed to a relay."""
        data = bytearray()
        while len(data) < size:
            if not self.readable(deadline - time.monotonic()):
                raise TimeoutError("no answer in time")
            part = self.socket.recv(min(size - len(data), 1 << 18))
            if not part:
                raise ConnectionError("the connection was closed")
            data += part
        return bytes(data)

    def close(self) -> None:
        hang_up(self.socket)
        with self._sending:
            self.socket.close()


def unexpected(message: Message) -> ProtocolError:
    return ProtocolError(f"A peer sent {type(message).__name__} out of turn.")


def describe(error: Exception) -> str:
    """An error as a clause, without the number that Python puts before the system's words."""
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")
