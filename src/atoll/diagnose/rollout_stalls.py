"""Finds what keeps an RL trainer waiting for its rollouts, step after step."""

from collections.abc import Iterator
from dataclasses import dataclass

from atoll.diagnose.entries import Finding, RolloutStall
from atoll.diagnose.slow_episodes import StepObservation

_MIN_STEPS = 3
_GAP_STEPS = 4
_ADVICE = {
    "slow_link": "Check its line. A higher --staleness hides the transfer, and --lora or --weight-coding shrinks it.",
    "slow_compute": "Check what else uses its machine. A lower --max-running there gives it fewer groups at once.",
    "slow_data": "Make those functions faster. A higher --staleness lets them run while the trainer works.",
}


@dataclass
class _StallEpisode:
    first_step: int
    last: RolloutStall
    num_steps: int = 0
    seconds: float = 0.0


class RolloutStallAnalysis:
    def __init__(self) -> None:
        self._episodes: dict[tuple[str, str], _StallEpisode] = {}
        self._step = 0

    def add_stall(self, stall: RolloutStall) -> None:
        key = stall.kind, stall.island
        episode = self._episodes.get(key)
        if not episode or (episode.num_steps < _MIN_STEPS and stall.step > episode.last.step + _GAP_STEPS):
            episode = self._episodes[key] = _StallEpisode(stall.step, stall)
        episode.last = stall
        episode.num_steps += 1
        episode.seconds += stall.seconds

    def observe(self, observation: StepObservation) -> None:
        self._step = observation.step

    def findings(self) -> Iterator[Finding]:
        for episode in self._episodes.values():
            if episode.num_steps < _MIN_STEPS:
                continue
            last = episode.last
            waited = f"The trainer waited {episode.seconds:,.1f} s for that, in {episode.num_steps} steps."
            yield Finding(
                kind=last.kind,
                island=last.island,
                first_step=episode.first_step,
                last_step=last.step,
                evidence=f"{last.text} {waited}",
                cost_s=episode.seconds,
                advice=_ADVICE.get(last.kind, ""),
                ongoing=self._step <= last.step + _GAP_STEPS,
            )
