"""The section on where each island's time went."""

from collections.abc import Mapping

from atoll.diagnose.report import units
from atoll.diagnose.report.chart import percent
from atoll.diagnose.report.curves import UNRECORDED
from atoll.diagnose.report.markup import Markup, legend, note, section, tag
from atoll.diagnose.report.totals import PARTS, IslandTotals


def spending(shown: Mapping[str, IslandTotals], omitted: str | None) -> Markup:
    rows = [_row(name, island) for name, island in shown.items() if any(step.seconds for step in island.steps)]
    meaning = note("Waiting is for other islands. Other is evaluating, saving and regrouping.", omitted)
    parts = [*rows, legend(*((part, part) for part in PARTS)), meaning] if rows else [note(UNRECORDED)]
    return section("time", "Where the time went", *parts, wide=True)


def _row(name: str, island: IslandTotals) -> Markup:
    parts_s = island.parts_s()
    boxes = []
    shares = []
    x = 0.0
    whole_s = sum(parts_s)
    for part, seconds in zip(PARTS, parts_s, strict=True):
        title = tag("title", f"{part}: {units.duration(seconds)}")
        share = 100 * seconds / whole_s
        boxes.append(tag("rect", title, x=percent(x), width=percent(share), height="100%", class_=part))
        shares += [f"{part} {share:.0f}%"] * (share >= 0.5)
        x += share
    figures = f"{units.duration(whole_s)}: {', '.join(shares)}"
    if any(step.tokens for step in island.steps) and (token_s := island.token_s()):
        figures += f"; {1 / token_s:,.0f} tokens/s at work"
    bar = tag("svg", *boxes, width="100%", height=14, aria_hidden="true")
    return tag("div", tag("b", name, title=name), tag("span", figures), bar, class_="spent")
