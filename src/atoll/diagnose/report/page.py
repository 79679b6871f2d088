"""The page: no script, and nothing from outside."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence

from atoll.diagnose.report import curves, rewards, totals, units
from atoll.diagnose.report import events as story
from atoll.diagnose.report.chart import Axis, Point
from atoll.diagnose.report.experts import experts
from atoll.diagnose.report.links import links
from atoll.diagnose.report.markup import Markup, tag
from atoll.diagnose.report.members import members
from atoll.diagnose.report.run_summary import RunSummary
from atoll.diagnose.report.style import STYLE
from atoll.diagnose.report.time_breakdown import spending

_STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; form-action 'none'"


def render(account: RunSummary) -> str:
    diagnosis = account.diagnosis
    steps = account.steps()
    axis = Axis(*(steps or (0, 0)), diagnosis.findings[: story.MAX_FINDINGS])
    recorded = axis.closer([round_[0].step for round_ in diagnosis.rounds])
    islands = totals.by_island(diagnosis)
    goodputs = totals.goodputs(diagnosis.rounds, account.metrics.evaluating_s)
    shown = totals.chosen(islands, diagnosis)
    omitted = None
    if len(shown) < len(islands):
        omitted = f"Of {len(islands):,} islands, {len(shown)} are shown: those with findings, and then the slowest."
    main = tag(
        "main",
        _summary(account, steps, islands, goodputs),
        story.warnings(account.warnings),
        story.findings(diagnosis.findings, bool(diagnosis.rounds)),
        *rewards.curves(axis, account.metrics),
        curves.loss(axis, account.metrics),
        curves.goodput(recorded, goodputs),
        curves.step_time(recorded, diagnosis.rounds),
        members(axis, recorded, account, shown, omitted),
        spending(shown, omitted),
        links(shown, diagnosis.others, axis.findings, omitted),
        experts(axis, account.metrics),
        rewards.samples(account.samples),
        story.events(account),
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{account.name}: atoll report"),
        tag("style", Markup(STYLE)),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _summary(
    account: RunSummary,
    steps: tuple[int, int] | None,
    islands: Mapping[str, totals.IslandTotals],
    goodputs: Sequence[Point],
) -> Markup:
    diagnosis = account.diagnosis
    metrics = account.metrics
    goodput = totals.mean(goodputs)
    num_islands = len(islands) or max(metrics.islands.values(), default=0)
    line = f"The run is {diagnosis.state}"
    line += f" at step {steps[1]:,}" if steps and steps[1] else ", with no step taken"
    line += f", on {units.count(num_islands, 'island')}." if num_islands else "."
    line += f" {units.count(len(diagnosis.findings), 'finding')}." if diagnosis.findings else " No finding."
    line += f" Model: {units.clipped(account.model, 200)}." if account.model else ""
    recorded = [step for step, *_ in goodputs]
    if recorded and min(recorded) > 1:
        line += f" Timings cover {units.span(min(recorded), max(recorded))}."
    figures = {}
    for label, some in (("loss", metrics.losses), ("evaluation loss", metrics.eval_losses)):
        if some:
            value = min(map(curves.last_value, some.values()))
            figures["best " * (len(some) > 1) + label] = f"{value:.4g}" if value < math.inf else "not finite"
    for label, curve in (("reward", metrics.rewards), ("held-out reward", metrics.eval_rewards)):
        if (value := curves.last_value(curve)) < math.inf:
            figures[label] = f"{value:.4g}"
    if metrics.tokens is not None:
        figures["tokens"] = f"{metrics.tokens:,}"
    if goodput is not None:
        figures["training time"] = units.duration(sum(seconds for *_, seconds in goodputs))
        figures["goodput"] = f"{goodput:.0%}"
    title = tag("h1", tag("bdi", account.name), " ", tag("span", diagnosis.state, class_=f"state {diagnosis.state}"))
    tiles = (tag("div", tag("dt", label), tag("dd", value)) for label, value in figures.items())
    return tag("header", title, tag("p", line, id="summary"), tag("dl", *tiles), class_="wide")
