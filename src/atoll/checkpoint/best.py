"""Finds the best evaluated checkpoint from `metrics.jsonl`, which every resumed run and every joiner has."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

Scores = Callable[[], Mapping[int, float]]
"""Gives the score of each evaluated step. Lower is better."""


class _EvalLine(msgspec.Struct):
    step: int
    eval_loss: float | None = None
    eval_reward: float | None = None
    eval_set: str | None = None
    eval_metrics: dict[str, float | None] = {}
    metric_set: str | None = None

    @property
    def score(self) -> float | None:
        """Lower is better."""
        gain = next(iter(self.eval_metrics.values()), self.eval_reward)
        if gain is not None:
            return -gain
        return None if self.eval_metrics else self.eval_loss


def read_scores(metrics: Path) -> dict[int, float]:
    """Each step's held-out loss, or its negated reward or first metric, if finite. Step 0 has no checkpoint.

    If the held-out samples or that metric have changed, only the scores of the latest kind count.
    """
    scores: dict[int, float] = {}
    eval_set = None
    metric: tuple[str | None, ...] = ()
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
            line_metric = (line.metric_set, next(iter(line.eval_metrics), None))
            if eval_set not in (None, line.eval_set) or line_metric != metric:
                scores.clear()
            eval_set = line.eval_set
            metric = line_metric
            score = line.score
            if line.step > 0 and score is not None and math.isfinite(score):
                scores[line.step] = score
    return scores


def score_of(line: Mapping[str, Any]) -> float | None:
    """As `read_scores` has it, of one evaluation's line. An empty line has none."""
    return msgspec.convert(line, _EvalLine).score if line else None


def best_of(steps: Iterable[int], scores: Mapping[int, float]) -> int | None:
    """The step with the lowest score, and of equals the earliest. None if no step has a score."""
    return min(sorted(step for step in steps if step in scores), key=scores.__getitem__, default=None)
