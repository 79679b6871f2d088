"""How long bytes take to arrive, on the receiver's clock alone.

A piece is timed from its first byte to its last, so a sender that is late does not look like a slow link.
"""

from collections import deque
from typing import NamedTuple

_MAX_PIECES = 1 << 14


class Traffic(NamedTuple):
    rank: int
    path: str
    """Empty for the only way between two islands."""
    num_bytes: int
    seconds: float
    """0 if they were not timed."""


class TrafficMeter:
    """Any thread may add, and one takes."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[float, int]] = deque(maxlen=_MAX_PIECES)

    def add(self, num_bytes: int, seconds: float = 0.0) -> None:
        self._pieces.append((seconds / max(num_bytes, 1), num_bytes))

    def take(self) -> tuple[int, float]:
        """The bytes since the last call, and their time at the median byte's speed.

        A slow link delays every piece, whereas a busy core delays a few by much.
        """
        pieces = sorted(self._pieces.popleft() for _ in range(len(self._pieces)))
        total = left = sum(size for _, size in pieces)
        for byte_s, size in pieces:
            if (left := left - 2 * size) <= 0:
                return total, total * byte_s
        return 0, 0.0
