"""Which path carries which piece of a stream. No I/O and no clock.

A receipt says when each path's latest piece arrived, on the receiver's clock, so it does not matter how long the
receipt itself has queued. The offset between the two clocks is part of every path's `lag_s`, and cancels.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from atoll.net.collectives.multipath.reassembly import FILLER, MAX_PIECE_BYTES, WINDOW_BYTES, Receipt, Segment

_HORIZON_S = 0.08
"""The queue that a path is given. It must outlast a wait for the GIL or a core, and is at risk if the path slows."""
_PIECE_S = 0.02
_SHORTEST_PIECE_S = 0.002
_MIN_PIECE_BYTES = 2048
_FIRST_BYTES_PER_S = 2e5
_MEMORY_S = 0.25
_PING_S = 0.05
_TRIAL_S = 1.0
_TRIAL_BYTES = 8192
_SLACK_S = 0.1
_GIVE_UP_S = 3.0
_MAX_LEAD_S = 0.5
_CLOCK_DRIFT = 5e-4


@dataclass(eq=False)
class _Span:
    offset: int
    data: memoryview
    whole: "_Span | None" = None
    """What it was first sent as a part of."""
    has_arrived: bool = False

    @property
    def is_wanted(self) -> bool:
        return not (self.has_arrived or (self.whole and self.whole.has_arrived))


class _Sent(NamedTuple):
    serial: int
    time: float
    span: _Span
    deadline: float
    """On the receiver's clock."""


@dataclass
class _Lane:
    """What is known of one path."""

    is_open: bool = False
    overdue_since: float | None = None
    """What it carries has been offered to the others, and it gets nothing until that has arrived."""
    flight: deque[_Sent] = field(default_factory=deque)
    lag_s: float = math.inf
    """From sending to arrival, without a queue."""
    round_trip_s: float = math.inf
    arrived: float = -math.inf
    """When its latest piece did, on the receiver's clock."""
    due: float = -math.inf
    """When all of `flight` should have, on the same."""
    pinged: float = -math.inf
    loaded: float = -math.inf
    timed_bytes: float = _FIRST_BYTES_PER_S * 1e-3
    timed_s: float = 1e-3

    @property
    def bytes_per_s(self) -> float:
        return self.timed_bytes / self.timed_s

    @property
    def is_usable(self) -> bool:
        return self.is_open and self.overdue_since is None and self.lag_s < math.inf

    def bytes_in(self, seconds: float) -> int:
        return min(max(int(self.bytes_per_s * seconds), _MIN_PIECE_BYTES), MAX_PIECE_BYTES)

    def arrival(self, ahead: float, sent: float, size: int) -> float:
        """Of a piece that follows one which arrives at `ahead`."""
        return max(ahead, sent + self.lag_s) + size / self.bytes_per_s

    def land(self, serial: int, arrived: float, now: float) -> None:
        first_sent = self.flight[0].time
        size = 0
        while self.flight and self.flight[0].serial <= serial:
            _, sent, span, _ = self.flight.popleft()
            span.has_arrived, size = True, size + len(span.data)
        since_s = max(arrived - self.arrived, 0.0)
        self.lag_s = min(arrived - sent, self.lag_s + _CLOCK_DRIFT * since_s)
        self.round_trip_s = min(self.round_trip_s, now - sent)
        # The time of a few bytes is all noise.
        if size >= _MIN_PIECE_BYTES:
            seconds = max(arrived - max(self.arrived, first_sent + self.lag_s), 1e-6)
            kept = max(math.exp(-since_s / _MEMORY_S), 0.5)
            self.timed_bytes, self.timed_s = kept * self.timed_bytes + size, kept * self.timed_s + seconds
        self.arrived = self.due = arrived
        for _, sent, span, _ in self.flight:
            self.due = self.arrival(self.due, sent, len(span.data))
        if not self.flight:
            self.overdue_since = None


