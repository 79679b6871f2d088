"""Noticing that traffic has moved from one path to another. No I/O and no clock."""

import math

_SPAN_S = 2.0
_SPAN_BYTES = 1 << 18
_NOTABLE = 0.15
_PAUSE_S = 30.0


class TrafficShares:
    def __init__(self, num_paths: int, now: float) -> None:
        self._told = [1 / num_paths] * num_paths
        self._told_at = -math.inf
        self._before = [0] * num_paths
        self._since = now

    def news(self, carried: list[int], now: float) -> list[float] | None:
        """Each path's recent share, if that is worth telling. `carried` counts bytes from the start."""
        if now < self._since + _SPAN_S or (total := sum(carried) - sum(self._before)) < _SPAN_BYTES:
            return None
        shares = [(after - before) / total for after, before in zip(carried, self._before, strict=True)]
        self._before = list(carried)
        self._since = now
        moved = max(abs(share - told) for share, told in zip(shares, self._told, strict=True))
        if moved < _NOTABLE or now < self._told_at + _PAUSE_S:
            return None
        self._told = shares
        self._told_at = now
        return shares
