"""Sharing a step's rows by the islands' measured speeds, so that all finish together. No I/O and no clock.

Where merges come late, an island may fall behind by some steps before the others wait. Moving rows away from it in time
keeps a passing slowness, such as another program on its machine, from ever reaching them.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from operator import mul
from statistics import fmean, median_low

from atoll.data.order import share

_WINDOW = 5
_REMEMBERED = 8
_CHANGE = 1.3
"""Two steps running that are this much slower or faster than usual are the new speed."""
_DROP = 2.0
"""One that is this much slower is believed for one step. If it was only a stall, that costs less than a slow step."""
# News of an island's speed is some steps old, so making up for all of its lag at once would overshoot.
_CATCH_UP = 0.3
_FORGIVENESS = 0.97
"""An island that was too slow for any row is thought a little faster at each step, until it gets one and is timed."""
_NOISE_S = 0.02


class LoadBalancer:
    """Every island feeds this the same reports, so all share the rows in the same way."""

    def __init__(self, num_islands: int) -> None:
        self._samples: list[deque[float]] = [deque(maxlen=_WINDOW) for _ in range(num_islands)]
        self._token_s: list[float | None] = [None] * num_islands
        self._behind_s = [0.0] * num_islands
        self._recent: deque[list[float]] = deque(maxlen=_REMEMBERED)
        """For each step, each island's time for a token, or 0 if it had none."""

    def observe(self, compute_s: Sequence[float], tokens: Sequence[float], lag: int = 0) -> None:
        """One step's figures, for each island. They arrive `lag` steps late."""
        for index, (seconds, count, samples) in enumerate(zip(compute_s, tokens, self._samples, strict=True)):
            usual = self._token_s[index]
            if count and seconds:
                samples.append(seconds / count)
                last = list(samples)[-2:]
                typical = median_low(samples)
                if min(last) > typical * _CHANGE or max(last) < typical / _CHANGE:
                    self._samples[index], typical = deque(last, maxlen=_WINDOW), min(last)
                # The first step includes warming up.
                if len(samples) > 1:
                    self._token_s[index] = last[-1] if last[-1] > typical * _DROP else typical
            elif usual:
                self._token_s[index] = max(usual * _FORGIVENESS, min(filter(None, self._token_s)))
        self._recent.append([count and seconds / count for seconds, count in zip(compute_s, tokens, strict=True)])
        ends = [behind + seconds / max(lag, 1) for behind, seconds in zip(self._behind_s, compute_s, strict=True)]
        # An island further ahead than the lag allows has waited.
        front = max(min(ends), max(ends) - bool(lag) * min(compute_s))
        self._behind_s = [max(end - front, 0.0) for end in ends]

    def seconds(self, island: int, tokens: int) -> float:
        return tokens * (self._token_s[island] or self._usual_token_s)

    def share(
        self, rows: Sequence[int], costs: Sequence[int], among: Sequence[int] | None = None, feed_all: bool = False
    ) -> list[list[int]]:
        """Each row goes to the island that would finish it first. With `feed_all`, none goes without if that can be."""
        return self._share_at(self._expected(), rows, costs, among, feed_all)

    def share_if_worth(self, rows: Sequence[int], costs: Sequence[int], gain: float, feed_all: bool) -> list[list[int]]:
        """Equal shares, unless that would make the step longer by this fraction. Equal machines then repeat a run.

        Speeds waver, and a slow island that is late idles more than a fast one does. So where every step waits for all,
        which is without `feed_all`, the shares are those that would have ended the recent steps soonest.
        """
        cost_of = dict(zip(rows, costs, strict=True))
        expected = self._expected()
        spells = [expected]
        for recent in () if feed_all else self._recent:
            # A time that is far from the usual was a stall, or came before a change of speed.
            spells.append([s if e / _DROP < s < e * _DROP else e for s, e in zip(recent, expected, strict=True)])

        def seconds(parts: list[list[int]]) -> float:
            tokens = [sum(map(cost_of.__getitem__, part)) for part in parts]
            return fmean(max(map(mul, tokens, spell)) for spell in spells)

        equal = share(rows, costs, len(expected))
        paced = min((self._share_at(spell, rows, costs, None, feed_all) for spell in spells), key=seconds)
        is_worth = seconds(equal) - seconds(paced) > max(gain * seconds(paced), _NOISE_S)
        return paced if any(self._token_s) and is_worth else equal

    def _expected(self) -> list[float]:
        usual_s = self._usual_token_s
        return [seconds or usual_s for seconds in self._token_s]

    def _share_at(
        self,
        token_s: list[float],
        rows: Sequence[int],
        costs: Sequence[int],
        among: Sequence[int] | None,
        feed_all: bool,
    ) -> list[list[int]]:
        parts: list[list[int]] = [[] for _ in token_s]
        among = among or range(len(parts))
        ends = [_CATCH_UP * behind for behind in self._behind_s]
        idle = set(among)
        cost_before = None
        queue = list[tuple[float, int]]()
        for done, (cost, row) in enumerate(sorted(zip(costs, rows, strict=True), reverse=True)):
            if (scarce := feed_all and len(rows) - done <= len(idle)) or cost != cost_before:
                queue = [(ends[index] + cost * token_s[index], index) for index in (idle if scarce else among)]
                heapq.heapify(queue)
            (ends_at, taker), cost_before = queue[0], cost
            heapq.heapreplace(queue, (ends_at + cost * token_s[taker], taker))
            ends[taker] = ends_at
            parts[taker].append(row)
            idle.discard(taker)
        return parts

    @property
    def _usual_token_s(self) -> float:
        return max((seconds for seconds in self._token_s if seconds), default=1.0)
