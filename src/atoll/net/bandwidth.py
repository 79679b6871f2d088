"""Bandwidth tests between islands during a run.

A ring all-reduce uses one link from each island, so its timings cannot tell a slow link from a slow end. These tests
time single links. They share the link with training, so each is one stream that is cut off after a short time, and not
the growing transfers of `link_timing.py`.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from atoll.net.membership.fleet import Fleet
from atoll.net.messages import BandwidthRequest, Member
from atoll.net.transport.channel import Channel
from atoll.net.transport.tls import TlsStream
from atoll.net.waiting import start

_MAX_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 18
_MIN_DURATION_S = 0.2
_MAX_DURATION_S = 2.0
_MIN_ROUND_TRIPS = 3
_HANDSHAKE_ROUND_TRIPS = 3
_TIMEOUT_S = 5.0
_MIN_INTERVAL_S = 1.0
_MAX_INTERVAL_S = 120.0
_MAX_QUARANTINED_INTERVAL_S = 15.0

OnResult = Callable[[str, int, float], None]
"""Called at the receiving end, with the sender's name, the bytes and the seconds."""
ChoosePeers = Callable[[Sequence[str], bool], tuple[list[str], bool]]
"""Given the peers' names and whether this island is quarantined, it says which to test, and whether that is urgent."""


class BandwidthTest:
    """Tests links in the background, one link and direction at a time, and ever more rarely."""

    def __init__(self, fleet: Fleet, choose_peers: ChoosePeers, on_result: OnResult) -> None:
        self._fleet = fleet
        self._choose_peers = choose_peers
        self._on_result = on_result
        self._running: Future[None] | None = None
        self._last_active = -math.inf
        self._interval_s = _MIN_INTERVAL_S
        self._num_urgent = 0
        fleet.on_bandwidth_request = self._answer

    def start_if_due(self, now: float, is_quarantined: bool) -> None:
        """Start a test if one is due. Call it often."""
        if self._running and not self._running.done():
            self._last_active = now
            return
        peers = self._testable_peers()
        names, is_urgent = self._choose_peers(list(peers), is_quarantined)
        idle_s = now - self._last_active
        if idle_s > 4 * _MAX_INTERVAL_S:
            self._interval_s = _MIN_INTERVAL_S
            self._num_urgent = 0
        # Urgent tests back off too, so that suspicions which come to nothing do not fill a link.
        wait_s = _MIN_INTERVAL_S * (1 + self._num_urgent**2 / 16) if is_urgent else self._interval_s
        max_wait_s = _MAX_QUARANTINED_INTERVAL_S if is_quarantined else _MAX_INTERVAL_S
        if not names or idle_s <= min(wait_s, max_wait_s):
            return
        if is_urgent:
            self._num_urgent += 1
            self._interval_s = _MIN_INTERVAL_S
        else:
            self._interval_s = min(2 * self._interval_s, _MAX_INTERVAL_S)
        self._last_active = now
        self._running = start(partial(self._test, [peers[name] for name in names]))

    def _testable_peers(self) -> dict[str, Member]:
        """Peers on other machines, with one path. Several paths are timed all along, and one says nothing of others."""
        fleet = self._fleet
        return {
            peer.name: peer
            for peer in fleet.peers
            if peer.machine != fleet.member.machine and len(fleet.connections.paths(peer.id)) < 2
        }

    def _test(self, peers: list[Member]) -> None:
        for peer in peers:
            for inward in (True, False):
                with suppress(OSError):
                    started = time.perf_counter()
                    connection = self._fleet.connections.connect(
                        peer.id, BandwidthRequest(self._fleet.member.id, inward)
                    )
                    self._run(connection, peer.name, receives=inward, handshake_s=time.perf_counter() - started)

    def _answer(self, connection: Channel, request: BandwidthRequest) -> None:
        names = [peer.name for peer in self._fleet.peers if peer.id == request.sender]
        if names:
            self._run(connection, names[0], receives=not request.inward, handshake_s=0.0)
        else:
            connection.close()

    def _run(self, connection: Channel, peer_name: str, receives: bool, handshake_s: float) -> None:
        with suppress(OSError):
            if receives:
                num_bytes, seconds = _time_stream(connection.stream, handshake_s)
                self._on_result(peer_name, num_bytes, seconds)
            else:
                _send_stream(connection.stream)
        connection.close()


class _Progress(NamedTuple):
    num_bytes: int
    time: float


def _send_stream(stream: TlsStream) -> None:
    """From the receiver's start byte until it hangs up, which raises `OSError`."""
    one_byte = memoryview(bytearray(1))
    stream.read_into(one_byte, _TIMEOUT_S)
    chunk = bytes(_CHUNK_BYTES)
    for _ in range(_MAX_BYTES // _CHUNK_BYTES):
        stream.write(chunk, timeout_s=_TIMEOUT_S)
    stream.read_into(one_byte, _TIMEOUT_S)


def _time_stream(stream: TlsStream, handshake_s: float) -> tuple[int, float]:
    """The bytes and seconds of the stream's second half. The first may be a shaper's burst or TCP's slow start."""
    stream.write(memoryview(bytearray(1)))
    buffer = memoryview(bytearray(_CHUNK_BYTES))

    def read_more(num_bytes_before: int) -> _Progress:
        stream.read_into(buffer[:1], _TIMEOUT_S)
        num_bytes = num_bytes_before + 1 + stream.read_nowait(buffer[1:])
        return _Progress(num_bytes, time.perf_counter())

    requested = time.perf_counter()
    first = read_more(0)
    round_trip_s = max(first.time - requested, handshake_s / _HANDSHAKE_ROUND_TRIPS)
    deadline = first.time + min(max(_MIN_DURATION_S, _MIN_ROUND_TRIPS * round_trip_s), _MAX_DURATION_S)
    reads = [first]
    last = first
    while last.num_bytes < _MAX_BYTES and (last.time < deadline or len(reads) < 3):
        last = read_more(last.num_bytes)
        reads.append(last)
    middle = max(read for read in reads[:-1] if read.time <= (first.time + last.time) / 2)
    return last.num_bytes - middle.num_bytes, last.time - middle.time
