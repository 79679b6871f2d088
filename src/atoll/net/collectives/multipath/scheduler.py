"""Chooses the path for each segment of a byte stream. It does no I/O and reads no clock.

An ACK says when each path's latest segment arrived, on the receiver's clock, so it does not matter how long the
ACK itself has queued. The offset between the two clocks is part of every path's `lag_s`, and cancels.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from atoll.net.collectives.multipath.reassembly import FILLER, MAX_SEGMENT_BYTES, WINDOW_BYTES, Ack, Segment

_HORIZON_S = 0.08
"""The queue that a path is given. It must outlast a wait for the GIL or a core, and is at risk if the path slows."""
_SEGMENT_S = 0.02
_MIN_SEGMENT_S = 0.002
_MIN_SEGMENT_BYTES = 2048
_FIRST_BYTES_PER_S = 2e5
_DECAY_S = 0.25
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
class _PathState:
    """What is known of one path."""

    is_open: bool = False
    overdue_since: float | None = None
    """What it carries has been offered to the others, and it gets nothing until that has arrived."""
    in_flight: deque[_Sent] = field(default_factory=deque)
    lag_s: float = math.inf
    """From sending to arrival, without a queue."""
    round_trip_s: float = math.inf
    arrived: float = -math.inf
    """When its latest segment did, on the receiver's clock."""
    due: float = -math.inf
    """When all of `in_flight` should have, on the same."""
    last_sent: float = -math.inf
    last_loaded: float = -math.inf
    timed_bytes: float = _FIRST_BYTES_PER_S * 1e-3
    timed_s: float = 1e-3

    @property
    def bytes_per_s(self) -> float:
        return self.timed_bytes / self.timed_s

    @property
    def is_usable(self) -> bool:
        return self.is_open and self.overdue_since is None and self.lag_s < math.inf

    def bytes_in(self, seconds: float) -> int:
        return min(max(int(self.bytes_per_s * seconds), _MIN_SEGMENT_BYTES), MAX_SEGMENT_BYTES)

    def arrival(self, ahead: float, sent: float, size: int) -> float:
        """Of a segment that follows one which arrives at `ahead`."""
        return max(ahead, sent + self.lag_s) + size / self.bytes_per_s

    def acknowledge(self, serial: int, arrived: float, now: float) -> None:
        first_sent = self.in_flight[0].time
        size = 0
        while self.in_flight and self.in_flight[0].serial <= serial:
            _, sent, span, _ = self.in_flight.popleft()
            span.has_arrived = True
            size += len(span.data)
        since_s = max(arrived - self.arrived, 0.0)
        self.lag_s = min(arrived - sent, self.lag_s + _CLOCK_DRIFT * since_s)
        self.round_trip_s = min(self.round_trip_s, now - sent)
        # The time of a few bytes is all noise.
        if size >= _MIN_SEGMENT_BYTES:
            seconds = max(arrived - max(self.arrived, first_sent + self.lag_s), 1e-6)
            decay = max(math.exp(-since_s / _DECAY_S), 0.5)
            self.timed_bytes = decay * self.timed_bytes + size
            self.timed_s = decay * self.timed_s + seconds
        self.arrived = arrived
        self.due = arrived
        for _, sent, span, _ in self.in_flight:
            self.due = self.arrival(self.due, sent, len(span.data))
        if not self.in_flight:
            self.overdue_since = None


