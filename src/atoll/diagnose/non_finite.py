"""Whose gradient was NaN or infinite. No I/O and no clock."""

from collections.abc import Iterator

from atoll.diagnose.entries import Finding
from atoll.diagnose.slow_episodes import SlowEpisode, StepObservation

_ECHO_STEPS = 100
"""Within so many steps of one island's bad numbers, those of all follow from them."""


class NonFiniteAnalysis:
    def __init__(self) -> None:
        self._spells: dict[str | None, SlowEpisode] = {}
        self._step = 0
        self._size = 1
        self.num_skipped = 0

    def observe(self, round_: StepObservation) -> None:
        self._step = max(self._step, round_.step)
        if not (skipped := [step for step in round_.steps if step.skipped]):
            return
        self._size, self.num_skipped = round_.size, self.num_skipped + 1
        culprits: list[str | None] = [step.island for step in skipped if step.spoiled or round_.size == 1]
        if len(culprits) == round_.size > 1 or (not culprits and len(round_.steps) == round_.size):
            recent = (name for name, spell in self._spells.items() if round_.step - spell.last_step < _ECHO_STEPS)
            culprits = [next(recent, None)]
        for name in culprits:
            spell = self._spells.setdefault(name, SlowEpisode(round_.step))
            spell.last_step, spell.num_slow = round_.step, spell.num_slow + 1
            spell.cost_s += round_.seconds * len(skipped) / round_.size / len(culprits)

    def findings(self) -> Iterator[Finding]:
        spells = self._spells
        if len(spells.keys() - {None}) >= max(self._size, 2):
            spells = {
                None: SlowEpisode(min(s.first_step for s in spells.values()), max(s.last_step for s in spells.values()))
            }
            spells[None].num_slow = sum(spell.num_slow for spell in self._spells.values())
            spells[None].cost_s = sum(spell.cost_s for spell in self._spells.values())
        for name, spell in spells.items():
            count = f"{spell.num_slow:,} step{'s' * (spell.num_slow > 1)}"
            evidence = f"The gradient was NaN or infinite in {count}, which changed nothing."
            advice = "Try a lower --lr, or --dtype float32."
            if name is not None and self._size > 1:
                evidence = f"Its own gradient was NaN or infinite in {count}, and the other islands' were not."
                advice = "If it recurs there, suspect its device, and run atoll probe. If it moves, lower --lr."
            steps = (spell.first_step, spell.last_step)
            ongoing = spell.last_step == self._step
            yield Finding("bad_numbers", name, *steps, evidence, spell.cost_s, advice, ongoing)
