"""Lines that say how far quantization is, and how long it will still take."""

import time
from collections.abc import Callable
from datetime import timedelta

_EVERY_S = 10.0
_MIN_SHARE = 0.02
"""Until this much is done, the time so far says little about the rest."""


class Progress:
    def __init__(self, say: Callable[[str], None], total_work: float) -> None:
        """The unit of work does not matter, as long as each takes about as long as another."""
        self._say = say
        self._total = total_work
        self._done = 0.0
        self._started_at = time.monotonic()
        self._said_at = self._started_at

    def advance(self, work: float, stage: str) -> None:
        self._done += work
        now = time.monotonic()
        if now - self._said_at >= _EVERY_S and self._done >= _MIN_SHARE * self._total:
            self._said_at = now
            left_s = (now - self._started_at) * max(self._total - self._done, 0) / self._done
            self._say(f"{stage}  {min(self._done / self._total, 1):.0%}  about {timedelta(seconds=round(left_s))} left")
