"""Renders the report as one HTML page, which has no script and loads nothing from outside.

Python computes the data, and the Jinja templates in `templates/` lay it out.
"""

import base64
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from atoll.core.text import printable
from atoll.core.units import bit_rate
from atoll.diagnose.entries import Incident, Notice
from atoll.diagnose.report import curves, islands, speedup, stages, training_curves, units
from atoll.diagnose.report.chart import Axis, Point
from atoll.diagnose.report.links import link_matrix
from atoll.diagnose.report.run_summary import ReportedRun
from atoll.diagnose.stages import describe_slowest
from atoll.scoring.stored import format_change, format_metric

_PACKAGE = "atoll.diagnose.report"
_MAX_FINDINGS = 20


def render(run: ReportedRun) -> str:
    diagnosis = run.diagnosis
    metrics = run.metrics
    findings = diagnosis.findings[:_MAX_FINDINGS]
    first_step, last_step = run.step_range()
    axis = Axis(first_step, last_step, findings)
    timed_axis = axis.zoomed_to([entries[0].step for entries in diagnosis.rounds])
    timed = curves.goodputs(diagnosis.rounds, metrics.evaluating_s)
    goodputs = stages.pool_goodputs(timed, diagnosis.placements) if diagnosis.placements else timed

    all_islands = islands.steps_by_island(diagnosis)
    shown = islands.select_shown(all_islands, diagnosis.findings)
    omitted_note = None
    if len(shown) < len(all_islands):
        omitted_note = (
            f"Of {len(all_islands):,} islands, {len(shown)} are shown: those with findings, and then the slowest."
        )

    num_islands = max([len(all_islands), *metrics.islands.values()])
    time_breakdowns = islands.time_breakdowns(shown)
    gain = speedup.estimate_speedup(run)

    style = files(_PACKAGE).joinpath("templates/style.css").read_text(encoding="utf-8")
    template = _environment().get_template("page.html")
    return template.render(
        style=style,
        policy=_content_security_policy(style),
        run=run,
        last_step=last_step,
        num_islands=len(all_islands) or num_islands,
        has_fleet=num_islands > 1 or any(entry.flows for steps in shown.values() for entry in steps),
        speedup=gain,
        is_on_one_machine=speedup.is_on_one_machine(run),
        timed_steps=[point.step for point in timed],
        timed_axis=timed_axis,
        key_figures=_key_figures(run, sum(point.weight for point in timed), goodputs, gain),
        findings=findings,
        rl=curves.rl_charts(axis, metrics),
        loss=curves.loss_chart(axis, metrics),
        metric_charts=training_curves.metric_charts(axis, metrics),
        objective_charts=training_curves.objective_charts(axis, metrics),
        optimizer_charts=training_curves.optimizer_charts(axis, metrics),
        goodput=curves.goodput_chart(timed_axis, goodputs),
        step_time=curves.step_time_chart(timed_axis, diagnosis.rounds),
        experts=curves.expert_charts(axis, metrics),
        stage_tables=stages.stage_tables(diagnosis.placements),
        slowest_stage=describe_slowest(diagnosis.placements),
        omitted_note=omitted_note,
        fleet_size=islands.fleet_size_chart(axis, run, shows_all_lanes=not omitted_note),
        lanes=[islands.lane(timed_axis, name, steps, diagnosis.others) for name, steps in shown.items()],
        time_breakdowns=time_breakdowns,
        phase_legend=[(phase, phase) for phase in islands.phases_taken(time_breakdowns)],
        links=link_matrix(shown, diagnosis.others, findings),
        events=_events(run),
    )


def _content_security_policy(style: str) -> str:
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return f"default-src 'none'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'"


def _key_figures(
    run: ReportedRun, training_s: float, goodputs: Sequence[Point], gain: speedup.Speedup | None
) -> dict[str, str]:
    metrics = run.metrics
    figures = {}
    for label, by_run in (("loss", metrics.losses), ("evaluation loss", metrics.eval_losses)):
        if by_run:
            value = min(map(curves.last_value, by_run.values()))
            heading = f"best {label}" if len(by_run) > 1 else label
            figures[heading] = f"{value:.4g}" if value < math.inf else "not finite"
    if run.results and run.results.step < run.results.last_step:
        exported = metrics.eval_losses.get("", {}).get(run.results.step)
        if exported is not None:
            figures[f"evaluation loss as exported, at step {run.results.step:,}"] = f"{exported:.4g}"
    for label, curve in (("reward", metrics.rewards), ("held-out reward", metrics.eval_rewards)):
        value = curves.last_value(curve)
        if value < math.inf:
            figures[label] = f"{value:.4g}"
    if metrics.tokens is not None:
        figures["tokens"] = f"{metrics.tokens:,}"
    if training_s:
        figures["training time"] = units.duration(training_s)
    measured_s = sum(point.weight for point in goodputs)
    if measured_s:
        computing_s = sum((point.value or 0.0) * point.weight for point in goodputs)
        figures["goodput"] = f"{computing_s / measured_s:.0%}"
    if gain:
        figures["estimated speedup"] = f"{gain.factor:.2f}x"
    return figures


def _events(run: ReportedRun) -> list[tuple[int, str]]:
    """What happened after which step, in the order of the steps."""
    lines = [(event.step or 0, event.message) for event in run.events if event.kind in ("sync", "resumed")]
    incidents: dict[object, Incident] = {}
    for entry in run.diagnosis.others:
        if isinstance(entry, Notice):
            lines.append((entry.step, f"Island {entry.island} {entry.text}."))
        elif isinstance(entry, Incident):
            # Every other island may have reported it.
            incidents.setdefault((entry.what, entry.process, entry.epoch), entry)
    for incident in incidents.values():
        lines.append((incident.step, f"Island {incident.island} {incident.text or incident.what}."))
    saves = [event for event in run.events if event.kind == "checkpoint"]
    if saves:
        waited = units.duration(sum(save.blocked_s or 0.0 for save in saves))
        if len(saves) == 1:
            text = f"Saved a checkpoint. Training waited {waited}."
        else:
            text = f"Saved the last of {len(saves):,} checkpoints. Training waited {waited} for them all."
        lines.append((saves[-1].step or 0, text))
    return sorted(dict.fromkeys(lines), key=lambda line: line[0])


class _DropIndentation(Extension):
    """Drops the templates' own line breaks and indentation, which a browser would show between inline elements."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                token = token._replace(value=re.sub(r"\n\s*", "", token.value))
            yield token


def _as_printable(value: object) -> object:
    """Spells out control characters and bytes that are not UTF-8. The result of a macro has been through this."""
    if isinstance(value, str) and not hasattr(value, "__html__") and not value.isprintable():
        return printable(value)
    return value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_printable,
        extensions=[_DropIndentation],
    )
    environment.globals["span"] = units.span
    environment.filters.update(
        bit_rate=bit_rate,
        change=format_change,
        clipped=units.clipped,
        counted=units.count,
        duration=units.duration,
        metric=format_metric,
        number="{:,.0f}".format,
        percent="{:.2f}%".format,
        size=units.size,
    )
    return environment
