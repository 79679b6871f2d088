"""Divides a step's samples by the islands' measured speeds, so that all finish together. No I/O and no clock.

Where merges are delayed, an island may fall some steps behind before the others wait. Moving samples away from it in
time keeps a passing slowdown, such as another program on its machine, from ever reaching them.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from operator import mul
from statistics import fmean, median_low

from atoll.data.order import split_by_cost

_WINDOW = 5
_NUM_RECENT_STEPS = 8
_SPEED_CHANGE = 1.3
"""Two consecutive steps that are this much slower or faster than usual are the new speed."""
_SUDDEN_SLOWDOWN = 2.0
"""A step this much slower is believed for one step. If it was only a stall, that costs less than a slow step."""
# News of an island's speed is some steps old, so making up for all of its lag at once would overshoot.
_CATCH_UP = 0.3
_IDLE_DECAY = 0.97
"""An island that got no sample is assumed a little faster at each step, until it gets one and is timed."""
_NOISE_S = 0.02


class LoadBalancer:
    """Every island feeds this the same reports, so all divide the samples in the same way."""

    def __init__(self, num_islands: int) -> None:
        self._measurements: list[deque[float]] = [deque(maxlen=_WINDOW) for _ in range(num_islands)]
        self._token_s: list[float | None] = [None] * num_islands
        self._behind_s = [0.0] * num_islands
        self._recent: deque[list[float]] = deque(maxlen=_NUM_RECENT_STEPS)
        """For each step, each island's time for a token, or 0 if it had none."""

    def observe(self, compute_s: Sequence[float], tokens: Sequence[float], lag: int = 0) -> None:
        """One step's figures, for each island. They arrive `lag` steps late."""
        for island, (seconds, count) in enumerate(zip(compute_s, tokens, strict=True)):
            usual_s = self._token_s[island]
            if count and seconds:
                self._update_speed(island, seconds / count)
            elif usual_s:
                fastest_s = min(filter(None, self._token_s))
                self._token_s[island] = max(usual_s * _IDLE_DECAY, fastest_s)
        self._recent.append([seconds / count if count else 0 for seconds, count in zip(compute_s, tokens, strict=True)])
        ends = [behind + seconds / max(lag, 1) for behind, seconds in zip(self._behind_s, compute_s, strict=True)]
        # An island further ahead than the lag allows has waited.
        allowed_lead_s = min(compute_s) if lag else 0.0
        front = max(min(ends), max(ends) - allowed_lead_s)
        self._behind_s = [max(end - front, 0.0) for end in ends]

    def _update_speed(self, island: int, token_s: float) -> None:
        measurements = self._measurements[island]
        measurements.append(token_s)
        last_two = list(measurements)[-2:]
        typical_s = median_low(measurements)
        if min(last_two) > typical_s * _SPEED_CHANGE or max(last_two) < typical_s / _SPEED_CHANGE:
            self._measurements[island] = deque(last_two, maxlen=_WINDOW)
            typical_s = min(last_two)
        # The first step includes warming up.
        if len(measurements) > 1:
            self._token_s[island] = token_s if token_s > typical_s * _SUDDEN_SLOWDOWN else typical_s

    def seconds(self, island: int, tokens: int) -> float:
        return tokens * (self._token_s[island] or self._usual_token_s)

    def share(
        self,
        samples: Sequence[int],
        costs: Sequence[int],
        among: Sequence[int] | None = None,
        keep_all_busy: bool = False,
    ) -> list[list[int]]:
        """Each sample goes to the island that would finish it first. With `keep_all_busy`, each island gets one."""
        return self._share_at(self._expected_token_s(), samples, costs, among, keep_all_busy)

    def share_if_worth(
        self, samples: Sequence[int], costs: Sequence[int], gain: float, keep_all_busy: bool
    ) -> list[list[int]]:
        """Equal shares, unless that would make the step longer by this fraction. Equal machines then reproduce a run.

        Speeds waver, and a slow island that is late idles more than a fast one does. So where every step waits for all,
        which is without `keep_all_busy`, the shares are those that would have ended the recent steps soonest.
        """
        cost_of = dict(zip(samples, costs, strict=True))
        expected = self._expected_token_s()
        scenarios = [expected]
        if not keep_all_busy:
            scenarios += [_without_outliers(recent, expected) for recent in self._recent]

        def seconds(parts: list[list[int]]) -> float:
            tokens = [sum(map(cost_of.__getitem__, part)) for part in parts]
            return fmean(max(map(mul, tokens, scenario)) for scenario in scenarios)

        equal = split_by_cost(samples, costs, len(expected))
        balanced = min(
            (self._share_at(scenario, samples, costs, None, keep_all_busy) for scenario in scenarios), key=seconds
        )
        is_worth = seconds(equal) - seconds(balanced) > max(gain * seconds(balanced), _NOISE_S)
        return balanced if any(self._token_s) and is_worth else equal

    def _expected_token_s(self) -> list[float]:
        usual_s = self._usual_token_s
        return [seconds or usual_s for seconds in self._token_s]

    def _share_at(
        self,
        token_s: list[float],
        samples: Sequence[int],
        costs: Sequence[int],
        among: Sequence[int] | None,
        keep_all_busy: bool,
    ) -> list[list[int]]:
        parts: list[list[int]] = [[] for _ in token_s]
        among = among or range(len(parts))
        ends = [_CATCH_UP * behind for behind in self._behind_s]
        idle = set(among)
        previous_cost = None
        queue: list[tuple[float, int]] = []
        """When each island would finish a sample of the present cost. Samples of equal cost share the heap."""
        for num_assigned, (cost, sample) in enumerate(sorted(zip(costs, samples, strict=True), reverse=True)):
            only_idle = keep_all_busy and len(samples) - num_assigned <= len(idle)
            if only_idle or cost != previous_cost:
                queue = [(ends[island] + cost * token_s[island], island) for island in (idle if only_idle else among)]
                heapq.heapify(queue)
            previous_cost = cost
            ends_at, island = queue[0]
            heapq.heapreplace(queue, (ends_at + cost * token_s[island], island))
            ends[island] = ends_at
            parts[island].append(sample)
            idle.discard(island)
        return parts

    @property
    def _usual_token_s(self) -> float:
        return max((seconds for seconds in self._token_s if seconds), default=1.0)


def _without_outliers(token_s: Sequence[float], expected: Sequence[float]) -> list[float]:
    """A time that is far from the expected one was a stall, or came before a change of speed."""
    return [
        seconds if usual_s / _SUDDEN_SLOWDOWN < seconds < usual_s * _SUDDEN_SLOWDOWN else usual_s
        for seconds, usual_s in zip(token_s, expected, strict=True)
    ]
