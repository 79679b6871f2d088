"""The charts that follow the whole run over its steps: loss, goodput, step time, rewards and expert load.

A function returns None if the run has nothing to draw.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from atoll.diagnose.entries import StepEntry
from atoll.diagnose.report.chart import Axis, Chart, Point, Series, plot
from atoll.diagnose.report.run_summary import MetricHistory

NUM_COLORS = 8
_MAX_LAYERS = 128
_MAX_EXPERTS = 512
_LOAD_LIMITS = {"idle": 0.5, "even": 1.5, "busy": 3}
"""The highest multiple of the mean load that each CSS class stands for. A higher load is "hot"."""
_LOAD_LEGEND = [("idle", "under half"), ("even", "near the mean"), ("busy", "over 1.5 times"), ("hot", "over 3 times")]

Legend = list[tuple[str, str]]
"""Each key is the CSS class that gives a color, and its label."""


class LossChart(NamedTuple):
    chart: Chart
    legend: Legend
    is_sweep: bool
    num_shown: int
    num_runs: int
    has_non_finite: bool


class StepTimeChart(NamedTuple):
    chart: Chart
    median_s: float


class RlCharts(NamedTuple):
    reward: Chart
    legend: Legend
    completion_length: Chart
    staleness: Chart


class ExpertLoadCell(NamedTuple):
    tokens: int
    css_class: str


class ExpertCharts(NamedTuple):
    skew: Chart
    num_experts: int
    layers: dict[int, list[ExpertLoadCell]]
    legend: Legend


def points_of(curve: Mapping[int, float | None]) -> list[Point]:
    return [Point(step, value) for step, value in curve.items()]


def last_value(curve: Mapping[int, float | None]) -> float:
    """The value at the last step. It is infinite if that was not finite, or if the curve is empty."""
    value = curve[max(curve)] if curve else None
    return math.inf if value is None else value


def loss_chart(axis: Axis, metrics: MetricHistory) -> LossChart | None:
    names = list(metrics.losses | metrics.eval_losses)
    if not names:
        return None
    best = sorted(names, key=lambda name: last_value(metrics.losses.get(name, {})))[:NUM_COLORS]
    is_sweep = names != [""]
    series = []
    legend = []
    for index, name in enumerate(name for name in names if name in best):
        color = f"c{index}"
        series.append(Series(points_of(metrics.losses.get(name, {})), color))
        series.append(Series(points_of(metrics.eval_losses.get(name, {})), color if is_sweep else "c1", dotted=True))
        legend.append((color, name or "training"))
    if metrics.eval_losses:
        legend.append(("dot other" if is_sweep else "dot c1", "evaluation"))
    has_non_finite = any(None in curve.values() for curve in [*metrics.losses.values(), *metrics.eval_losses.values()])
    return LossChart(plot(axis, series), legend, is_sweep, len(best), len(names), has_non_finite)


def goodputs(rounds: Sequence[Sequence[StepEntry]], evaluating_s: Mapping[int, float]) -> list[Point]:
    """The share of each step that went to computing, weighted by the step's seconds.

    An evaluation is timed with the step after it, and is left out. An island that stalls in a forward or backward pass
    seems to compute, so no more counts than the step took on most islands.
    """
    points = []
    for entries in rounds:
        step = entries[0].step
        eval_s = evaluating_s.get(step - 1, 0.0)
        total_s = sum(entry.seconds - min(eval_s, entry.other_s) for entry in entries)
        if total_s > 0:
            usual_s = median_low([entry.seconds for entry in entries if entry.tokens] or [total_s])
            compute_s = sum(min(entry.compute_s, usual_s) for entry in entries)
            points.append(Point(step, min(compute_s / total_s, 1.0), weight=total_s / len(entries)))
    return points


def goodput_chart(axis: Axis, points: Sequence[Point]) -> Chart | None:
    return plot(axis, [Series(points, "compute")], "{:.0%}", include=(0, 1)) if points else None


def step_time_chart(axis: Axis, rounds: Sequence[Sequence[StepEntry]]) -> StepTimeChart | None:
    if not rounds:
        return None
    times_s = [median_low([entry.seconds for entry in entries]) for entries in rounds]
    points = [Point(entries[0].step, seconds) for entries, seconds in zip(rounds, times_s, strict=True)]
    return StepTimeChart(plot(axis, [Series(points)], "{:.4g} s", include=(0,)), median_low(times_s))


def rl_charts(axis: Axis, metrics: MetricHistory) -> RlCharts | None:
    if not (metrics.rewards or metrics.eval_rewards):
        return None
    rewards = [Series(points_of(metrics.rewards)), Series(points_of(metrics.eval_rewards), "c1", dotted=True)]
    legend = [("c0", "sampled in training")]
    if metrics.eval_rewards:
        legend.append(("dot c1", "held out, greedy decoding"))
    return RlCharts(
        reward=plot(axis, rewards),
        legend=legend,
        completion_length=plot(axis, [Series(points_of(metrics.completion_tokens))], include=(0,)),
        staleness=plot(axis, [Series(points_of(metrics.staleness))], "{:.3g}", include=(0, 1)),
    )


def expert_charts(axis: Axis, metrics: MetricHistory) -> ExpertCharts | None:
    if not metrics.expert_skews:
        return None
    skew = plot(axis, [Series(points_of(metrics.expert_skews))], "{:.3g}x", include=(1,))
    shown = list(metrics.expert_loads.items())[:_MAX_LAYERS]
    layers = {layer: _load_cells(loads[:_MAX_EXPERTS]) for layer, loads in shown}
    return ExpertCharts(skew, max(map(len, layers.values()), default=0), layers, _LOAD_LEGEND)


def _load_cells(loads: list[int]) -> list[ExpertLoadCell]:
    mean = fmean(loads or [0])
    cells = []
    for load in loads:
        css_class = next((name for name, limit in _LOAD_LIMITS.items() if load <= limit * mean), "hot")
        cells.append(ExpertLoadCell(load, css_class))
    return cells
