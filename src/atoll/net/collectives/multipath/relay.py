"""Carries the bytes of one gloo connection over several encrypted ones, which may come and go."""

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from atoll.net.collectives.multipath.reassembly import MAX_PIECE_BYTES, Reassembler, Segment
from atoll.net.collectives.multipath.scheduler import PathScheduler
from atoll.net.collectives.multipath.subflow import Subflow
from atoll.net.collectives.multipath.traffic_shares import TrafficShares
from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.net.transport.sockets import hang_up
from atoll.net.transport.tls import TlsStream, send_some

_READ_AHEAD_BYTES = 2 * MAX_PIECE_BYTES


class MultipathRelay:
    """From `start`, it copies both ways until gloo's connection or the last path's ends, then closes all."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.ended: Future[None] = Future()
        self.closed = threading.Event()
        self.in_use = threading.Event()
        """Set once gloo has written to its connection."""
        self.meters = {path: TrafficMeter() for path in paths}
        """Of what arrives, by path."""
        self.on_shift: Callable[[dict[str, float]], None] = lambda _: None
        """Called with each path's share of what is sent, when that has changed much."""
        self._splitter = PathScheduler(len(paths))
        self._merger = Reassembler(len(paths))
        self._strands: dict[int, Subflow] = {}
        self._looked = 0.0
        self._lock = threading.Lock()
        self._arrivals: dict[int, Subflow] = {}
        self._bell: socket.socket | None = None

    def attach(self, index: int, stream: TlsStream) -> threading.Event:
        """Take over a path's new connection, from any thread. The event is set when that has been closed."""
        strand = Subflow(stream, len(self.meters), list(self.meters.values())[index])
        with self._lock:
            if former := self._arrivals.pop(index, None):
                former.close()
            if self.closed.is_set():
                strand.close()
            else:
                self._arrivals[index] = strand
                self._ring()
        return strand.closed

    def start(self, near: socket.socket) -> "MultipathRelay":
        with self._lock:
            self._bell, ear = socket.socketpair()
        for sock in near, self._bell:
            sock.setblocking(False)
        threading.Thread(target=self._run, args=(near, ear), name="atoll-relay", daemon=True).start()
        return self

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            while self._arrivals:
                self._arrivals.popitem()[1].close()
            self._ring()

    def _ring(self) -> None:
        if self._bell:
            with suppress(OSError):
                self._bell.send(b"!")

    def _run(self, near: socket.socket, ear: socket.socket) -> None:
        shares = TrafficShares(len(self.meters), time.monotonic())
        try:
            with suppress(OSError):
                while self._admit():
                    self._send(near)
                    self._receive(near, ear)
                    if news := shares.news(self._splitter.carried, time.monotonic()):
                        self.on_shift(dict(zip(self.meters, news, strict=True)))
        finally:
            self.close()
            for strand in self._strands.values():
                strand.close()
            with self._lock:
                for sock in filter(None, (near, ear, self._bell)):
                    hang_up(sock)
                    sock.close()
            self.ended.set_result(None)

    def _admit(self) -> bool:
        """Take in new connections, and say whether there is a reason to go on."""
        with self._lock:
            arrivals = self._arrivals
            self._arrivals = {}
        for index, strand in arrivals.items():
            self._lose(index)
            self._strands[index] = strand
            self._splitter.open(index)
            self._merger.has_news = True  # The last receipt may have been lost with the old connection.
        return bool(self._strands or self._merger.ready) and not self.closed.is_set()

    def _lose(self, index: int) -> None:
        if strand := self._strands.pop(index, None):
            strand.close()
            self._splitter.lose(index)

    def _send(self, near: socket.socket) -> None:
        self._merger.consumed(send_some(near, self._merger.ready))
        for index in self._splitter.clogged(time.monotonic()):
            self._strands[index].discard_unsent()
            self._lose(index)
        receipt = self._merger.receipt(self._looked) if self._merger.has_news else None
        pieces = self._splitter.take(time.monotonic())
        for index, strand in list(self._strands.items()):
            strand.receipt = receipt or strand.receipt
            try:
                strand.flush([piece for path, piece in pieces if path == index])
            except OSError:
                hang_up(strand.socket)  # Reading finds that, after whatever has still arrived.

    def _receive(self, near: socket.socket, ear: socket.socket) -> None:
        poll = select.poll()
        poll.register(ear, select.POLLIN)
        has_room = self._splitter.waiting_bytes < _READ_AHEAD_BYTES
        poll.register(near, select.POLLIN * has_room | select.POLLOUT * bool(self._merger.ready))
        for strand in self._strands.values():
            has_more = bool(strand.stream.unsent_bytes or strand.receipt)
            poll.register(strand.socket, select.POLLIN | select.POLLOUT * has_more)
        buffered = {index for index, strand in self._strands.items() if strand.stream.has_buffered}
        patience_s = 0.0 if buffered else self._splitter.patience_s(time.monotonic())
        poll.poll(None if patience_s is None else patience_s * 1000)
        # A receipt vouches that nothing else had arrived by its time, and this thread may have been held up since.
        self._looked = time.monotonic()
        readable = {descriptor for descriptor, events in poll.poll(0) if events & ~select.POLLOUT}
        if ear.fileno() in readable:
            ear.recv(4096)
        for index, strand in list(self._strands.items()):
            if index in buffered or strand.socket.fileno() in readable:
                self._read(index, strand)
        if near.fileno() in readable:
            if not (data := near.recv(MAX_PIECE_BYTES)):
                raise ConnectionError("the connection was closed")
            self.in_use.set()
            self._splitter.write(data)

    def _read(self, index: int, strand: Subflow) -> None:
        try:
            for frame in strand.read():
                if isinstance(frame, Segment):
                    self._merger.add(index, frame, time.monotonic())
                else:
                    self._splitter.hear(frame, time.monotonic())
        except OSError:
            self._lose(index)
