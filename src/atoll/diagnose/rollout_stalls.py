"""What keeps a trainer waiting for its answers, step after step. No I/O and no clock."""

from collections.abc import Iterator
from dataclasses import dataclass

from atoll.diagnose.entries import Finding, RolloutStall
from atoll.diagnose.slow_episodes import StepObservation

_LEAST_STEPS = 3
_GAP_STEPS = 4
_ADVICE = {
    "slow_link": "Check its line. A higher --staleness hides the transfer, and --lora or --weight-coding shrinks it.",
    "slow_compute": "Check what else uses its machine. A lower --max-running there gives it fewer groups at once.",
    "slow_data": "Make those functions faster. A higher --staleness lets them run while the trainer works.",
}


@dataclass
class _Spell:
    first_step: int
    last: RolloutStall
    num_steps: int = 0
    seconds: float = 0.0


class RolloutStalls:
    def __init__(self) -> None:
        self._spells: dict[tuple[str, str], _Spell] = {}
        self._step = 0

    def hear(self, holdup: RolloutStall) -> None:
        spell = self._spells.get(key := (holdup.kind, holdup.island))
        if not spell or (spell.num_steps < _LEAST_STEPS and holdup.step > spell.last.step + _GAP_STEPS):
            spell = self._spells[key] = _Spell(holdup.step, holdup)
        spell.last, spell.num_steps, spell.seconds = holdup, spell.num_steps + 1, spell.seconds + holdup.seconds

    def observe(self, round_: StepObservation) -> None:
        self._step = round_.step

    def findings(self) -> Iterator[Finding]:
        for spell in self._spells.values():
            if spell.num_steps >= _LEAST_STEPS:
                last = spell.last
                advice = _ADVICE.get(spell.last.kind, "")
                evidence = (
                    f"{last.text} The trainer waited {spell.seconds:,.1f} s for that, in {spell.num_steps} steps."
                )
                ongoing = self._step <= last.step + _GAP_STEPS
                yield Finding(
                    last.kind, last.island, spell.first_step, last.step, evidence, spell.seconds, advice, ongoing
                )
