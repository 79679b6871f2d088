"""The geometry of charts over the run's steps.

Positions are percentages, so a chart takes any width and its text keeps its size.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from atoll.diagnose.analysis import headline
from atoll.diagnose.entries import Finding

NUM_COLUMNS = 240
"""A chart's horizontal resolution. Steps that share a column are drawn as their mean and range."""
_NUMBER_WIDTH = 4
"""The percentage of the width that a finding's number needs."""


class Point(NamedTuple):
    step: int
    value: float | None
    """None if it was not finite."""
    weight: float = 1.0


class Box(NamedTuple):
    x: float
    width: float


class Band(NamedTuple):
    """The shading over the steps of a finding."""

    box: Box
    title: str
    number: int
    number_x: float


class Tick(NamedTuple):
    position: float
    label: str


@dataclass(frozen=True)
class Axis:
    """The horizontal axis, from step `first` to step `last`."""

    first: int
    last: int
    findings: Sequence[Finding]

    def position(self, step: float) -> float:
        offset = step - self.first
        share = offset / (self.last - self.first) if self.last > self.first else offset + 0.5
        return 100 * min(max(share, 0.0), 1.0)

    def column(self, step: int) -> int:
        return (step - self.first) * NUM_COLUMNS // (self.last - self.first + 1)

    def zoomed_to(self, steps: Sequence[int]) -> "Axis":
        """The axis of these steps alone if they are a small part of the run, as the recording of a long run is."""
        is_small = steps and 4 * (self.last - min(steps)) < self.last - self.first
        return replace(self, first=min(steps)) if is_small else self

    def box(self, first: int, last: int) -> Box:
        """A box over these steps that is wide enough to be seen."""
        width = max(self.position(last + 0.5) - self.position(first - 0.5), 0.5)
        return Box(min(self.position(first - 0.5), 100 - width), width)

    def bands(self) -> Iterator[Band]:
        taken_slots = set[int]()
        for number, finding in enumerate(self.findings, 1):
            if finding.last_step < self.first - 1 or finding.first_step > self.last + 1:
                continue
            # Numbers that would cover each other move to the right.
            x = min(self.position(finding.first_step - 0.5), 98)
            while round(x / _NUMBER_WIDTH) in taken_slots:
                x += _NUMBER_WIDTH
            taken_slots.add(round(x / _NUMBER_WIDTH))
            yield Band(self.box(finding.first_step, finding.last_step), headline(finding), number, x)

    def ticks(self) -> list[Tick]:
        steps = _round_values(self.first, self.last, min_gap=1, num_gaps=6 if self.last < 10_000 else 4)
        return [Tick(self.position(step), _step_label(step)) for step in steps if self.first <= step <= self.last]


@dataclass(frozen=True)
class Series:
    points: Iterable[Point]
    css_class: str = "c0"
    dotted: bool = False


class Dot(NamedTuple):
    x: float
    y: float
    css_class: str
    step: float
    value: str


class Polyline(NamedTuple):
    points: str
    range_outline: str
    """The polygon around the columns' lowest and highest values, or empty if they never differ."""
    css_class: str


@dataclass(frozen=True)
class Chart:
    axis: Axis
    ticks: list[Tick]
    non_finite_steps: list[int]
    dots: list[Dot] = field(default_factory=list)
    lines: list[Polyline] = field(default_factory=list)


class _Column(NamedTuple):
    step: float
    mean: float
    low: float
    high: float


def plot(
    axis: Axis,
    all_series: Sequence[Series],
    value_format: str = "{:.4g}",
    include: Sequence[float] = (),
    min_tick_gap: float = 0.0,
) -> Chart:
    """The vertical axis covers the series' values and those in `include`."""
    non_finite_steps: dict[int, int] = {}
    all_columns = [list(_columns(axis, series.points, non_finite_steps)) for series in all_series]
    values = list(include)
    for columns in all_columns:
        for column in columns:
            values += [column.low, column.high]
    tick_values = _round_values(min(values, default=0.0), max(values, default=0.0), min_tick_gap)

    def y(value: float) -> float:
        return 100 * (tick_values[-1] - value) / (tick_values[-1] - tick_values[0])

    def svg_points(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{axis.position(step):.2f},{y(value):.1f}" for step, value in pairs)

    ticks = [Tick(y(value), value_format.format(value)) for value in tick_values]
    chart = Chart(axis, ticks, list(non_finite_steps.values()))
    for series, columns in zip(all_series, all_columns, strict=True):
        means = [(column.step, column.mean) for column in columns]
        if series.dotted or len(columns) == 1:
            for step, mean in means:
                chart.dots.append(Dot(axis.position(step), y(mean), series.css_class, step, value_format.format(mean)))
            continue
        outline = ""
        if any(column.low < column.high for column in columns):
            lows = [(column.step, column.low) for column in columns]
            highs = [(column.step, column.high) for column in reversed(columns)]
            outline = svg_points(lows + highs)
        chart.lines.append(Polyline(svg_points(means), outline, series.css_class))
    return chart


def _columns(axis: Axis, points: Iterable[Point], non_finite_steps: dict[int, int]) -> Iterator[_Column]:
    """Also adds each column's first step without a finite value to `non_finite_steps`."""
    in_order = sorted(points, key=lambda point: point.step)
    for column, in_column in groupby(in_order, lambda point: axis.column(point.step)):
        finite = []
        for step, value, weight in in_column:
            if value is None:
                non_finite_steps.setdefault(column, step)
            elif weight:
                finite.append((step, value, weight))
        if finite:
            steps, values, weights = zip(*finite, strict=True)
            total = sum(weights)
            mean = sum(value * (weight / total) for value, weight in zip(values, weights, strict=True))
            yield _Column((steps[0] + steps[-1]) / 2, mean, min(values), max(values))


def _round_values(low: float, high: float, min_gap: float, num_gaps: int = 4) -> list[float]:
    """Evenly spaced round values, from at most `low` to at least `high`."""
    rough_gap = max((high - low) / num_gaps, min_gap or abs(high) * 1e-3, 1e-9)
    power = 10.0 ** math.floor(math.log10(rough_gap))
    factors = (1, 2, 5, 10) if min_gap else (1, 2, 2.5, 5, 10)
    gap = next(factor * power for factor in factors if factor * power >= rough_gap * 0.999)
    first = math.floor(low / gap)
    last = max(math.ceil(high / gap - 1e-9), first + 1)
    return [index * gap for index in range(first, last + 1)]


def _step_label(step: float) -> str:
    for factor, suffix in ((1e6, "M"), (1e3, "k")):
        if step >= 10_000 and step >= factor and not step % (factor / 10):
            return f"{step / factor:g}{suffix}"
    return f"{step:,.0f}"
