"""Carries the bytes of one gloo connection over several encrypted ones, which may come and go."""

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from atoll.net.collectives.multipath.reassembly import MAX_SEGMENT_BYTES, Reassembler, Segment
from atoll.net.collectives.multipath.scheduler import PathScheduler
from atoll.net.collectives.multipath.subflow import Subflow
from atoll.net.collectives.multipath.traffic_shares import TrafficShares
from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.net.transport.sockets import hang_up
from atoll.net.transport.tls import TlsStream, send_some

_READ_AHEAD_BYTES = 2 * MAX_SEGMENT_BYTES


def _poll_events(read: bool, write: bool) -> int:
    return (select.POLLIN if read else 0) | (select.POLLOUT if write else 0)


class MultipathRelay:
    """From `start`, it copies both ways until gloo's connection or the last path's ends, then closes all."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.ended: Future[None] = Future()
        self.closed = threading.Event()
        self.in_use = threading.Event()
        """Set once gloo has written to its connection."""
        self.meters = {path: TrafficMeter() for path in paths}
        """The incoming traffic, by path."""
        self.on_shift: Callable[[dict[str, float]], None] = lambda _: None
        """Called with each path's share of what is sent, when that has changed much."""
        self._scheduler = PathScheduler(len(paths))
        self._reassembler = Reassembler(len(paths))
        self._subflows: dict[int, Subflow] = {}
        self._last_poll = 0.0
        self._lock = threading.Lock()
        self._new_subflows: dict[int, Subflow] = {}
        self._wakeup_writer: socket.socket | None = None

    def attach(self, index: int, stream: TlsStream) -> threading.Event:
        """Take over a path's new connection, from any thread. The event is set when that has been closed."""
        subflow = Subflow(stream, len(self.meters), list(self.meters.values())[index])
        with self._lock:
            if previous := self._new_subflows.pop(index, None):
                previous.close()
            if self.closed.is_set():
                subflow.close()
            else:
                self._new_subflows[index] = subflow
                self._wake()
        return subflow.closed

    def start(self, near: socket.socket) -> "MultipathRelay":
        with self._lock:
            self._wakeup_writer, wakeup_reader = socket.socketpair()
        for sock in near, self._wakeup_writer:
            sock.setblocking(False)
        threading.Thread(target=self._run, args=(near, wakeup_reader), name="atoll-relay", daemon=True).start()
        return self

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            while self._new_subflows:
                self._new_subflows.popitem()[1].close()
            self._wake()

    def _wake(self) -> None:
        if self._wakeup_writer:
            with suppress(OSError):
                self._wakeup_writer.send(b"!")

    def _run(self, near: socket.socket, wakeup_reader: socket.socket) -> None:
        shares = TrafficShares(len(self.meters), time.monotonic())
        try:
            with suppress(OSError):
                while self._adopt_new_subflows():
                    self._send(near)
                    self._receive(near, wakeup_reader)
                    if changed := shares.notable_change(self._scheduler.carried, time.monotonic()):
                        self.on_shift(dict(zip(self.meters, changed, strict=True)))
        finally:
            self.close()
            for subflow in self._subflows.values():
                subflow.close()
            with self._lock:
                for sock in filter(None, (near, wakeup_reader, self._wakeup_writer)):
                    hang_up(sock)
                    sock.close()
            self.ended.set_result(None)

    def _adopt_new_subflows(self) -> bool:
        """Take in new connections, and say whether there is a reason to go on."""
        with self._lock:
            new_subflows = self._new_subflows
            self._new_subflows = {}
        for index, subflow in new_subflows.items():
            self._drop_subflow(index)
            self._subflows[index] = subflow
            self._scheduler.open(index)
            self._reassembler.is_ack_due = True  # The last ACK may have been lost with the old connection.
        return bool(self._subflows or self._reassembler.ready) and not self.closed.is_set()

    def _drop_subflow(self, index: int) -> None:
        if subflow := self._subflows.pop(index, None):
            subflow.close()
            self._scheduler.lose(index)

    def _send(self, near: socket.socket) -> None:
        self._reassembler.consumed(send_some(near, self._reassembler.ready))
        for index in self._scheduler.clogged(time.monotonic()):
            self._subflows[index].discard_unsent()
            self._drop_subflow(index)
        ack = self._reassembler.make_ack(self._last_poll) if self._reassembler.is_ack_due else None
        segments = self._scheduler.take(time.monotonic())
        for index, subflow in list(self._subflows.items()):
            subflow.ack = ack or subflow.ack
            try:
                subflow.flush([segment for path, segment in segments if path == index])
            except OSError:
                hang_up(subflow.socket)  # Reading finds that, after whatever has still arrived.

    def _receive(self, near: socket.socket, wakeup_reader: socket.socket) -> None:
        poll = select.poll()
        poll.register(wakeup_reader, select.POLLIN)
        has_room = self._scheduler.waiting_bytes < _READ_AHEAD_BYTES
        poll.register(near, _poll_events(read=has_room, write=bool(self._reassembler.ready)))
        for subflow in self._subflows.values():
            has_more = bool(subflow.stream.unsent_bytes or subflow.ack)
            poll.register(subflow.socket, _poll_events(read=True, write=has_more))
        buffered = {index for index, subflow in self._subflows.items() if subflow.stream.has_buffered}
        timeout_s = 0.0 if buffered else self._scheduler.timeout_s(time.monotonic())
        poll.poll(None if timeout_s is None else timeout_s * 1000)
        # An ACK vouches that nothing else had arrived by its time, and this thread may have been held up since.
        self._last_poll = time.monotonic()
        readable = {descriptor for descriptor, events in poll.poll(0) if events & ~select.POLLOUT}
        if wakeup_reader.fileno() in readable:
            wakeup_reader.recv(4096)
        for index, subflow in list(self._subflows.items()):
            if index in buffered or subflow.socket.fileno() in readable:
                self._read(index, subflow)
        if near.fileno() in readable:
            data = near.recv(MAX_SEGMENT_BYTES)
            if not data:
                raise ConnectionError("the connection was closed")
            self.in_use.set()
            self._scheduler.write(data)

    def _read(self, index: int, subflow: Subflow) -> None:
        try:
            for frame in subflow.read():
                if isinstance(frame, Segment):
                    self._reassembler.add(index, frame, time.monotonic())
                else:
                    self._scheduler.on_ack(frame, time.monotonic())
        except OSError:
            self._drop_subflow(index)
