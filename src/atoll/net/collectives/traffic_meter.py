"""How long bytes take to arrive, on the receiver's clock alone.

A frame is timed from its first byte to its last, so a sender that is late does not look like a slow link.
"""

from collections import deque
from typing import NamedTuple

_MAX_FRAMES = 1 << 14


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
        self._frames: deque[tuple[float, int]] = deque(maxlen=_MAX_FRAMES)

    def add(self, num_bytes: int, seconds: float = 0.0) -> None:
        self._frames.append((seconds / max(num_bytes, 1), num_bytes))

    def take(self) -> tuple[int, float]:
        """The bytes since the last call, and their time at the median byte's speed.

        A slow link delays every frame, whereas a busy core delays a few by much.
        """
        frames = sorted(self._frames.popleft() for _ in range(len(self._frames)))
        total = sum(size for _, size in frames)
        cumulative = 0
        for seconds_per_byte, size in frames:
            cumulative += size
            if 2 * cumulative >= total:
                return total, total * seconds_per_byte
        return 0, 0.0
