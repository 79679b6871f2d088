"""A stream that travels over several paths, and its receiving end. No I/O and no clock."""

from collections import deque
from typing import NamedTuple

MAX_PIECE_BYTES = 1 << 20
WINDOW_BYTES = 32 << 20
"""How far a sender may be ahead of what the receiver has passed on."""
FILLER = -1
"""The offset of a piece that is only there to be timed."""
_MAX_EARLY = 1 << 18


class Piece(NamedTuple):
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


class Merger:
    """Puts pieces in order, and drops those that come twice. A piece keeps its bounds when it is sent again."""

    def __init__(self, num_paths: int) -> None:
        self.ready: deque[memoryview] = deque()
        self.has_news = False
        """Whether a receipt is due."""
        self._early: dict[int, memoryview] = {}
        self._latest = [(0, 0.0)] * num_paths
        self._offset = self._held_bytes = self._consumed = self._told = 0

    def add(self, path: int, piece: Piece, now: float) -> None:
        self._latest[path], self.has_news = (piece.serial, now), True
        if piece.offset < self._offset or piece.offset in self._early or not piece.data:
            return
        self._held_bytes += len(piece.data)
        reach = max(piece.offset + len(piece.data) - self._consumed, self._held_bytes)
        if reach > WINDOW_BYTES or len(self._early) >= _MAX_EARLY:
            raise ConnectionError("the peer sent too far ahead")
        self._early[piece.offset] = piece.data
        while data := self._early.pop(self._offset, None):
            self.ready.append(data)
            self._offset += len(data)

    def consumed(self, size: int) -> None:
        """So many bytes have been taken from `ready`."""
        self._consumed, self._held_bytes = self._consumed + size, self._held_bytes - size
        self.has_news |= self._consumed - self._told >= WINDOW_BYTES // 4

    def receipt(self, now: float) -> Receipt:
        self.has_news, self._told = False, self._consumed
        return Receipt(now, self._consumed, tuple(self._latest))
