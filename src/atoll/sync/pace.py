"""Sharing a step's rows so that islands which step on their own stay level. No I/O and no clock.

A late merge lets one island fall behind by about a step before the others wait. Moving rows away from it in time keeps
a passing slowness, such as another program on its machine, from ever reaching them.
"""

from collections.abc import Sequence

# News of an island's speed is a step or two old, so making up for all of its lag at once would overshoot.
_MEMORY, _CATCH_UP = 0.3, 0.3


class Pace:
    """Every island feeds this the same reports, so all share the rows in the same way."""

    def __init__(self, num_islands: int) -> None:
        self._token_s: list[float | None] = [None] * num_islands
        self._behind_s = [0.0] * num_islands

    def observe(self, compute_s: Sequence[float], tokens: Sequence[float], delay: int) -> None:
        """One step's figures, for each island."""
        for index, (seconds, count, before) in enumerate(zip(compute_s, tokens, self._token_s, strict=True)):
            if count:
                self._token_s[index] = _MEMORY * (before or seconds / count) + (1 - _MEMORY) * seconds / count
        ends = [behind + seconds for behind, seconds in zip(self._behind_s, compute_s, strict=True)]
        # An island further ahead than the delay allows has waited.
        front = max(min(ends), max(ends) - delay * min(compute_s))
        self._behind_s = [max(end - front, 0.0) for end in ends]

    def share(self, rows: Sequence[int], costs: Sequence[int]) -> list[list[int]]:
        """Each row goes to the island that would finish it first, but none goes without while there are enough."""
        usual_s = max((seconds for seconds in self._token_s if seconds), default=1.0)
        token_s = [seconds or usual_s for seconds in self._token_s]
        ends = [_CATCH_UP * behind for behind in self._behind_s]
        parts: list[list[int]] = [[] for _ in ends]
        for done, (cost, row) in enumerate(sorted(zip(costs, rows, strict=True), reverse=True)):
            idle = [index for index, part in enumerate(parts) if not part]
            among = idle if len(rows) - done <= len(idle) else range(len(parts))
            ends_at, taker = min((ends[index] + cost * token_s[index], index) for index in among)
            ends[taker] = ends_at
            parts[taker].append(row)
        return parts
