"""95% confidence intervals of metrics, over prompts."""

from collections.abc import Callable

import numpy as np

from atoll.scoring.metrics import Metric

_RESAMPLES = 2000
_MIN_BOOTSTRAP_PROMPTS = 10
"""With fewer, a bootstrap's interval is far too narrow."""
_DIRICHLET_DRAWS = 200_000
_PERCENTILES = (2.5, 97.5)

Interval = tuple[float, float]


def interval_of_value(metric: Metric, statistics: np.ndarray) -> Interval | None:
    """`statistics` has a row for each prompt. None if they allow no interval."""
    if metric.is_pass_or_fail(statistics):
        return _bounded_mean_interval(statistics[:, 0], outcomes=(0, 1))
    return _bootstrap_interval(len(statistics), lambda counts: metric.value(counts @ statistics))


def interval_of_change(metric: Metric, before: np.ndarray, after: np.ndarray) -> Interval | None:
    """Of `after` minus `before`. It is paired: both have the same prompts, in one order."""
    if metric.is_pass_or_fail(before) and metric.is_pass_or_fail(after):
        return _bounded_mean_interval(after[:, 0] - before[:, 0], outcomes=(-1, 0, 1))
    return _bootstrap_interval(len(before), lambda counts: metric.value(counts @ after) - metric.value(counts @ before))


def _bounded_mean_interval(values: np.ndarray, outcomes: tuple[int, ...]) -> Interval:
    """Of the mean of values that are among the ascending `outcomes`. For two, it is the Clopper-Pearson interval.

    Each end is that of a Bayesian bootstrap with one more value, the most extreme on its side (Gaffke's bound). So it
    allows for outcomes that no prompt has shown, which resampling cannot.
    """
    random = np.random.default_rng(0)
    ends = []
    for extreme, percentile in zip((outcomes[0], outcomes[-1]), _PERCENTILES, strict=True):
        counts = [np.count_nonzero(values == outcome) + (outcome == extreme) for outcome in outcomes]
        weights = random.gamma(counts, size=(_DIRICHLET_DRAWS, len(outcomes)))
        ends.append(float(np.percentile(weights @ outcomes / weights.sum(1), percentile)))
    return ends[0], ends[1]


def _bootstrap_interval(num_prompts: int, estimate: Callable[[np.ndarray], float]) -> Interval | None:
    """The percentile bootstrap. `estimate` is given how often a resample has drawn each prompt."""
    if num_prompts < _MIN_BOOTSTRAP_PROMPTS:
        return None
    random = np.random.default_rng(0)
    estimates = []
    for _ in range(_RESAMPLES):
        drawn = random.integers(num_prompts, size=num_prompts)
        estimates.append(estimate(np.bincount(drawn, minlength=num_prompts)))
    low, high = np.percentile(estimates, _PERCENTILES)
    # Prompts that all score alike say nothing about how much others would differ.
    return None if np.isclose(low, high, rtol=1e-9, atol=0) else (float(low), float(high))
