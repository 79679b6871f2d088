"""Noticing that traffic has moved from one path to another. No I/O and no clock."""

import math

_WINDOW_S = 2.0
_MIN_WINDOW_BYTES = 1 << 18
_MIN_CHANGE = 0.15
_MIN_REPORT_INTERVAL_S = 30.0


class TrafficShares:
    def __init__(self, num_paths: int, now: float) -> None:
        self._reported = [1 / num_paths] * num_paths
        self._reported_at = -math.inf
        self._before = [0] * num_paths
        self._since = now

    def notable_change(self, carried: list[int], now: float) -> list[float] | None:
        """Each path's recent share, if that is worth reporting. `carried` counts bytes from the start."""
        if now < self._since + _WINDOW_S:
            return None
        total = sum(carried) - sum(self._before)
        if total < _MIN_WINDOW_BYTES:
            return None
        shares = [(after - before) / total for after, before in zip(carried, self._before, strict=True)]
        self._before = list(carried)
        self._since = now
        moved = max(abs(share - reported) for share, reported in zip(shares, self._reported, strict=True))
        if moved < _MIN_CHANGE or now < self._reported_at + _MIN_REPORT_INTERVAL_S:
            return None
        self._reported = shares
        self._reported_at = now
        return shares
