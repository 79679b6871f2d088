"""95% confidence intervals of metrics, by the percentile bootstrap over prompts."""

from collections.abc import Callable

import numpy as np

from atoll.scoring.metrics import Metric

_RESAMPLES = 2000
_PERCENTILES = (2.5, 97.5)

Interval = tuple[float, float]


def interval_of_value(metric: Metric, statistics: np.ndarray) -> Interval | None:
    """`statistics` has a row for each prompt. One prompt gives no interval."""
    return _interval(len(statistics), lambda counts: metric.value(counts @ statistics))


def interval_of_change(metric: Metric, before: np.ndarray, after: np.ndarray) -> Interval | None:
    """Of `after` minus `before`. It is paired: each resample takes the same prompts of both."""
    return _interval(len(before), lambda counts: metric.value(counts @ after) - metric.value(counts @ before))


def _interval(num_prompts: int, estimate: Callable[[np.ndarray], float]) -> Interval | None:
    """`estimate` is given how often a resample has drawn each prompt."""
    if num_prompts < 2:
        return None
    random = np.random.default_rng(0)
    estimates = []
    for _ in range(_RESAMPLES):
        drawn = random.integers(num_prompts, size=num_prompts)
        estimates.append(estimate(np.bincount(drawn, minlength=num_prompts)))
    low, high = np.percentile(estimates, _PERCENTILES)
    return float(low), float(high)
