"""The section on a mixture of experts: how uneven its load is, and each expert's."""

from statistics import fmean

from atoll.diagnose.report.chart import Axis, Series, plot
from atoll.diagnose.report.logs import MetricsLine
from atoll.diagnose.report.markup import Markup, legend, note, section, tag

_MAX_LAYERS = 128
_MAX_EXPERTS = 512
_MAX_LABELLED = 8
_SHADES = ((0.5, "idle", "under half"), (1.5, "even", "near the mean"), (3, "busy", "over 1.5 times"))
_HOT = "hot", "over 3 times"


def experts(axis: Axis, metrics: MetricsLine) -> Markup | None:
    if not metrics.expert_skews:
        return None
    points = [(step, skew, 1.0) for step, skew in metrics.expert_skews.items()]
    chart = plot(axis, "The busiest expert's load over the mean, by step", [Series(points)], "{:.3g}x".format, (1,))
    parts = [chart, note("The busiest expert's load over the mean, averaged over the layers.")]
    if layers := list(metrics.expert_loads.items())[:_MAX_LAYERS]:
        count = min(max(len(loads) for _, loads in layers), _MAX_EXPERTS)
        numbers = (
            tag("th", str(n) if n % -(-count // _MAX_LABELLED) == 0 else None, scope="col") for n in range(count)
        )
        rows = [tag("tr", tag("td", "block"), *numbers), *(_layer(block, loads[:count]) for block, loads in layers)]
        parts += [
            tag("div", tag("table", *rows, class_="loads"), class_="scroll", tabindex=0),
            legend(*((style, label) for _, style, label in _SHADES), _HOT),
            note(f"The tokens that each expert was given in step {metrics.expert_loads_step:,}."),
        ]
    return section("experts", "Experts", *parts, wide=True)


def _layer(block: int, loads: list[int]) -> Markup:
    mean = fmean(loads or [0])
    cells = []
    for number, load in enumerate(loads):
        style = next((style for limit, style, _ in _SHADES if load <= limit * mean), _HOT[0])
        label = f"{load:,}" if len(loads) <= _MAX_LABELLED else None
        cells.append(tag("td", label, class_=style, title=f"Expert {number}: {load:,}"))
    return tag("tr", tag("th", str(block), scope="row"), *cells)
