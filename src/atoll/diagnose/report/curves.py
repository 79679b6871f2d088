"""The sections that follow the whole fleet over its steps: loss, goodput and the length of a step."""

import math
from collections.abc import Mapping, Sequence
from statistics import median_low

from atoll.diagnose.entries import StepEntry
from atoll.diagnose.report import units
from atoll.diagnose.report.chart import Axis, Point, Series, plot
from atoll.diagnose.report.logs import MetricsLine
from atoll.diagnose.report.markup import Markup, legend, note, section

UNRECORDED = "No step is recorded."
_NUM_COLOURS = 8


def last_value(curve: Mapping[int, float | None]) -> float:
    """Infinite if it was not finite, or if there is none."""
    value = curve[max(curve)] if curve else None
    return math.inf if value is None else value


def loss(axis: Axis, metrics: MetricsLine) -> Markup:
    names = list({**metrics.losses, **metrics.eval_losses})
    if not names:
        return section("loss", "Loss", note("No loss is logged."))
    best = sorted(names, key=lambda name: last_value(metrics.losses.get(name, {})))[:_NUM_COLOURS]
    series = []
    keys = []
    is_sweep = names != [""]
    for index, name in enumerate(name for name in names if name in best):
        series.append(Series(points_of(metrics.losses.get(name, {})), f"c{index}"))
        series.append(Series(points_of(metrics.eval_losses.get(name, {})), f"c{index if is_sweep else 1}", dotted=True))
        keys.append((f"c{index}", name or "training"))
    if metrics.eval_losses:
        keys.append((f"dot {'other' if is_sweep else 'c1'}", "evaluation"))
    curves = [*metrics.losses.values(), *metrics.eval_losses.values()]
    remarks = note(
        "The runs of a sweep take the steps in turn." * is_sweep,
        f"The {len(best)} of {len(names):,} with the lowest last loss are shown." * (len(best) < len(names)),
        "A cross marks a loss that was not finite." * any(None in curve.values() for curve in curves),
    )
    return section("loss", "Loss", plot(axis, "Loss by step", series), legend(*keys), remarks)


def goodput(axis: Axis, points: Sequence[Point]) -> Markup:
    if not points:
        return section("goodput", "Goodput", note(UNRECORDED))
    chart = plot(axis, "Goodput by step", [Series(points, "compute")], "{:.0%}".format, (0, 1))
    return section("goodput", "Goodput", chart, note("The share of their time in which the islands computed."))


def step_time(axis: Axis, rounds: Sequence[Sequence[StepEntry]]) -> Markup:
    if not rounds:
        return section("pace", "Time for a step", note(UNRECORDED))
    lengths_s = [median_low([step.seconds for step in steps]) for steps in rounds]
    points = [(steps[0].step, seconds, 1.0) for steps, seconds in zip(rounds, lengths_s, strict=True)]
    chart = plot(axis, "Seconds by step", [Series(points)], "{:.4g} s".format, (0,))
    usual = note(f"The median is {units.duration(median_low(lengths_s))}.")
    return section("pace", "Time for a step", chart, usual)


def points_of(curve: Mapping[int, float | None]) -> list[Point]:
    return [(step, value, 1.0) for step, value in curve.items()]
