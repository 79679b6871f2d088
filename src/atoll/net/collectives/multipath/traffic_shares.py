"""Noticing that traffic has moved from one path to another. No I/O and no clock."""

import math

_SPAN_S, _SPAN_BYTES = 2.0, 1 << 18
_NOTABLE, _PAUSE_S = 0.15, 30.0


class TrafficShares:
    def __init__(self, num_paths: int, now: float) -> None:
        self._told, self._told_at = [1 / num_paths] * num_paths, -math.inf
        self._before, self._since = [0] * num_paths, now

    def news(self, carried: list[int], now: float) -> list[float] | None:
        """Each path's recent share, if that is worth telling. `carried` counts bytes from the start."""
        if now < self._since + _SPAN_S or (total := sum(carried) - sum(self._before)) < _SPAN_BYTES:
            return None
        shares = [(after - before) / total for after, before in zip(carried, self._before, strict=True)]
        self._before, self._since = list(carried), now
        moved = max(abs(share - told) for share, told in zip(shares, self._told, strict=True))
        if moved < _NOTABLE or now < self._told_at + _PAUSE_S:
            return None
        self._told, self._told_at = shares, now
        return shares
