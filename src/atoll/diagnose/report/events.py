"""The sections in words: the findings, and what happened at which step."""

from collections.abc import Sequence

from atoll.diagnose.entries import Finding, Incident, Notice
from atoll.diagnose.report import units
from atoll.diagnose.report.markup import Markup, note, section, tag
from atoll.diagnose.report.run_summary import RunSummary

MAX_FINDINGS = 20
_MAX_EVENTS = 40
_MAX_WARNINGS = 10


def warnings(texts: Sequence[str]) -> Markup | None:
    if len(texts) > _MAX_WARNINGS:
        texts = [*texts[:_MAX_WARNINGS], f"And {len(texts) - _MAX_WARNINGS:,} more; atoll report lists them."]
    items = (tag("p", tag("b", "Warning: "), text) for text in texts)
    return tag("aside", *items, id="warnings", class_="wide") if texts else None


def findings(found: Sequence[Finding], is_recorded: bool) -> Markup:
    cards = [_card(number, finding) for number, finding in enumerate(found[:MAX_FINDINGS], 1)]
    rest = f"These are the {MAX_FINDINGS} costliest of {len(found):,}; atoll doctor lists all."
    none = "Nothing was found that slowed or broke the run." if is_recorded else "None, since no step is recorded."
    remark = note(rest * (len(found) > MAX_FINDINGS)) if found else tag("p", none)
    return section("findings", "Findings", *cards, remark, wide=True)


def _card(number: int, finding: Finding) -> Markup:
    who = "the whole run" if finding.island is None else tag("bdi", finding.island)
    details = [
        units.span(finding.first_step, finding.last_step),
        f"cost {units.duration(finding.cost_s)}",
        finding.failure_class,
        "not over" * finding.ongoing,
    ]
    title = tag("h3", tag("span", str(number), class_="badge"), tag("code", finding.kind), " ", who)
    head = tag("header", title, tag("span", " · ".join(filter(None, details)), class_="note"))
    return tag("article", head, tag("p", finding.evidence), tag("p", finding.advice, class_="advice"))


def events(account: RunSummary) -> Markup | None:
    lines = [(event.step or 0, event.message) for event in account.events if event.kind in ("sync", "resumed")]
    incidents: dict[object, Incident] = {}
    for other in account.diagnosis.others:
        if isinstance(other, Notice):
            lines.append((other.step, f"Island {other.island} {other.text}."))
        elif isinstance(other, Incident):
            # Every other island may have seen it.
            incidents.setdefault((other.what, other.process, other.epoch), other)
    lines += [(one.step, f"Island {one.island} {one.text or one.what}.") for one in incidents.values()]
    if saves := [event for event in account.events if event.kind == "checkpoint"]:
        cost = f"Training waited {units.duration(sum(save.blocked_s or 0.0 for save in saves))}"
        which = f"the last of {len(saves):,} checkpoints. {cost} for them all" if saves[1:] else f"a checkpoint. {cost}"
        lines.append((saves[-1].step or 0, f"Saved {which}."))
    lines = sorted(dict.fromkeys(lines), key=lambda line: line[0])
    rows = [
        tag("tr", tag("td", f"{step:,}"), tag("td", units.clipped(text, 400))) for step, text in lines[-_MAX_EVENTS:]
    ]
    head = tag("tr", tag("th", "after step", scope="col"), tag("th", "what happened", scope="col"))
    rest = note(f"These are the last {_MAX_EVENTS} of {len(lines):,}." * (len(lines) > _MAX_EVENTS))
    return section("events", "Events", tag("table", head, *rows, class_="events"), rest, wide=True) if rows else None
