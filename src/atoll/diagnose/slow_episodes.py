"""Tells a lasting slowdown, called an episode, from noise. A sample here is one timing of a step or a transfer."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median, median_low

from atoll.diagnose.entries import StepEntry

_SLOW_TO_OPEN = 4
_HEALTHY_TO_CLOSE = 8
"""So many slow samples open an episode, and so many healthy ones in a row close it."""
_MIN_LOST_S = 0.1
_BLOCK_SAMPLES = 16
_MAX_EPISODES = 64
_BRIEF_SAMPLES = 12
_BRIEF_S = 1.0
_PAUSE_FACTOR = 20
"""A sample that loses so many times more than any other is a pause, and the others are noise."""


class StepObservation:
    """The islands' entries of one step, and who waited for whom in it."""

    def __init__(self, steps: Sequence[StepEntry]) -> None:
        self.steps = steps
        self.step = steps[0].step
        self.size = max(steps[0].islands, len(steps))
        blocked = [step.wait_s + step.transfer_s for step in steps]
        self.min_blocked_s = min(blocked)
        """What the exchange alone took."""
        self.mean_blocked_s = sum(blocked) / len(steps)
        self.last = steps[blocked.index(self.min_blocked_s)].island if len(steps) > 1 else None
        """The island that came last to the exchange, and so waited for nobody."""
        self.waiting_s = sum(blocked) - len(steps) * self.min_blocked_s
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
        if len(self._block) == _BLOCK_SAMPLES:
            self.value = min(self.value, median(self._block))
            self._block = []
            self._is_first = False

    @property
    def estimate(self) -> float:
        """Like `value`, but available while there are still too few samples to trust."""
        return min(self._block) if self._is_first and 0 < len(self._block) < 3 else self.value

    def scale(self, factor: float) -> None:
        self.value *= factor
        self._block = [sample * factor for sample in self._block]


@dataclass
class SlowEpisode:
    """Sums over the slow samples of one episode."""

    first_step: int
    last_step: int = 0
    num_slow: int = 0
    seconds: float = 0.0
    usual_s: float = 0.0
    """What the samples would have taken at the usual speed."""
    amount: float = 0.0
    """The samples' tokens or bytes."""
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


def merge_episodes(episodes: Sequence[SlowEpisode]) -> SlowEpisode:
    merged = SlowEpisode(
        min(episode.first_step for episode in episodes), max(episode.last_step for episode in episodes)
    )
    for episode in episodes:
        merged.num_slow += episode.num_slow
        merged.seconds += episode.seconds
        merged.usual_s += episode.usual_s
        merged.amount += episode.amount
        merged.cost_s += episode.cost_s
        merged.count(**episode.counts)
    return merged


class EpisodeDetector:
    """Keeps a cumulative sum of the time over a limit. The two worst samples do not count, so a pause opens nothing."""

    def __init__(self) -> None:
        self.current: SlowEpisode | None = None
        """The episode since the first slow sample. It is only a suspicion until `is_open`."""
        self.is_open = False
        self._closed: deque[SlowEpisode] = deque(maxlen=_MAX_EPISODES)
        self._excess_s = 0.0
        self._worst_s = [0.0, 0.0]
        self._num_healthy = 0

    @property
    def episodes(self) -> list[SlowEpisode]:
        if self.current and self.is_open:
            return [*self._closed, self.current]
        return list(self._closed)

    def observe(
        self, step: int, seconds: float, usual_s: float, limit_s: float, amount: float, is_unsure: bool = False
    ) -> SlowEpisode | None:
        """Returns the episode that this sample counts for, if it is slow. With `is_unsure`, more time must be lost."""
        # An open episode needs a clearly faster sample to end, so that it does not flicker at the limit.
        healthy_s = math.sqrt(usual_s * limit_s) if self.is_open and limit_s < 2 * usual_s else limit_s
        if seconds <= healthy_s:
            self._observe_healthy(seconds - limit_s)
            return None
        episode = self.current = self.current or SlowEpisode(step)
        episode.last_step = max(step, episode.last_step)
        episode.num_slow += 1
        episode.amount += amount
        episode.seconds += seconds
        episode.usual_s += usual_s
        self._num_healthy = 0
        self._excess_s = self._excess_s + seconds - limit_s
        self._worst_s = sorted([*self._worst_s, seconds - limit_s])[1:]
        if episode.num_slow >= _SLOW_TO_OPEN and self._excess_s > sum(self._worst_s):
            lost_s = episode.seconds - episode.usual_s - sum(self._worst_s)
            self.is_open |= lost_s > (_BRIEF_S if is_unsure else _MIN_LOST_S)
        return episode

    def _observe_healthy(self, excess_s: float) -> None:
        if not self.current:
            return
        self._excess_s += excess_s
        self._num_healthy += 1
        if self.current.num_slow < _SLOW_TO_OPEN and self.current.counts.pop("idle", 0):
            self._num_healthy = _HEALTHY_TO_CLOSE
        if self._num_healthy >= _HEALTHY_TO_CLOSE or (self._excess_s <= 0 and not self.is_open):
            self.close()

    def idle(self, step: int) -> SlowEpisode | None:
        """Takes a step in which the island was too slow to be given work. Two slow samples are then enough."""
        episode = self.current
        if not episode or self._num_healthy:
            return None
        second_s, worst_s = self._worst_s
        is_one_pause = worst_s > max(_BRIEF_S, _PAUSE_FACTOR * second_s)
        if episode.num_slow > 1 and second_s > episode.usual_s / episode.num_slow and not is_one_pause:
            self.is_open = True
        if not self.is_open:
            return None
        episode.last_step = max(step, episode.last_step)
        episode.count(idle=1)
        return episode

    def close(self) -> None:
        """Ends the current episode. A brief one is forgotten, since any shared machine has those."""
        episode = self.current
        if episode and self.is_open and not episode.is_brief:
            if len(self._closed) == _MAX_EPISODES:
                self._closed.appendleft(merge_episodes([self._closed.popleft(), self._closed.popleft()]))
            self._closed.append(episode)
        self.current = None
        self.is_open = False
        self._excess_s = 0.0
        self._worst_s = [0.0, 0.0]
        self._num_healthy = 0
