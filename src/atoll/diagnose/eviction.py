"""Decides whether a slow island costs the others more time than it saves them."""

from collections import deque

from atoll.diagnose.slow_episodes import StepObservation

PATIENCE_S = 5.0
"""The time that the run must have lost before an island steps aside. It doubles each time that the island does."""
_MARGIN = 1.25
_WINDOW = 10
_NUM_AVERAGED = 8


class EvictionRule:
    def __init__(self, island: str) -> None:
        self._island = island
        self._patience_s = PATIENCE_S
        self._lost_s = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW)

    def observe(self, observation: StepObservation, exchange_s: float) -> None:
        """Takes a step in which the island is at fault. `exchange_s` is what the exchange takes in a healthy run."""
        own = [step for step in observation.steps if step.island == self._island]
        others = [step for step in observation.steps if step.island != self._island]
        tokens = sum(step.tokens for step in others)
        if not (own and tokens):
            return
        with_s = min(step.seconds - step.other_s for step in others)
        extra_s = sum(step.pass_s for step in others) / tokens * own[0].tokens / len(others)
        without_s = max(step.data_s + step.compute_s for step in others) + extra_s + exchange_s
        self._recent.append((with_s, without_s))
        self._lost_s = max(self._lost_s + with_s - _MARGIN * without_s, 0.0)

    def reset(self) -> None:
        self._lost_s = 0.0
        self._recent.clear()

    def verdict(self, steps_left: int) -> tuple[float, float] | None:
        """If the island should step aside: the seconds of a step with it, and without it."""
        if self._lost_s < self._patience_s or len(self._recent) < _WINDOW:
            return None
        # One long step says little: the run may have adapted since, by moving samples or sending less.
        kept = sorted(self._recent, key=lambda pair: pair[0] - pair[1])[:_NUM_AVERAGED]
        with_s = sum(pair[0] for pair in kept) / _NUM_AVERAGED
        without_s = sum(pair[1] for pair in kept) / _NUM_AVERAGED
        if with_s < _MARGIN * without_s or (with_s - without_s) * steps_left < self._patience_s:
            return None
        self._patience_s *= 2
        self.reset()
        return with_s, without_s
