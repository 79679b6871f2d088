"""Timing a link on purpose. A ring uses one link from each island, which cannot tell a link from its two ends."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import product

from atoll.net.membership.fleet import Fleet
from atoll.net.messages import BandwidthRequest, Member
from atoll.net.transport.channel import Channel
from atoll.net.transport.tls import TlsStream
from atoll.net.waiting import start

_MAX_BYTES = 8 << 20
_PIECE_BYTES = 1 << 18
_SHORTEST_S = 0.2
_LONGEST_S = 2.0
_ROUND_TRIPS = 3
_PATIENCE_S = 5.0
FIRST_S = 1.0
_RAREST_S = 120.0
_RAREST_ASIDE_S = 15.0

OnSounding = Callable[[str, int, float], None]
"""Called at the receiving end, with the sender, bytes and seconds."""
Choose = Callable[[Sequence[str], bool], tuple[list[str], bool]]
"""Given the peers and whether this island is aside: which to sound, and whether that is urgent."""


class BandwidthTest:
    """It sounds in the background, one link and direction at a time, and ever more rarely. Islands go by name."""

    def __init__(self, fleet: Fleet, choose: Choose, heard: OnSounding) -> None:
        self._fleet = fleet
        self._choose = choose
        self._heard = heard
        self._call: Future[None] | None = None
        self._last = -math.inf
        self._every_s = FIRST_S
        self._num_urgent = 0
        fleet.on_sound = self._answer

    def look(self, now: float, is_aside: bool) -> None:
        """Call it often."""
        if self._call and not self._call.done():
            self._last = now
            return
        own = self._fleet.member
        mesh = self._fleet.mesh
        # Several paths are timed all along, and one of them says nothing of the others.
        far = {m.name: m for m in self._fleet.peers if m.machine != own.machine and len(mesh.paths(m.id)) < 2}
        names, is_urgent = self._choose(list(far), is_aside)
        if now - self._last > 4 * _RAREST_S:
            self._every_s = FIRST_S
            self._num_urgent = 0
        # Suspicions that come to nothing must not fill a link either.
        wait_s = FIRST_S * (1 + self._num_urgent**2 / 16) if is_urgent else self._every_s
        if names and now - self._last > min(wait_s, _RAREST_ASIDE_S if is_aside else _RAREST_S):
            self._num_urgent, self._every_s = (
                self._num_urgent + is_urgent,
                FIRST_S if is_urgent else min(2 * self._every_s, _RAREST_S),
            )
            self._last, self._call = now, start(partial(self._sound, [far[name] for name in names]))

    def _sound(self, peers: list[Member]) -> None:
        for peer, inward in product(peers, (True, False)):
            with suppress(OSError):
                began = time.perf_counter()
                connection = self._fleet.mesh.connect(peer.id, BandwidthRequest(self._fleet.member.id, inward))
                _take_part(connection, peer.name, inward, time.perf_counter() - began, self._heard)

    def _answer(self, connection: Channel, purpose: BandwidthRequest) -> None:
        if names := [peer.name for peer in self._fleet.peers if peer.id == purpose.sender]:
            _take_part(connection, names[0], not purpose.inward, 0.0, self._heard)
        connection.close()


def _take_part(connection: Channel, peer: str, receives: bool, greeting_s: float, heard: OnSounding) -> None:
    stream = connection.stream
    one_byte = memoryview(bytearray(1))
    with suppress(OSError):
        if receives:
            stream.write(one_byte)
            heard(peer, *_time(stream, greeting_s))
        else:
            stream.read_into(one_byte, _PATIENCE_S)
            noise = bytes(_PIECE_BYTES)
            for _ in range(_MAX_BYTES // _PIECE_BYTES):
                stream.write(noise, timeout_s=_PATIENCE_S)
            stream.read_into(one_byte, _PATIENCE_S)
    connection.close()


def _time(stream: TlsStream, greeting_s: float) -> tuple[int, float]:
    """The second half, since the first may be a shaper's burst or TCP's slow start."""
    buffer = memoryview(bytearray(_PIECE_BYTES))

    def read_some() -> int:
        stream.read_into(buffer[:1], _PATIENCE_S)
        return 1 + stream.read_nowait(buffer[1:])

    asked = time.perf_counter()
    marks = [(read_some(), began := time.perf_counter())]
    end = began + min(max(_SHORTEST_S, _ROUND_TRIPS * max(began - asked, greeting_s / 3)), _LONGEST_S)
    while marks[-1][0] < _MAX_BYTES and (marks[-1][1] < end or len(marks) < 3):
        marks.append((marks[-1][0] + read_some(), time.perf_counter()))
    num_bytes, last = marks[-1]
    half_bytes, middle = max(mark for mark in marks[:-1] if mark[1] <= (began + last) / 2)
    return num_bytes - half_bytes, last - middle
