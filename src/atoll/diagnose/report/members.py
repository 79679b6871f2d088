"""The section on who took which steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from atoll.diagnose.doctor import Other
from atoll.diagnose.entries import Incident, Notice
from atoll.diagnose.report import units
from atoll.diagnose.report.chart import NUM_COLUMNS, Axis, Series, percent, plot
from atoll.diagnose.report.curves import UNRECORDED
from atoll.diagnose.report.markup import Markup, legend, note, section, tag
from atoll.diagnose.report.run_summary import RunSummary
from atoll.diagnose.report.totals import IslandTotals

_LANE = 34
_BAR = 11
Span = tuple[int, int]


def members(
    whole: Axis, axis: Axis, account: RunSummary, shown: Mapping[str, IslandTotals], omitted: str | None
) -> Markup:
    """The count is drawn over the `whole` run, and the lanes over the `axis` of the recording."""
    sizes = account.metrics.islands
    rounds = account.diagnosis.rounds
    parts = list[str | None]()
    # The lanes tell the count too, unless some are left out or their oldest steps have been deleted.
    if sizes and (omitted or not rounds or min(sizes) < min(steps[0].step for steps in rounds)):
        series = Series([(step, size, 1.0) for step, size in sizes.items()])
        parts.append(plot(whole, "Islands by step", [series], "{:,.0f}".format, (0,), 80 if shown else 150, 1))
    if shown:
        others = account.diagnosis.others
        lanes = (_lane(axis, index, name, island, others) for index, (name, island) in enumerate(shown.items()))
        parts.append(axis.frame("The steps that each island took", _LANE * len(shown) + 4, *lanes))
        parts.append(legend(("c0", "training"), ("aside", "set aside"), ("dot bad", "incident")))
    return section("members", "Members", *parts, note(omitted if parts else UNRECORDED))


def _lane(axis: Axis, index: int, name: str, island: IslandTotals, others: Sequence[Other]) -> Markup:
    own = [other for other in others if isinstance(other, Incident | Notice) and other.island == name]
    top = index * _LANE
    marks = []
    y = top + _LANE - _BAR - 2
    spans = {
        ("aside", "set aside"): _aside((other for other in own if isinstance(other, Notice)), axis.last),
        ("c0", "training"): ((step.step, step.step) for step in island.steps),
    }
    for (style, doing), some in spans.items():
        for first, last in _joined(axis, some):
            title = tag("title", f"{doing.capitalize()} in {units.span(first, last)}")
            marks.append(axis.box(first, last, title, y=y, height=_BAR, rx=2, class_=style))
    # A quarter of the columns is all that dots have room for.
    for one in {axis.column(other.step) // 4: other for other in own if isinstance(other, Incident)}.values():
        if one.step < axis.first - 1:
            continue
        title = tag("title", f"After step {one.step:,}: {units.clipped(one.text or one.what, 120)}")
        marks.append(tag("circle", title, cx=percent(axis.at(one.step + 0.5)), cy=y + _BAR / 2, r=5, class_="bad"))
    label = tag("svg", tag("text", name, tag("title", name), y=15, class_="name"), y=top, height=20, class_="clip")
    return tag("g", label, *marks, class_="lane")


def _aside(notices: Iterable[Notice], last: int) -> Iterator[Span]:
    since = None
    for notice in notices:
        if notice.aside and since is None:
            since = notice.step + 1
        elif not notice.aside and since is not None:
            yield since, max(notice.step, since)
            since = None
    if since is not None:
        yield since, max(last, since)


def _joined(axis: Axis, spans: Iterable[Span]) -> list[Span]:
    """Across gaps that are too narrow to be seen."""
    joined = list[Span]()
    unseen = (axis.last - axis.first) // NUM_COLUMNS
    for first, last in sorted(spans):
        if joined and first <= joined[-1][1] + 1 + unseen:
            joined[-1] = joined[-1][0], max(joined[-1][1], last)
        else:
            joined.append((first, last))
    return joined