class PathScheduler:
    """The sending end. `take` follows any other call, and is called again after `patience_s`."""

    def __init__(self, num_paths: int) -> None:
        self.waiting_bytes = 0
        self.carried = [0] * num_paths
        """Bytes of the stream that each path has been given."""
        self._lanes = [_Lane() for _ in range(num_paths)]
        self._waiting: deque[memoryview] = deque()
        self._again: list[_Span] = []
        self._offset = self._consumed = self._serial = 0

    def write(self, data: bytes) -> None:
        self._waiting.append(memoryview(data))
        self.waiting_bytes += len(data)

    def open(self, path: int) -> None:
        """The path has a new connection."""
        self.lose(path)
        self._lanes[path].is_open = True

    def lose(self, path: int) -> None:
        self._recall(self._lanes[path])
        self._lanes[path] = _Lane()

    def hear(self, receipt: Receipt, now: float) -> None:
        """Receipts may come late, or twice."""
        if receipt.consumed > self._offset or any(serial > self._serial for serial, _ in receipt.latest):
            raise ConnectionError("the peer acknowledged what was never sent")
        self._consumed = max(self._consumed, receipt.consumed)
        for lane, (serial, arrived) in zip(self._lanes, receipt.latest, strict=True):
            if lane.flight and serial >= lane.flight[0].serial:
                lane.land(serial, arrived, now)
            if lane.flight and lane.is_usable and self._is_overdue(lane, receipt.time):
                self._recall(lane)
                # Its past says little now, so the next timing outweighs it.
                lane.timed_bytes, lane.timed_s = _MIN_PIECE_BYTES, _MIN_PIECE_BYTES / lane.bytes_per_s
                lane.overdue_since = now

    def clogged(self, now: float) -> list[int]:
        """The paths that need a new connection. One that was fast may hold minutes of what is no longer wanted."""
        if not any(lane.is_usable for lane in self._lanes):
            return []
        since = (lane.overdue_since for lane in self._lanes)
        return [path for path, time in enumerate(since) if time is not None and now > time + _GIVE_UP_S]

    def take(self, now: float) -> list[tuple[int, Segment]]:
        """What to send now, and on which paths."""
        pieces = []
        self._again = [span for span in self._again if span.is_wanted]
        while choice := self._next(now):
            path, size = choice
            if self._wait_s(path, now) > 0:
                break
            span = self._cut_again(size) if self._again else self._cut(size)
            self.carried[path] += size
            pieces.append(self._send(path, span, now))
        # Pings draw the receipts that show another path to be overdue. Trials time a path that is never chosen.
        is_busy = self._is_busy()
        is_loaded = any(len(piece.data) >= _MIN_PIECE_BYTES for _, piece in pieces)
        for path, lane in enumerate(self._lanes):
            if is_loaded and lane.is_usable and now >= lane.loaded + _TRIAL_S and lane.due <= now + lane.lag_s:
                size = max(lane.bytes_in(_PIECE_S / 2), _TRIAL_BYTES)
                pieces.append(self._send(path, _Span(FILLER, memoryview(bytes(size))), now))
            elif (
                lane.is_open and not lane.flight and (not lane.is_usable or (is_busy and now >= lane.pinged + _PING_S))
            ):
                pieces.append(self._send(path, _Span(FILLER, memoryview(b"")), now))
        return pieces

    def patience_s(self, now: float) -> float | None:
        if choice := self._next(now):
            return min(max(self._wait_s(choice[0], now), 0.0), _PING_S)
        return _PING_S if self._is_busy() else None

    def _is_busy(self) -> bool:
        unconfirmed = (sent.span for lane in self._lanes if lane.is_usable for sent in lane.flight)
        return bool(self._waiting or self._again) or any(span.offset != FILLER for span in unconfirmed)

    def _next(self, now: float) -> tuple[int, int] | None:
        """The path and the size of the next piece."""
        usable = {path: lane for path, lane in enumerate(self._lanes) if lane.is_usable}
        room = self._consumed + WINDOW_BYTES - self._offset
        if not usable or not (self._again or (self._waiting and room)):
            return None
        most = len(self._again[0].data) if self._again else min(len(self._waiting[0]), room)
        # Pieces shrink towards the end of a burst, so that the paths finish together.
        left_s = self.waiting_bytes / sum(lane.bytes_per_s for lane in usable.values())
        piece_s = _PIECE_S if self._again else min(max(left_s, _SHORTEST_PIECE_S), _PIECE_S)
        sizes = {path: min(lane.bytes_in(piece_s), most) for path, lane in usable.items()}
        path = self._choose(sizes, now)
        return path, sizes[path]

    def _choose(self, sizes: dict[int, int], now: float) -> int:
        return min(sizes, key=lambda path: self._lanes[path].arrival(self._lanes[path].due, now, sizes[path]))

    def _wait_s(self, path: int, now: float) -> float:
        # A short path's queue also covers its lead over the longest, or that one would never be first.
        lane = self._lanes[path]
        longest_s = max(other.lag_s for other in self._lanes if other.is_usable)
        return lane.due - min(longest_s, lane.lag_s + _MAX_LEAD_S) - _HORIZON_S - now

    @staticmethod
    def _is_overdue(lane: _Lane, receipt_time: float) -> bool:
        """By the receiver's own word, so a peer that is merely busy makes no path overdue."""
        return receipt_time > lane.flight[0].deadline

    def _recall(self, lane: _Lane) -> None:
        if lane.overdue_since is None:
            self._again += [sent.span for sent in lane.flight if sent.span.offset != FILLER]
            self._again.sort(key=lambda span: span.offset)

    def _cut(self, size: int) -> _Span:
        data = self._waiting.popleft()
        if size < len(data):
            self._waiting.appendleft(data[size:])
        self._offset, self.waiting_bytes = self._offset + size, self.waiting_bytes - size
        return _Span(self._offset - size, data[:size])

    def _cut_again(self, size: int) -> _Span:
        """A piece that was cut for a fast path may be far too long for this one."""
        span = self._again.pop(0)
        if size == len(span.data):
            return span
        self._again.insert(0, _Span(span.offset + size, span.data[size:], span.whole or span))
        return _Span(span.offset, span.data[:size], span.whole or span)

    def _send(self, path: int, span: _Span, now: float) -> tuple[int, Segment]:
        lane = self._lanes[path]
        self._serial = self._serial + 1
        lane.due = lane.arrival(lane.due, now, len(span.data))
        lane.pinged = now
        # TCP takes a round trip or two to repair a loss.
        slack_s = _SLACK_S + 2 * lane.round_trip_s + len(span.data) / lane.bytes_per_s
        lane.flight.append(_Sent(self._serial, now, span, lane.due + slack_s))
        if len(span.data) >= _MIN_PIECE_BYTES:
            lane.loaded = now
        return path, Segment(self._serial, span.offset, span.data)
