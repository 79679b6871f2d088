"""A stream that travels over several paths, and its receiving end. No I/O and no clock."""

from bisect import bisect_right
from collections import deque
from typing import NamedTuple

MAX_PIECE_BYTES = 1 << 20
WINDOW_BYTES = 32 << 20
"""How far a sender may be ahead of what the receiver has passed on."""
FILLER = -1
"""The offset of a piece that is only there to be timed."""
_MAX_EARLY = 1 << 16


class Segment(NamedTuple):
    serial: int
    """Rises with each piece that is sent, on whichever path."""
    offset: int
    data: memoryview


class Receipt(NamedTuple):
    """It speaks of all paths and travels on all, so any one of them is enough."""

    time: float
    consumed: int
    latest: tuple[tuple[int, float], ...]
    """For each path, the serial of its last piece and when that arrived."""


class Reassembler:
    """Puts pieces in order, and drops the bytes that come twice."""

    def __init__(self, num_paths: int) -> None:
        self.ready: deque[memoryview] = deque()
        self.has_news = False
        """Whether a receipt is due."""
        self._early: list[tuple[int, memoryview]] = []
        """In order, and none overlaps another."""
        self._latest = [(0, 0.0)] * num_paths
        self._offset = self._consumed = self._told = 0

    def add(self, path: int, piece: Segment, now: float) -> None:
        self._latest[path] = (piece.serial, now)
        self.has_news = True
        if piece.offset == FILLER:
            return
        start = max(piece.offset, self._offset)
        end = piece.offset + len(piece.data)
        if end > self._consumed + WINDOW_BYTES or len(self._early) >= _MAX_EARLY:
            raise ConnectionError("the peer sent too far ahead")
        while start < end:
            at = bisect_right(self._early, start, key=lambda held: held[0] + len(held[1]))
            stop = min(self._early[at][0], end) if at < len(self._early) else end
            if start < stop:
                part = piece.data[start - piece.offset : stop - piece.offset]
                # A view of a few bytes would keep the whole piece in memory.
                self._early.insert(at, (start, part if len(part) == len(piece.data) else memoryview(bytes(part))))
            start = self._early[at][0] + len(self._early[at][1])
        while self._early and self._early[0][0] == self._offset:
            self.ready.append(self._early.pop(0)[1])
            self._offset += len(self.ready[-1])

    def consumed(self, size: int) -> None:
        """So many bytes have been taken from `ready`."""
        self._consumed += size
        self.has_news |= self._consumed - self._told >= WINDOW_BYTES // 4

    def receipt(self, now: float) -> Receipt:
        self.has_news, self._told = False, self._consumed
        return Receipt(now, self._consumed, tuple(self._latest))
