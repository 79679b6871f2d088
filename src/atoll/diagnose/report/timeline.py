"""One time axis for islands whose clocks differ. It rests on durations and shared steps, never on a time of day."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from statistics import median_low

from atoll.diagnose.entries import StepEntry

_BLOCK = 64
"""Tracks are aligned anew after so many steps, since clocks also run at different rates."""
Placed = list[tuple[StepEntry, int]]
"""The accounts of one step, each with its start in microseconds."""


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def lay_out(rounds: Sequence[Sequence[StepEntry]]) -> Iterator[Placed]:
    """An island's steps never overlap. Tracks are shifted so that shared steps usually end together.

    Aligning every step would count a delay twice where one island falls behind and then catches up.
    """
    free_at: dict[str, int] = {}
    before: set[str] = set()
    for block in _blocks(rounds):
        tracks: dict[str, list[StepEntry]] = {step.island: [] for step in block[0]}
        for steps in block:
            for step in steps:
                tracks[step.island].append(step)
        edges = {name: [0, *accumulate(microseconds(step.seconds) for step in own)] for name, own in tracks.items()}
        ends = next(iter(edges.values()))[1:]
        shifts = {name: median_low([a - b for a, b in zip(ends, own[1:], strict=True)]) for name, own in edges.items()}
        floor = 0 if before & tracks.keys() else max(free_at.values(), default=0)
        base = max(max(free_at.get(name, 0), floor) - shift for name, shift in shifts.items())
        for index in range(len(block)):
            yield [(own[index], base + shifts[name] + edges[name][index]) for name, own in tracks.items()]
        free_at |= {name: base + shifts[name] + edges[name][-1] for name in tracks}
        before = set(tracks)


def _blocks(rounds: Sequence[Sequence[StepEntry]]) -> Iterator[list[Sequence[StepEntry]]]:
    for _, block in groupby(rounds, lambda s: (s[0].epoch, s[0].step // _BLOCK, {step.island for step in s})):
        yield list(block)
