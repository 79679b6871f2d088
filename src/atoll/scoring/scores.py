"""From completions and their statistics to the figures that a run or `eval` reports."""

from collections.abc import Mapping, Sequence

import numpy as np

from atoll.scoring.metrics import Metric
from atoll.scoring.prompts import EvalPrompt
from atoll.scoring.responses import Response
from atoll.scoring.stored import Completion

_MANY_CUT = 0.1

Statistics = Mapping[str, np.ndarray]
"""By a metric's name, a row for each prompt. A metric that could not be computed is left out."""


def scored_completions(
    prompts: Sequence[EvalPrompt], responses: Sequence[Response], metrics: Sequence[Metric], statistics: Statistics
) -> list[Completion]:
    computed = [metric for metric in metrics if metric.name in statistics]
    return [
        Completion(
            prompt=prompt.text,
            references=prompt.references,
            completion=response.text,
            reasoning=response.reasoning,
            is_cut=response.is_cut,
            scores={metric.name: metric.value(statistics[metric.name][index]) for metric in computed},
        )
        for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True))
    ]


def stored_statistics(metric: Metric, completions: Sequence[Completion]) -> np.ndarray | None:
    """None unless every completion has been scored."""
    rows = list(map(metric.stored_statistics, completions))
    return np.array(rows) if rows and None not in rows else None


def note_on_cut(cut_share: float, max_tokens: int, whose: str = "the completions") -> list[str]:
    if cut_share < _MANY_CUT:
        return []
    return [f"{cut_share:.0%} of {whose} were cut at {max_tokens:,} tokens. --metric-tokens raises that limit."]
