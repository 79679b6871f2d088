"""Telling a lasting slowness from noise. No I/O and no clock."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median, median_low

from atoll.diagnose.entries import StepEntry

NUM_SLOW, NUM_WELL = 4, 8
"""So many slow samples open a spell, and so many good ones running close it."""
_MIN_LOST_S = 0.1
_BLOCK = 16
_MAX_SPELLS = 64
_BRIEF_SAMPLES = 12
_BRIEF_S = 1.0


class StepObservation:
    """The islands' accounts of one step."""

    def __init__(self, steps: Sequence[StepEntry]) -> None:
        self.steps = steps
        self.step = steps[0].step
        self.size = max(steps[0].islands, len(steps))
        blocked = [step.wait_s + step.transfer_s for step in steps]
        self.least_blocked_s, self.mean_blocked_s = min(blocked), sum(blocked) / len(steps)
        """The first is what the exchange alone took."""
        self.last = steps[blocked.index(self.least_blocked_s)].island if len(steps) > 1 else None
        """Where the chain of waits ends: at the island that waited for nobody."""
        self.waiting_s = sum(blocked) - len(steps) * self.least_blocked_s
        """The others' waits for that island, summed."""
        self.seconds = median_low([step.seconds for step in steps])


class Baseline:
    """The lowest median of a block of samples, so that it neither follows a slow decline nor one lucky sample."""

    def __init__(self) -> None:
        self.value = math.inf
        self._block: list[float] = []
        self._is_first = True

    def add(self, sample: float) -> None:
        self._block.append(sample)
        if self._is_first and len(self._block) > 2:
            self.value = median(self._block)
        if len(self._block) == _BLOCK:
            self.value = min(self.value, median(self._block))
            self._block = []
            self._is_first = False

    @property
    def guess(self) -> float:
        """Also while there are too few samples to trust."""
        return min(self._block) if self._is_first and 0 < len(self._block) < 3 else self.value

    def scale(self, factor: float) -> None:
        self.value, self._block = self.value * factor, [sample * factor for sample in self._block]


@dataclass
class SlowEpisode:
    first_step: int
    last_step: int = 0
    num_slow: int = 0
    seconds: float = 0.0
    usual_s: float = 0.0
    """What the samples took, and would have taken."""
    amount: float = 0.0
    """Their tokens or bytes."""
    cost_s: float = 0.0
    counts: dict[str, float] = field(default_factory=dict)
    """Further sums, for the evidence."""

    @property
    def is_brief(self) -> bool:
        is_long = self.num_slow >= _BRIEF_SAMPLES or self.seconds - self.usual_s >= _BRIEF_S
        return not (is_long or self.counts.get("confirmed") or self.counts.get("idle"))

    def count(self, **values: float) -> None:
        for name, value in values.items():
            self.counts[name] = self.counts.get(name, 0.0) + value


def total(spells: Sequence[SlowEpisode]) -> SlowEpisode:
    whole = SlowEpisode(min(spell.first_step for spell in spells), max(spell.last_step for spell in spells))
    for spell in spells:
        whole.num_slow += spell.num_slow
        whole.seconds, whole.usual_s = whole.seconds + spell.seconds, whole.usual_s + spell.usual_s
        whole.amount, whole.cost_s = whole.amount + spell.amount, whole.cost_s + spell.cost_s
        whole.count(**spell.counts)
    return whole


class EpisodeDetector:
    """A cumulative sum of the time over a limit. The two worst samples do not count, so a pause opens nothing."""

    def __init__(self) -> None:
        self.current: SlowEpisode | None = None
        """From the first slow sample. It is only a suspicion until `is_open`."""
        self.is_open = False
        self._closed: deque[SlowEpisode] = deque(maxlen=_MAX_SPELLS)
        self._excess_s = 0.0
        self._worst_s = [0.0, 0.0]
        self._num_well = 0

    @property
    def spells(self) -> list[SlowEpisode]:
        return [*self._closed, *([self.current] if self.current and self.is_open else [])]

    def observe(
        self, step: int, seconds: float, usual_s: float, limit_s: float, amount: float, is_unsure: bool = False
    ) -> SlowEpisode | None:
        """Returns the spell that this sample counts for, if it is slow. Where one `is_unsure`, more must be lost."""
        if seconds <= (math.sqrt(usual_s * limit_s) if self.is_open and limit_s < 2 * usual_s else limit_s):
            if self.current:
                self._excess_s += seconds - limit_s
                self._num_well += 1
                if self.current.num_slow < NUM_SLOW and self.current.counts.pop("idle", 0):
                    self._num_well = NUM_WELL
                if self._num_well >= NUM_WELL or (self._excess_s <= 0 and not self.is_open):
                    self.close()
            return None
        spell = self.current = self.current or SlowEpisode(step)
        spell.last_step, spell.num_slow, spell.amount = (
            max(step, spell.last_step),
            spell.num_slow + 1,
            spell.amount + amount,
        )
        spell.seconds, spell.usual_s, self._num_well = spell.seconds + seconds, spell.usual_s + usual_s, 0
        self._excess_s, self._worst_s = (
            self._excess_s + seconds - limit_s,
            sorted([*self._worst_s, seconds - limit_s])[1:],
        )
        if spell.num_slow >= NUM_SLOW and self._excess_s > sum(self._worst_s):
            self.is_open |= spell.seconds - spell.usual_s - sum(self._worst_s) > (
                _BRIEF_S if is_unsure else _MIN_LOST_S
            )
        return spell

    def idle(self, step: int) -> SlowEpisode | None:
        """There is no sample, since the last ones were so slow that the island gets no rows. Two are then enough."""
        if not (spell := self.current) or self._num_well:
            return None
        self.is_open |= spell.num_slow > 1 and self._worst_s[0] > spell.usual_s / spell.num_slow
        if not self.is_open:
            return None
        spell.last_step = max(step, spell.last_step)
        spell.count(idle=1)
        return spell

    def close(self) -> None:
        """A spell that was over in a moment is forgotten: any shared machine has those."""
        if (spell := self.current) and self.is_open and not spell.is_brief:
            if len(self._closed) == _MAX_SPELLS:
                self._closed.appendleft(total([self._closed.popleft(), self._closed.popleft()]))
            self._closed.append(spell)
        self.current = None
        self.is_open = False
        self._excess_s = 0.0
        self._worst_s = [0.0, 0.0]
        self._num_well = 0
