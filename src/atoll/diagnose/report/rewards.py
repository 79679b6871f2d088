"""The sections on reinforcement learning: reward, the answers' lengths, staleness, and samples."""

from collections.abc import Sequence

from atoll.diagnose.report import units
from atoll.diagnose.report.chart import Axis, Series, plot
from atoll.diagnose.report.curves import points_of
from atoll.diagnose.report.logs import MetricsLine, SampledGroup
from atoll.diagnose.report.markup import Markup, legend, note, section, tag

_SHOWN_CHARS = 600


def curves(axis: Axis, metrics: MetricsLine) -> list[Markup]:
    if not (metrics.rewards or metrics.eval_rewards):
        return []
    series = [Series(points_of(metrics.rewards)), Series(points_of(metrics.eval_rewards), "c1", dotted=True)]
    keys = [("c0", "sampled in training"), *[("dot c1", "held out, likeliest tokens")] * bool(metrics.eval_rewards)]
    lengths = plot(
        axis, "Tokens in an answer by step", [Series(points_of(metrics.answer_tokens))], "{:.4g}".format, (0,)
    )
    lags = plot(axis, "Staleness by step", [Series(points_of(metrics.staleness))], "{:.3g}".format, (0, 1))
    return [
        section("reward", "Reward", plot(axis, "Reward by step", series), legend(*keys), wide=True),
        section("lengths", "Length of answers", lengths, note("The mean, in tokens that the model wrote.")),
        section("staleness", "Staleness", lags, note("How many updates behind the oldest answer of a step was.")),
    ]


def samples(groups: Sequence[SampledGroup]) -> Markup | None:
    if not groups:
        return None
    head = tag("tr", *(tag("th", name, scope="col") for name in ("step", "prompt", "best answer", "worst answer")))
    table = tag("table", head, *map(_row, groups), class_="events samples")
    return section("samples", "Samples", table, note("The first and last groups of samples.jsonl."), wide=True)


def _row(group: SampledGroup) -> Markup:
    ranked = sorted(zip(group.rewards, group.answers, strict=True))
    answers = (
        tag("td", tag("b", f"{reward:.4g} "), tag("bdi", units.clipped(answer, _SHOWN_CHARS)))
        for reward, answer in (ranked[-1], ranked[0])
    )
    return tag("tr", tag("td", f"{group.step:,}"), tag("td", units.clipped(group.prompt, _SHOWN_CHARS)), *answers)
