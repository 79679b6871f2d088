"""Finds the best evaluated checkpoint from `metrics.jsonl`, which every resumed run and every joiner has."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec

Scores = Callable[[], Mapping[int, float]]
"""Gives the score of each evaluated step. Lower is better."""


class _EvalLine(msgspec.Struct):
    step: int
    eval_loss: float | None = None
    eval_reward: float | None = None
    eval_set: str | None = None


def read_scores(metrics: Path) -> dict[int, float]:
    """Each step's held-out loss or negated reward, if finite. Step 0 is left out: it has no checkpoint.

    If the held-out samples have changed, only the scores on the latest ones count.
    """
    scores: dict[int, float] = {}
    eval_set = None
    if not metrics.exists():
        return scores
    with metrics.open("rb") as file:
        for text in file:
            if b'"eval_' not in text:
                continue
            try:
                line = msgspec.json.decode(text, type=_EvalLine)
            except (ValueError, RecursionError):
                continue  # A kill may have cut it short.
            if eval_set not in (None, line.eval_set):
                scores.clear()
            eval_set = line.eval_set
            for value, sign in (line.eval_loss, 1), (line.eval_reward, -1):
                if line.step > 0 and value is not None and math.isfinite(value):
                    scores[line.step] = sign * value
    return scores


def best_of(steps: Iterable[int], scores: Mapping[int, float]) -> int | None:
    """The step with the lowest score, and of equals the earliest. None if no step has a score."""
    return min(sorted(step for step in steps if step in scores), key=scores.__getitem__, default=None)