class PathScheduler:
    """The sending end. `take` follows any other call, and is called again after `timeout_s`."""

    def __init__(self, num_paths: int) -> None:
        self.waiting_bytes = 0
        self.carried = [0] * num_paths
        """Bytes of the stream that each path has been given."""
        self._paths = [_PathState() for _ in range(num_paths)]
        self._waiting: deque[memoryview] = deque()
        self._retransmits: list[_Span] = []
        self._offset = 0
        self._consumed = 0
        self._serial = 0

    def write(self, data: bytes) -> None:
        self._waiting.append(memoryview(data))
        self.waiting_bytes += len(data)

    def open(self, path: int) -> None:
        """The path has a new connection."""
        self.lose(path)
        self._paths[path].is_open = True

    def lose(self, path: int) -> None:
        self._retransmit_in_flight(self._paths[path])
        self._paths[path] = _PathState()

    def on_ack(self, ack: Ack, now: float) -> None:
        """ACKs may come late, or twice."""
        if ack.consumed > self._offset or any(serial > self._serial for serial, _ in ack.latest):
            raise ConnectionError("the peer acknowledged what was never sent")
        self._consumed = max(self._consumed, ack.consumed)
        for path_state, (serial, arrived) in zip(self._paths, ack.latest, strict=True):
            if path_state.in_flight and serial >= path_state.in_flight[0].serial:
                path_state.acknowledge(serial, arrived, now)
            if path_state.in_flight and path_state.is_usable and self._is_overdue(path_state, ack.time):
                self._retransmit_in_flight(path_state)
                # Its past says little now, so the next timing outweighs it.
                path_state.timed_s = _MIN_SEGMENT_BYTES / path_state.bytes_per_s
                path_state.timed_bytes = _MIN_SEGMENT_BYTES
                path_state.overdue_since = now

    def clogged(self, now: float) -> list[int]:
        """The paths that need a new connection. One that was fast may hold minutes of what is no longer wanted."""
        if not any(path_state.is_usable for path_state in self._paths):
            return []
        since = (path_state.overdue_since for path_state in self._paths)
        return [path for path, time in enumerate(since) if time is not None and now > time + _GIVE_UP_S]

    def take(self, now: float) -> list[tuple[int, Segment]]:
        """What to send now, and on which paths."""
        segments = []
        self._retransmits = [span for span in self._retransmits if span.is_wanted]
        while choice := self._next_segment(now):
            path, size = choice
            if self._wait_s(path, now) > 0:
                break
            span = self._cut_retransmit(size) if self._retransmits else self._cut(size)
            self.carried[path] += size
            segments.append(self._send(path, span, now))
        is_loaded = any(len(segment.data) >= _MIN_SEGMENT_BYTES for _, segment in segments)
        return segments + self._fillers(is_loaded, now)

    def _fillers(self, is_loaded: bool, now: float) -> list[tuple[int, Segment]]:
        """Pings draw the ACKs that show another path to be overdue. Trials time a path that is never chosen."""
        segments = []
        is_busy = self._is_busy()
        for path, path_state in enumerate(self._paths):
            is_idle = path_state.is_open and not path_state.in_flight
            if (
                is_loaded
                and path_state.is_usable
                and now >= path_state.last_loaded + _TRIAL_S
                and path_state.due <= now + path_state.lag_s
            ):
                size = max(path_state.bytes_in(_SEGMENT_S / 2), _TRIAL_BYTES)
                segments.append(self._send(path, _Span(FILLER, memoryview(bytes(size))), now))
            elif is_idle and (not path_state.is_usable or (is_busy and now >= path_state.last_sent + _PING_S)):
                segments.append(self._send(path, _Span(FILLER, memoryview(b"")), now))
        return segments

    def timeout_s(self, now: float) -> float | None:
        if choice := self._next_segment(now):
            return min(max(self._wait_s(choice[0], now), 0.0), _PING_S)
        return _PING_S if self._is_busy() else None

    def _is_busy(self) -> bool:
        unconfirmed = (sent.span for path_state in self._paths if path_state.is_usable for sent in path_state.in_flight)
        return bool(self._waiting or self._retransmits) or any(span.offset != FILLER for span in unconfirmed)

    def _next_segment(self, now: float) -> tuple[int, int] | None:
        """The path and the size of the next segment."""
        usable = {path: path_state for path, path_state in enumerate(self._paths) if path_state.is_usable}
        room = self._consumed + WINDOW_BYTES - self._offset
        if not usable or not (self._retransmits or (self._waiting and room)):
            return None
        max_bytes = len(self._retransmits[0].data) if self._retransmits else min(len(self._waiting[0]), room)
        # Segments shrink towards the end of a burst, so that the paths finish together.
        left_s = self.waiting_bytes / sum(path_state.bytes_per_s for path_state in usable.values())
        segment_s = _SEGMENT_S if self._retransmits else min(max(left_s, _MIN_SEGMENT_S), _SEGMENT_S)
        sizes = {path: min(path_state.bytes_in(segment_s), max_bytes) for path, path_state in usable.items()}
        path = self._choose(sizes, now)
        return path, sizes[path]

    def _choose(self, sizes: dict[int, int], now: float) -> int:
        return min(sizes, key=lambda path: self._paths[path].arrival(self._paths[path].due, now, sizes[path]))

    def _wait_s(self, path: int, now: float) -> float:
        # A short path's queue also covers its lead over the longest, or that one would never be first.
        path_state = self._paths[path]
        longest_s = max(other.lag_s for other in self._paths if other.is_usable)
        return path_state.due - min(longest_s, path_state.lag_s + _MAX_LEAD_S) - _HORIZON_S - now

    @staticmethod
    def _is_overdue(path_state: _PathState, ack_time: float) -> bool:
        """By the receiver's own word, so a peer that is merely busy makes no path overdue."""
        return ack_time > path_state.in_flight[0].deadline

    def _retransmit_in_flight(self, path_state: _PathState) -> None:
        if path_state.overdue_since is None:
            self._retransmits += [sent.span for sent in path_state.in_flight if sent.span.offset != FILLER]
            self._retransmits.sort(key=lambda span: span.offset)

    def _cut(self, size: int) -> _Span:
        data = self._waiting.popleft()
        if size < len(data):
            self._waiting.appendleft(data[size:])
        span = _Span(self._offset, data[:size])
        self._offset += size
        self.waiting_bytes -= size
        return span

    def _cut_retransmit(self, size: int) -> _Span:
        """A segment that was cut for a fast path may be far too long for this one."""
        span = self._retransmits.pop(0)
        if size == len(span.data):
            return span
        self._retransmits.insert(0, _Span(span.offset + size, span.data[size:], span.whole or span))
        return _Span(span.offset, span.data[:size], span.whole or span)

    def _send(self, path: int, span: _Span, now: float) -> tuple[int, Segment]:
        path_state = self._paths[path]
        self._serial += 1
        path_state.due = path_state.arrival(path_state.due, now, len(span.data))
        path_state.last_sent = now
        # TCP takes a round trip or two to repair a loss.
        slack_s = _SLACK_S + 2 * path_state.round_trip_s + len(span.data) / path_state.bytes_per_s
        path_state.in_flight.append(_Sent(self._serial, now, span, path_state.due + slack_s))
        if len(span.data) >= _MIN_SEGMENT_BYTES:
            path_state.last_loaded = now
        return path, Segment(self._serial, span.offset, span.data)
