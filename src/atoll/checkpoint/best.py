"""Which checkpoint evaluated best. It follows from `metrics.jsonl`, which every resume and every joiner has."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec

Scores = Callable[[], Mapping[int, float]]
"""Gives the score of each evaluated step. Lower is better."""


class _Line(msgspec.Struct):
    step: int
    eval_loss: float | None = None
    eval_reward: float | None = None
    eval_set: str | None = None


def read_scores(metrics: Path) -> dict[int, float]:
    """Each step's held-out loss or negated reward, if finite. Step 0 is left out: it has no checkpoint.

    If the held-out rows have changed, only the scores on the latest ones count.
    """
    found: dict[int, float] = {}
    eval_set = None
    if not metrics.exists():
        return found
    with metrics.open("rb") as file:
        for text in file:
            if b'"eval_' not in text:
                continue
            try:
                line = msgspec.json.decode(text, type=_Line)
            except (ValueError, RecursionError):
                continue  # A kill may have cut it short.
            if eval_set not in (None, line.eval_set):
                found.clear()
            eval_set = line.eval_set
            for value, sign in (line.eval_loss, 1), (line.eval_reward, -1):
                if line.step > 0 and value is not None and math.isfinite(value):
                    found[line.step] = sign * value
    return found


def best_of(steps: Iterable[int], scores: Mapping[int, float]) -> int | None:
    """The step with the lowest score, and of equals the earliest. None if no step has a score."""
    return min(sorted(step for step in steps if step in scores), key=scores.__getitem__, default=None)
