"""Puts the islands' accounts of a step together, as they come in any order. No I/O and no clock."""

from atoll.diagnose.entries import StepEntry

_PATIENCE_S = 1.5
"""More than the time between an island's bulletins."""


class StepGatherer:
    def __init__(self) -> None:
        self._open: dict[tuple[str, int], tuple[float, dict[str, StepEntry]]] = {}
        self._last = "", 0

    def add(self, step: StepEntry, now: float) -> None:
        self._open.setdefault((step.epoch, step.step), (now, {}))[1][step.island] = step

    def take(self, now: float) -> list[list[StepEntry]]:
        """The steps that are whole, or have waited long enough for an island that has stalled or died."""
        taken = []
        for key in sorted(self._open):
            since, steps = self._open[key]
            some = next(iter(steps.values()))
            # The others' accounts of a step that has been taken before will not come again.
            if key > self._last and len(steps) < some.islands and now - since < _PATIENCE_S + 2 * some.seconds:
                break
            self._last = max(self._last, key)
            taken.append(list(self._open.pop(key)[1].values()))
        return taken
