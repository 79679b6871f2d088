"""Messages on an encrypted stream. Training, serving, RL and the probe all use this one channel.

A frame is a byte for its kind, four bytes of length, and a body. The body of a message is MessagePack, never pickle.
A message may announce raw bytes, such as a tensor's, which then follow it outside any frame.
"""

import math
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
import numpy as np

from atoll.core.errors import ProtocolError
from atoll.net.transport.sockets import RelayedSocket
from atoll.net.transport.tls import Bytes, TlsStream

MAX_MESSAGE_BYTES = 16 << 20
STALL_S = 300.0
"""How long a message may make no progress, on a slow link that is busy with tensors too."""

_HEADER = struct.Struct("!BI")
_MAX_GOODBYE_BYTES = 1 << 13
_ENCODER = msgspec.msgpack.Encoder()


class _Kind(IntEnum):
    MESSAGE = 0
    HEARTBEAT = 1
    GOODBYE = 2


class WireProtocol(NamedTuple):
    """What is spoken on a channel."""

    verb: str
    """The command that both ends run. The handshake compares it."""
    decoder: msgspec.msgpack.Decoder[Any]
    max_message_bytes: int = MAX_MESSAGE_BYTES


class PeerLeft(ConnectionError):
    """The other end has said goodbye. The text is its reason."""


class Channel:
    """Any thread may send, and one receives. A broken or silent connection raises `OSError`."""

    def __init__(self, stream: TlsStream, protocol: WireProtocol, token: str) -> None:
        self.stream = stream
        self.protocol = protocol
        self.token = token
        """The one that both ends have proved."""
        self.timeout_s = STALL_S
        """The longest silence that `receive` accepts by default."""
        self.longest_silence_s = 0.0
        """Between two frames, while `receive` waited."""
        self._changed = threading.Condition()
        self._low_priority: deque[bytearray] = deque()
        self._heartbeat_s: float | None = None
        self._has_writer = False
        self._is_closed = False

    @property
    def socket(self) -> socket.socket:
        return self.stream.socket

    @property
    def is_relayed(self) -> bool:
        return isinstance(self.socket, RelayedSocket)

    @property
    def peer_host(self) -> str:
        """The other end's IP address, or words that stand for it if it is behind a relay. Raises `OSError`."""
        return RelayedSocket.origin if self.is_relayed else self.socket.getpeername()[0]

    def send(self, message: Any) -> None:
        """Return once the kernel has taken the message."""
        self.stream.write(_message_frame(message), timeout_s=STALL_S)

    def post(self, message: Any, raw: Bytes = b"") -> None:
        """Send without waiting. If the connection is broken, it is the receiving thread that finds out."""
        self._post(_message_frame(message), raw)

    def post_low_priority(self, message: Any) -> None:
        """Like `post`. These messages keep their own order, and let all others go first."""
        frame = _message_frame(message)
        with self._changed:
            self._low_priority.append(frame)
            self._wake_writer()

    def start_heartbeats(self, interval_s: float, timeout_s: float) -> None:
        """Both ends call this. `receive` then tells a peer that is frozen or cut off from one with nothing to say."""
        self.timeout_s = timeout_s
        self.stream.allow_silence(timeout_s)
        with self._changed:
            self._heartbeat_s = interval_s
            self._wake_writer()

    def receive(self, timeout_s: float | None = None) -> Any:
        """The next message. With a `timeout_s` of infinity it may begin at any time, but must then keep coming."""
        timeout_s = self.timeout_s if timeout_s is None else timeout_s
        while True:
            started = time.monotonic()
            kind, size = _HEADER.unpack(self._read(_HEADER.size, timeout_s))
            self.longest_silence_s = max(self.longest_silence_s, time.monotonic() - started)
            if kind == _Kind.MESSAGE:
                return self._read_message(size, timeout_s if math.isfinite(timeout_s) else STALL_S)
            if kind == _Kind.GOODBYE and size <= _MAX_GOODBYE_BYTES:
                raise PeerLeft(str(self._read(size, self.timeout_s), errors="replace"))
            if kind != _Kind.HEARTBEAT or size:
                raise ProtocolError("A peer sent a damaged frame.")

    def read_raw(self, into: memoryview) -> None:
        """Take the raw bytes that the last message announced."""
        self.stream.read_into(into, self.timeout_s)

    def wait_closed(self) -> None:
        """Close once the other end has, or has said anything more."""
        with suppress(OSError, ProtocolError):
            self.receive(math.inf)
        self.close()

    def say_goodbye(self, reason: str) -> None:
        """Tell the other end that this one leaves on purpose, and close."""
        text = reason.encode(errors="replace")[:_MAX_GOODBYE_BYTES]
        self._post(_HEADER.pack(_Kind.GOODBYE, len(text)) + text)
        self.close()

    def close(self) -> None:
        """From any thread. What the kernel has not yet taken is dropped."""
        self.stream.close()
        with self._changed:
            self._is_closed = True
            self._low_priority.clear()
            self._changed.notify()

    def _read(self, size: int, timeout_s: float) -> memoryview:
        # Unlike a bytearray, this takes memory only as it is filled.
        buffer = np.empty(size, np.uint8).data
        self.stream.read_into(buffer, timeout_s)
        return buffer

    def _read_message(self, size: int, timeout_s: float) -> Any:
        limit = self.protocol.max_message_bytes
        if size > limit:
            raise ProtocolError(f"A peer announced a message of {size} bytes; the limit is {limit}.")
        try:
            return self.protocol.decoder.decode(self._read(size, timeout_s))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"A peer sent a damaged message: {error}") from None
        except MemoryError:
            raise ProtocolError(f"A peer sent a message of {size} bytes that does not fit in memory.") from None

    def _post(self, *parts: Bytes) -> None:
        with suppress(OSError):
            self.stream.write_nowait(*parts)
            if self.stream.unsent_bytes:
                with self._changed:
                    self._wake_writer()

    def _wake_writer(self) -> None:
        if not self._has_writer:
            self._has_writer = True
            threading.Thread(target=self._write, name="atoll-channel", daemon=True).start()
        self._changed.notify()

    def _write(self) -> None:
        """Send what could not go at once, then low-priority messages, and heartbeats when there is nothing else."""
        with suppress(OSError):
            while not self._is_closed:
                if self.stream.flush():
                    self.stream.write_nowait(self._next_frame())
                else:
                    self.stream.wait_writable(math.inf)

    def _next_frame(self) -> Bytes:
        with self._changed:
            if self._low_priority:
                return self._low_priority.popleft()
            if self._is_closed or self.stream.unsent_bytes or self._changed.wait(self._heartbeat_s):
                return b""
        return _HEADER.pack(_Kind.HEARTBEAT, 0)


def unexpected(message: Any) -> ProtocolError:
    return ProtocolError(f"A peer sent {type(message).__name__} out of turn.")


def _message_frame(message: Any) -> bytearray:
    frame = bytearray(_HEADER.size)
    _ENCODER.encode_into(message, frame, _HEADER.size)
    _HEADER.pack_into(frame, 0, _Kind.MESSAGE, len(frame) - _HEADER.size)
    return frame
