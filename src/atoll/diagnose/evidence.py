"""Slow spells in words: what was seen, and what to do."""

from atoll.diagnose.entries import Finding
from atoll.diagnose.matrix import Blame
from atoll.diagnose.slow_episodes import SlowEpisode, total

LATENCY = "round trip"
"""In a cell's key, in place of a path."""


def _waited(spell: SlowEpisode) -> str:
    count = int(spell.counts["last"])
    waited = f" The others waited for it in {count:,} of those {spell.num_slow:,} steps." * bool(count)
    return waited + f" In {spell.counts.get('idle', 0):,.0f} more, it was too slow for any row." * (
        "idle" in spell.counts
    )


def slow_compute(name: str, spell: SlowEpisode, ongoing: bool) -> Finding:
    counts = spell.counts
    evidence = (
        f"It computed {spell.amount / spell.seconds:,.0f} tokens a second where {spell.amount / spell.usual_s:,.0f} "
        f"were expected, so {spell.seconds / spell.usual_s:.1f} times as slowly, in {spell.num_slow:,} steps."
    ) + _waited(spell)
    if counts.get("shared") and (share := counts["share"] / counts["shared"]) < 0.8:
        evidence += f" Rows were moved away from it, down to {share:.0%} of an equal share."
    queued = counts["queued_s"] / counts["pass_s"]
    running = counts["cpu_s"] / counts["pass_s"]
    advice = "Check the machine's temperature, power limit and clock speed, and what else uses its device."
    if queued > 0.3:
        evidence += f" It waited for a core for {queued:.0%} of that time."
        advice = "Other programs use its cores. End them, or give the island cores of its own."
    elif 0 < running < 0.6:
        evidence += f" It was on a core for only {running:.0%} of that time."
        advice = "Something holds the process up. Check for a CPU quota, swapping or a busy host."
    return Finding("slow_compute", name, spell.first_step, spell.last_step, evidence, spell.cost_s, advice, ongoing)


def slow_data(name: str, spell: SlowEpisode, ongoing: bool) -> Finding:
    evidence = (
        f"Reading its rows took {spell.seconds / spell.num_slow:.3g} s a step, beside "
        f"{spell.counts['compute_s'] / spell.num_slow:.3g} s of computing, in {spell.num_slow:,} steps."
    ) + _waited(spell)
    advice = "Put its tokens on a local disk (ATOLL_CACHE, or a joiner's --out), and leave memory free to cache them."
    return Finding("slow_data", name, spell.first_step, spell.last_step, evidence, spell.cost_s, advice, ongoing)


_SIDES = {
    "link": "",
    "row": "All that it sends is slow, so the fault is on its outgoing side. ",
    "column": "All that it receives is slow, so the fault is on its incoming side. ",
    "island": "Its links to several islands are slow, so the fault is in its machine or its own line. ",
    "all": "Every link is slow, so no island stands out. ",
}


def _describe(key: tuple[str, str, str], spell: SlowEpisode) -> str:
    sender, receiver, path = key
    before = "before" if 2 * spell.counts["changed"] > spell.num_slow else "on other links"
    if path == LATENCY:
        text = f"A round trip between {sender} and {receiver} took {spell.seconds / spell.amount * 1e3:,.0f} ms"
        usual = f", against {spell.usual_s / spell.amount * 1e3:,.0f} ms {before}"
        return f"{text}{usual if spell.counts['compared'] else ', and the exchange took most of each step'}."
    link = f"The link from {sender} to {receiver}" + f" ({path})" * bool(path)
    text = f"{link} carried {8e-6 * spell.amount / spell.seconds:,.1f} Mbit/s"
    if spell.counts["compared"]:
        return f"{text}, against at least {8e-6 * spell.amount / spell.usual_s:,.0f} {before}."
    return f"{text}, and was busy for {min(spell.seconds / spell.counts['span_s'], 1):.0%} of each step."


def slow_link(blame: Blame, cells: list[tuple[tuple[str, str, str], SlowEpisode, bool]]) -> Finding:
    cells = sorted(cells, key=lambda cell: (cell[0][2] == LATENCY, -cell[1].seconds / cell[1].amount))
    whole = total([spell for _, spell, _ in cells])
    ongoing = any(ongoing for *_, ongoing in cells)
    evidence = _SIDES[blame.side] + " ".join(_describe(key, spell) for key, spell, _ in cells[:3])
    where = f"the route between {blame.island} and {blame.peer}" if blame.peer else "its cable, card and line"
    advice = f"Check {where if blame.island else 'the network'}, and what else uses it; atoll probe times every link."
    if not whole.counts["changed"]:
        advice += " If that is its normal speed, --sync auto sends less."
    cost_s = max(spell.cost_s for _, spell, _ in cells)
    steps = whole.first_step, whole.last_step
    return Finding("slow_link", blame.island, *steps, evidence, cost_s, advice, ongoing, blame.peer)
