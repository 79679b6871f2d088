"""The charts of the learning rate, the gradient norm, the objective's own numbers, and `--metric`."""

from typing import NamedTuple

from atoll.diagnose.report.chart import Axis, Chart, Series, plot
from atoll.diagnose.report.curves import NUM_COLORS, Legend, points_of
from atoll.diagnose.report.run_summary import Curves, MetricHistory

_MAX_CHARTS = 12
_OPTIMIZER_KEYS = ("lr", "grad_norm")
_CAPTIONS = {
    "lr": ("Learning rate", ""),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "reward_margin": ("Reward margin", "The chosen response's implicit reward, less the rejected one's."),
    "reward_accuracy": ("Reward accuracy", "The share of pairs in which the chosen response has the higher reward."),
    "chosen_reward": ("Chosen responses' reward", ""),
    "rejected_reward": ("Rejected responses' reward", ""),
    "rewards": ("Each reward", "The mean of each reward function, before its weight."),
    "stage_busy": ("Busy share", "The share of each step that each island of the pool spent computing its stage."),
    "kl": ("KL divergence", ""),
}
"""A chart's title and note. Any other key, such as that of a user's objective, is its own title."""


class TitledChart(NamedTuple):
    id: str
    title: str
    chart: Chart
    legend: Legend
    note: str


def optimizer_charts(axis: Axis, metrics: MetricHistory) -> list[TitledChart]:
    return [_chart(key, key, axis, metrics, include=(0,)) for key in _OPTIMIZER_KEYS if key in metrics.others]


def objective_charts(axis: Axis, metrics: MetricHistory) -> list[TitledChart]:
    keys = [key for key in metrics.others if key not in _OPTIMIZER_KEYS and not key.startswith("eval_")]
    return [_chart(f"objective-{index}", key, axis, metrics) for index, key in enumerate(keys[:_MAX_CHARTS])]


def metric_charts(axis: Axis, metrics: MetricHistory) -> list[TitledChart]:
    """One for each `--metric` that was measured during training too, since their scales differ."""
    charts: list[TitledChart] = []
    for name, curve in list(metrics.others.get("eval_metrics", {}).items())[:_MAX_CHARTS]:
        if len(curve) > 2:
            chart = plot(axis, [Series(points_of(curve), "c1"), Series(points_of(curve), "c1", dotted=True)])
            charts.append(TitledChart(f"metric-{len(charts)}", name, chart, [], "On the held-out prompts."))
    return charts


def _chart(id: str, key: str, axis: Axis, metrics: MetricHistory, include: tuple[float, ...] = ()) -> TitledChart:
    curves = metrics.others[key]
    held_out: Curves = metrics.others.get(f"eval_{key}", {})
    series = []
    legend = []
    for index, name in enumerate(list(curves)[:NUM_COLORS]):
        color = f"c{index}"
        series.append(Series(points_of(curves[name]), color))
        series.append(Series(points_of(held_out.get(name, {})), color if name else "c1", dotted=True))
        if name or held_out:
            legend.append((color, name or "training"))
    if held_out:
        legend.append(("dot c1" if "" in curves else "dot other", "evaluation"))
    title, note = _CAPTIONS.get(key, (key, ""))
    return TitledChart(id, title, plot(axis, series, "{:.3g}", include), legend, note)
