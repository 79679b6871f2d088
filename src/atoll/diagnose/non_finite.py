"""Finds the island whose gradient was NaN or infinite."""

from collections.abc import Iterator

from atoll.diagnose.entries import Finding
from atoll.diagnose.slow_episodes import SlowEpisode, StepObservation, merge_episodes

_ECHO_STEPS = 100
"""If all islands' gradients are not finite within so many steps of one island's, that island is still the cause."""


class NonFiniteAnalysis:
    def __init__(self) -> None:
        self._episodes: dict[str | None, SlowEpisode] = {}
        self._step = 0
        self._size = 1
        self.num_skipped = 0

    def observe(self, observation: StepObservation) -> None:
        self._step = max(self._step, observation.step)
        skipped = [step for step in observation.steps if step.skipped]
        if not skipped:
            return
        self._size = observation.size
        self.num_skipped += 1
        culprits: list[str | None] = [step.island for step in skipped if step.spoiled or observation.size == 1]
        if len(culprits) == observation.size > 1 or (not culprits and len(observation.steps) == observation.size):
            recent = (
                name for name, episode in self._episodes.items() if observation.step - episode.last_step < _ECHO_STEPS
            )
            culprits = [next(recent, None)]
        for name in culprits:
            episode = self._episodes.setdefault(name, SlowEpisode(observation.step))
            episode.last_step = observation.step
            episode.num_slow += 1
            episode.cost_s += observation.seconds * len(skipped) / observation.size / len(culprits)

    def findings(self) -> Iterator[Finding]:
        episodes = self._episodes
        if len(episodes.keys() - {None}) >= max(self._size, 2):
            # Every island has been at fault in turn, so none stands out.
            episodes = {None: merge_episodes(list(episodes.values()))}
        for name, episode in episodes.items():
            count = "1 step" if episode.num_slow == 1 else f"{episode.num_slow:,} steps"
            evidence = f"The gradient was NaN or infinite in {count}, which changed nothing."
            advice = "Try a lower --lr, or --dtype float32."
            if name is not None and self._size > 1:
                evidence = f"Its own gradient was NaN or infinite in {count}, and the other islands' were not."
                advice = "If it recurs there, suspect its device, and run atoll probe. If it moves, lower --lr."
            ongoing = episode.last_step == self._step
            yield Finding(
                "bad_numbers", name, episode.first_step, episode.last_step, evidence, episode.cost_s, advice, ongoing
            )
