"""The receiving end of a byte stream that travels over several paths. It does no I/O and reads no clock."""

from bisect import bisect_right
from collections import deque
from typing import NamedTuple

MAX_SEGMENT_BYTES = 1 << 20
WINDOW_BYTES = 32 << 20
"""How far a sender may be ahead of what the receiver has passed on."""
FILLER = -1
"""The offset of a segment that is only there to be timed."""
_MAX_OUT_OF_ORDER = 1 << 16


class Segment(NamedTuple):
    serial: int
    """Rises with each segment that is sent, on whichever path."""
    offset: int
    data: memoryview


class Ack(NamedTuple):
    """An acknowledgment. It covers all paths and is sent on all, so any one copy is enough."""

    time: float
    consumed: int
    latest: tuple[tuple[int, float], ...]
    """For each path, the serial of its last segment and when that arrived."""


class Reassembler:
    """Puts segments in order, and drops the bytes that come twice."""

    def __init__(self, num_paths: int) -> None:
        self.ready: deque[memoryview] = deque()
        self.is_ack_due = False
        self._out_of_order: list[tuple[int, memoryview]] = []
        """In order, and none overlaps another."""
        self._latest = [(0, 0.0)] * num_paths
        self._offset = 0
        self._consumed = 0
        self._acked = 0

    def add(self, path: int, segment: Segment, now: float) -> None:
        self._latest[path] = (segment.serial, now)
        self.is_ack_due = True
        if segment.offset == FILLER:
            return
        start = max(segment.offset, self._offset)
        end = segment.offset + len(segment.data)
        if end > self._consumed + WINDOW_BYTES or len(self._out_of_order) >= _MAX_OUT_OF_ORDER:
            raise ConnectionError("the peer sent too far ahead")
        while start < end:
            index = bisect_right(self._out_of_order, start, key=lambda held: held[0] + len(held[1]))
            stop = min(self._out_of_order[index][0], end) if index < len(self._out_of_order) else end
            if start < stop:
                part = segment.data[start - segment.offset : stop - segment.offset]
                if len(part) < len(segment.data):
                    part = memoryview(bytes(part))  # A view of a few bytes would keep the whole segment in memory.
                self._out_of_order.insert(index, (start, part))
            start = self._out_of_order[index][0] + len(self._out_of_order[index][1])
        while self._out_of_order and self._out_of_order[0][0] == self._offset:
            self.ready.append(self._out_of_order.pop(0)[1])
            self._offset += len(self.ready[-1])

    def consumed(self, size: int) -> None:
        """So many bytes have been taken from `ready`."""
        self._consumed += size
        self.is_ack_due |= self._consumed - self._acked >= WINDOW_BYTES // 4

    def make_ack(self, now: float) -> Ack:
        self.is_ack_due = False
        self._acked = self._consumed
        return Ack(now, self._consumed, tuple(self._latest))
