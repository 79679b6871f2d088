"""An encrypted byte stream: `ssl.SSLObject` over a non-blocking socket.

`ssl.SSLSocket` would not do. It cannot be read and written by two threads at once, and it hides from `poll` the bytes
that it has already taken from the socket.
"""

import math
import select
import socket
import ssl
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import islice

from atoll.net.transport import sockets

Bytes = bytes | bytearray | memoryview

RECORD_S = 10.0
"""How long one TLS record, of at most 16 kB, may take. If its length was altered, the rest of it may never come."""

_SLICE_BYTES = 1 << 18
"""How much is encrypted or received at a time. It stays in the CPU's cache from one copy to the next."""
_SMALLEST_RECEIVE_BYTES = 1 << 15
_MAX_SEND_BUFFERS = 64


class PlainTextPeer(ConnectionError):
    """The other end has opened with text, as HTTP and ssh do. Damage to a TLS record does not look like that."""


class TlsStream:
    """Any thread may write, and one reads. A connection that has ended or been tampered with raises `OSError`."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        self.socket = sock
        self.unsent_bytes = 0
        """Encrypted, but not yet taken by the kernel."""
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        is_listener = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_listener)
        self._tls_lock = threading.Lock()
        self._write_lock = threading.RLock()
        self._unsent: deque[memoryview] = deque()
        self._partial_record_bytes = 0
        """What OpenSSL holds of a record that has not arrived whole."""
        self._record_s = RECORD_S
        self._record_deadline = math.inf
        self._num_waiting = 0
        self._is_closed = False
        self._low_water = 1
        self._received_at = time.monotonic()
        sock.setblocking(False)

    def handshake(self, deadline: float) -> bytes | None:
        """Agree on keys. A caller gets the listener's certificate, whose key the listener has shown that it holds."""
        opening = b""
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self.write()
                if not self._wait_for(select.POLLIN, deadline - time.monotonic()):
                    raise TimeoutError("no answer in time") from None
                opening = opening or self.socket.recv(4, socket.MSG_PEEK)
                self._receive(_SMALLEST_RECEIVE_BYTES)
            except ssl.SSLError as error:
                if opening.isalpha() or opening == b"SSH-":
                    raise PlainTextPeer("it does not speak TLS") from None
                raise ConnectionError(f"the TLS handshake failed ({error.reason})") from None
            else:
                self.write()
                return self._tls.getpeercert(binary_form=True)

    @property
    def application_protocol(self) -> str | None:
        """What the handshake agreed on by ALPN."""
        return self._tls.selected_alpn_protocol()

    def close(self) -> None:
        """From any thread. It wakes the threads that wait on this stream."""
        sockets.hang_up(self.socket)
        self._is_closed = True
        self._release_descriptor()

    def allow_silence(self, failure_timeout_s: float) -> None:
        """Leave a peer that falls silent in the middle of a record to whoever applies this timeout."""
        self._record_s = max(RECORD_S, 2 * failure_timeout_s)

    def _wait_for(self, event: int, timeout_s: float) -> bool:
        with self._tls_lock:
            self._num_waiting += 1
        try:
            return sockets.wait_for(self.socket, event, timeout_s)
        finally:
            with self._tls_lock:
                self._num_waiting -= 1
            if self._is_closed:
                self._release_descriptor()

    def _release_descriptor(self) -> None:
        """Not while a thread polls it: a new socket could take its number, and that thread would sleep on."""
        with self._write_lock, self._tls_lock:
            if not self._num_waiting:
                self.socket.close()

    # Writing

    def write_nowait(self, *parts: Bytes) -> None:
        """Send what the kernel has room for, and keep the rest for `flush`.

        Each part starts a TLS record, so the reader can have a short header before the rest has arrived.
        """
        with self._write_lock:
            for part in (memoryview(each) for each in parts):
                for start in range(0, len(part), _SLICE_BYTES):
                    with self._tls_lock:
                        self._tls.write(part[start : start + _SLICE_BYTES])
                    if self._outgoing.pending >= _SLICE_BYTES:
                        self._send_encrypted()
            self._send_encrypted()

    def write(self, *parts: Bytes, timeout_s: float = math.inf) -> None:
        """Return once the kernel has taken everything. `timeout_s` limits each wait for room."""
        self.write_nowait(*parts)
        while not self.flush():
            if not self.wait_writable(timeout_s) and math.isfinite(timeout_s):
                raise TimeoutError("the peer takes no more data")

    def wait_writable(self, timeout_s: float) -> bool:
        """Whether the kernel has room in time."""
        return self._wait_for(select.POLLOUT, timeout_s)

    def flush(self) -> bool:
        """Send what the kernel has room for, and return whether that was all."""
        with self._write_lock:
            self.unsent_bytes -= send_some(self.socket, self._unsent)
            return not self._unsent

    def _send_encrypted(self) -> None:
        with self._tls_lock:
            records = self._outgoing.read()
        if records:
            self._unsent.append(memoryview(records))
            self.unsent_bytes += len(records)
        self.flush()

    # Reading

    @property
    def has_buffered(self) -> bool:
        """Whether bytes have been taken from the socket but not read. `poll` does not see those."""
        with self._tls_lock:
            return bool(self._incoming.pending or self._tls.pending())

    @property
    def silent_s(self) -> float:
        """Seconds since the peer's last byte arrived."""
        seconds = sockets.seconds_since_data(self.socket)
        return seconds if math.isfinite(seconds) else time.monotonic() - self._received_at

    def read_nowait(self, into: memoryview) -> int:
        """Fill `into` as far as the data has arrived, and return the number of bytes."""
        count = self._decrypt(into)
        try:
            while count < len(into) and self._receive(len(into) - count):
                size = self._decrypt(into[count:])
                if not size:  # The caller must get to look at its deadline, even if records with no data keep coming.
                    break
                count += size
        except OSError:
            if not count:  # Otherwise the next call meets the end again.
                raise
        if not count and time.monotonic() >= self._record_deadline:
            sockets.hang_up(self.socket)
            raise ConnectionError(f"data stopped for {self._record_s:g} s in the middle of a record")
        return count

    def read_into(self, into: memoryview, timeout_s: float = math.inf, deadline: float = math.inf) -> None:
        """Fill `into`. Raises `TimeoutError` if the peer is silent for `timeout_s`, or at the `deadline`."""
        started = time.monotonic()
        while into := into[self.read_nowait(into) :]:
            now = time.monotonic()
            wait_s = deadline - now
            if math.isfinite(timeout_s):
                wait_s = min(wait_s, timeout_s - min(self.silent_s, now - started))
            if wait_s <= 0:
                raise TimeoutError("no answer in time")
            self.wait_readable(wait_s, len(into))

    def wait_readable(self, timeout_s: float, num_bytes: int = 1) -> bool:
        """Whether there is something to read in time. It sleeps through the first packets of `num_bytes`."""
        if self.has_buffered:
            return True
        self.wake_for(num_bytes)
        overdue_in_s = self._record_deadline - time.monotonic()
        return self._wait_for(select.POLLIN, min(timeout_s, overdue_in_s)) or overdue_in_s < timeout_s

    def wake_for(self, num_bytes: int) -> None:
        """Make `poll` sleep until so many more bytes can be there.

        A slow link delivers a packet at a time, and waking for each would take the GIL from training.
        """
        low_water = min(max(num_bytes - self._partial_record_bytes, 1), 4 * _SLICE_BYTES)
        if low_water != self._low_water:
            self._low_water = low_water
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)

    def _receive(self, wanted_bytes: int) -> bool:
        """Move ciphertext from the socket to OpenSSL, and return whether there was any."""
        size = min(wanted_bytes + _SMALLEST_RECEIVE_BYTES, _SLICE_BYTES)
        with self._tls_lock:
            try:
                data = self.socket.recv(size)
            except BlockingIOError:
                return False
            if not data:
                raise ConnectionError("the connection was closed")
            self._incoming.write(data)
        self._received_at = time.monotonic()
        return True

    def _decrypt(self, into: memoryview) -> int:
        count = 0
        with self._tls_lock:
            while count < len(into) and ((waiting := self._incoming.pending) or self._tls.pending()):
                try:
                    # Given a buffer, `read` returns a count, which its type stub does not know.
                    size: int = self._tls.read(len(into) - count, into[count:])  # type: ignore[assignment]
                except ssl.SSLWantReadError:
                    self._partial_record_bytes += waiting
                    self._record_deadline = min(self._record_deadline, time.monotonic() + self._record_s)
                    break
                except ssl.SSLError:
                    size = 0
                if not size:
                    sockets.hang_up(self.socket)
                    raise ConnectionError("data was damaged or altered on its way")
                self._partial_record_bytes = 0
                self._record_deadline = math.inf
                count += size
        return count


def send_some(sock: socket.socket, queue: deque[memoryview]) -> int:
    """Take from the queue what the kernel has room for, and return the number of bytes."""
    total = 0
    with suppress(BlockingIOError):
        while queue:
            size = sock.sendmsg(list(islice(queue, _MAX_SEND_BUFFERS)))
            total += size
            while queue and size >= len(queue[0]):
                size -= len(queue.popleft())
            if size:
                queue[0] = queue[0][size:]
                break
    return total
