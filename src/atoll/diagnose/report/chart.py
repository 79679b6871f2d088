"""Charts over the run's steps. Positions are percentages, so a chart takes any width and its text keeps its size."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from atoll.diagnose.analysis import headline
from atoll.diagnose.entries import Finding
from atoll.diagnose.report.markup import Markup, tag

NUM_COLUMNS = 240
Point = tuple[int, float | None, float]
"""A step, a value or None if it was not finite, and its weight in a mean."""


@dataclass(frozen=True)
class Axis:
    first: int
    last: int
    findings: Sequence[Finding]

    def at(self, step: float) -> float:
        share = (step - self.first) / (self.last - self.first) if self.last > self.first else step - self.first + 0.5
        return 100 * min(max(share, 0.0), 1.0)

    def column(self, step: int) -> int:
        return (step - self.first) * NUM_COLUMNS // (self.last - self.first + 1)

    def closer(self, steps: Sequence[int]) -> "Axis":
        """On these steps alone, if they are a small part of the run, as the recording of a long one is."""
        is_small = steps and 4 * (self.last - min(steps)) < self.last - self.first
        return replace(self, first=min(steps)) if is_small else self

    def box(self, first: int, last: int, *children: str, **attributes: str | float) -> Markup:
        """Over these steps, and wide enough to be seen."""
        width = max(self.at(last + 0.5) - self.at(first - 0.5), 0.5)
        x = min(self.at(first - 0.5), 100 - width)
        return tag("rect", *children, x=percent(x), width=percent(width), **attributes)

    def frame(self, label: str, height: int, *children: str) -> Markup:
        """With the findings shaded and the steps labelled."""
        marks = []
        numbered = set[int]()
        for number, finding in enumerate(self.findings, 1):
            first = finding.first_step
            last = finding.last_step
            if last < self.first - 1 or first > self.last + 1:
                continue
            marks.append(self.box(first, last, tag("title", headline(finding)), height="100%", class_="band"))
            # Numbers that would cover each other move to the right.
            x = min(self.at(first - 0.5), 98)
            while (slot := round(x / 4)) in numbered:
                x += 4
            numbered.add(slot)
            if x <= 100:
                marks.append(tag("text", str(number), x=percent(x), y=-5, class_="number"))
        for step in _ticks(self.first, self.last, 1, 6 if self.last < 10_000 else 4):
            if self.first <= step <= self.last:
                marks.append(tag("text", _short(step), x=percent(self.at(step)), y="100%", dy=17, class_="x"))
        marks.append(tag("text", "step", x=-14, y="100%", dy=17, class_="y"))
        svg = tag("svg", *marks, *children, width="100%", height=height, role="img", aria_label=label)
        return tag("div", svg, class_="chart")


@dataclass(frozen=True)
class Series:
    points: Iterable[Point]
    style: str = "c0"
    dotted: bool = False


@dataclass(frozen=True)
class _Column:
    step: float
    mean: float
    low: float
    high: float


def plot(
    axis: Axis,
    label: str,
    series: Sequence[Series],
    spell: Callable[[float], str] = "{:.4g}".format,
    covering: Sequence[float] = (),
    height: int = 150,
    least_tick: float = 0.0,
) -> Markup:
    """Where steps share a column, the line is their mean and the shade around it their range."""
    gaps: dict[int, int] = {}
    thinned = [list(_thin(axis, one.points, gaps)) for one in series]
    values = [*covering, *(value for columns in thinned for c in columns for value in (c.low, c.high))] or [0.0]
    ticks = _ticks(min(values), max(values), least_tick)

    def y(value: float) -> float:
        return 100 * (ticks[-1] - value) / (ticks[-1] - ticks[0])

    def path(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{axis.at(step):.2f},{y(value):.1f}" for step, value in pairs)

    marks = []
    lines = []
    for tick in ticks:
        marks.append(tag("line", x2="100%", y1=percent(y(tick)), y2=percent(y(tick)), class_="grid"))
        marks.append(tag("text", spell(tick), x=-7, y=percent(y(tick)), dy=4, class_="y"))
    for one, columns in zip(series, thinned, strict=True):
        if one.dotted or len(columns) == 1:
            for c in columns:
                title = tag("title", f"Step {c.step:,.0f}: {spell(c.mean)}")
                place = {"cx": percent(axis.at(c.step)), "cy": percent(y(c.mean))}
                marks.append(tag("circle", title, r=3, class_=one.style, **place))
            continue
        if any(c.low < c.high for c in columns):
            outline = path([*((c.step, c.low) for c in columns), *((c.step, c.high) for c in columns[::-1])])
            lines.append(tag("polygon", points=outline, class_=one.style))
        lines.append(tag("polyline", points=path((c.step, c.mean) for c in columns), class_=one.style))
    for step in gaps.values():
        title = tag("title", f"Not finite at step {step:,}")
        marks.append(tag("text", "\N{MULTIPLICATION SIGN}", title, x=percent(axis.at(step)), y=12, class_="x bad"))
    stretched = tag("svg", *lines, viewBox="0 0 100 100", preserveAspectRatio="none")
    return axis.frame(label, height, *marks, stretched)


def percent(value: float) -> str:
    return f"{value:.2f}%"


def _thin(axis: Axis, points: Iterable[Point], gaps: dict[int, int]) -> Iterator[_Column]:
    for column, together in groupby(sorted(points, key=lambda point: point[0]), lambda point: axis.column(point[0])):
        finite = []
        for step, value, weight in together:
            if value is None:
                gaps.setdefault(column, step)
            elif weight:
                finite.append((step, value, weight))
        if finite:
            steps, values, weights = zip(*finite, strict=True)
            whole = sum(weights)
            mean = sum(value * (weight / whole) for value, weight in zip(values, weights, strict=True))
            yield _Column((steps[0] + steps[-1]) / 2, mean, min(values), max(values))


def _ticks(low: float, high: float, least: float, num_gaps: int = 4) -> list[float]:
    """Round values, from at most `low` to at least `high`."""
    rough = max((high - low) / num_gaps, least or abs(high) * 1e-3, 1e-9)
    power = 10.0 ** math.floor(math.log10(rough))
    factors = (1, 2, 5, 10) if least else (1, 2, 2.5, 5, 10)
    gap = next(factor * power for factor in factors if factor * power >= rough * 0.999)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap - 1e-9), first + 1) + 1)]


def _short(step: float) -> str:
    for factor, suffix in ((1e6, "M"), (1e3, "k")):
        if step >= 10_000 and step >= factor and not step % (factor / 10):
            return f"{step / factor:g}{suffix}"
    return f"{step:,.0f}"
