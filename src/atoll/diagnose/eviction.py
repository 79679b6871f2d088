"""Whether a slow island costs the others more than it gives them. No I/O and no clock."""

from collections import deque

from atoll.diagnose.slow_episodes import StepObservation

PATIENCE_S = 5.0
"""The time that must have been lost. It doubles with each time that the island steps aside."""
_MARGIN = 1.25
_WINDOW = 10
_MOST = 8


class EvictionRule:
    def __init__(self, island: str) -> None:
        self._island = island
        self._patience_s = PATIENCE_S
        self._lost_s = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW)

    def observe(self, round_: StepObservation, exchange_s: float) -> None:
        """A step in which the island is at fault. `exchange_s` is what the exchange took while none was."""
        own = [step for step in round_.steps if step.island == self._island]
        others = [step for step in round_.steps if step.island != self._island]
        if not (own and (tokens := sum(step.tokens for step in others))):
            return
        with_s = min(step.seconds - step.other_s for step in others)
        extra_s = sum(step.pass_s for step in others) / tokens * own[0].tokens / len(others)
        without_s = max(step.data_s + step.compute_s for step in others) + extra_s + exchange_s
        self._recent.append((with_s, without_s))
        self._lost_s = max(self._lost_s + with_s - _MARGIN * without_s, 0.0)

    def forgive(self) -> None:
        self._lost_s = 0.0
        self._recent.clear()

    def verdict(self, steps_left: int) -> tuple[float, float] | None:
        """If it should step aside: a step's seconds with it, and without."""
        if self._lost_s < self._patience_s or len(self._recent) < _WINDOW:
            return None
        # One long step says little: the run may have adapted since, by moving rows or sending less.
        kept = sorted(self._recent, key=lambda pair: pair[0] - pair[1])[:_MOST]
        with_s, without_s = (sum(column) / _MOST for column in zip(*kept, strict=True))
        if with_s < _MARGIN * without_s or (with_s - without_s) * steps_left < self._patience_s:
            return None
        self._patience_s *= 2
        self.forgive()
        return with_s, without_s
