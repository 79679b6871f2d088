"""Puts slow episodes into words, as findings: what was seen, and what to do."""

from typing import NamedTuple

from atoll.diagnose.entries import Finding
from atoll.diagnose.matrix import Blame
from atoll.diagnose.slow_episodes import SlowEpisode, merge_episodes

ROUND_TRIP = "round trip"
"""Stands in a `LinkKey` in place of a path, for the link's round-trip time."""
LinkKey = tuple[str, str, str]
"""A sender, a receiver and a path."""


class SlowLink(NamedTuple):
    key: LinkKey
    episode: SlowEpisode
    ongoing: bool


def _waited(episode: SlowEpisode) -> str:
    text = ""
    if num_last := int(episode.counts["last"]):
        text += f" The others waited for it in {num_last:,} of those {episode.num_slow:,} steps."
    if "idle" in episode.counts:
        text += f" In {episode.counts['idle']:,.0f} more, it was too slow for any sample."
    return text


def slow_compute(name: str, episode: SlowEpisode, ongoing: bool) -> Finding:
    counts = episode.counts
    rate = episode.amount / episode.seconds
    usual_rate = episode.amount / episode.usual_s
    evidence = (
        f"It computed {rate:,.0f} tokens a second where {usual_rate:,.0f} were expected, "
        f"so {episode.seconds / episode.usual_s:.1f} times as slowly, in {episode.num_slow:,} steps."
    ) + _waited(episode)
    if counts.get("shared"):
        share = counts["share"] / counts["shared"]
        if share < 0.8:
            evidence += f" Samples were moved away from it, down to {share:.0%} of an equal share."
    queued = counts["queued_s"] / counts["pass_s"]
    running = counts["cpu_s"] / counts["pass_s"]
    advice = "Check the machine's temperature, power limit and clock speed, and what else uses its device."
    if queued > 0.3:
        evidence += f" It waited for a core for {queued:.0%} of that time."
        advice = "Other programs use its cores. End them, or give the island cores of its own."
    elif 0 < running < 0.6:
        evidence += f" It was on a core for only {running:.0%} of that time."
        advice = "Something holds the process up. Check for a CPU quota, swapping or a busy host."
    return Finding(
        "slow_compute", name, episode.first_step, episode.last_step, evidence, episode.cost_s, advice, ongoing
    )


def slow_data(name: str, episode: SlowEpisode, ongoing: bool) -> Finding:
    evidence = (
        f"Reading its samples took {episode.seconds / episode.num_slow:.3g} s a step, beside "
        f"{episode.counts['compute_s'] / episode.num_slow:.3g} s of computing, in {episode.num_slow:,} steps."
    ) + _waited(episode)
    advice = "Put its tokens on a local disk (ATOLL_CACHE, or a joiner's --out), and leave memory free to cache them."
    return Finding("slow_data", name, episode.first_step, episode.last_step, evidence, episode.cost_s, advice, ongoing)


_SIDES = {
    "link": "",
    "row": "All that it sends is slow, so the fault is on its outgoing side. ",
    "column": "All that it receives is slow, so the fault is on its incoming side. ",
    "island": "Its links to several islands are slow, so the fault is in its machine or its own line. ",
    "all": "Every link is slow, so no island stands out. ",
}


def _describe(key: LinkKey, episode: SlowEpisode) -> str:
    sender, receiver, path = key
    before = "before" if 2 * episode.counts["changed"] > episode.num_slow else "on other links"
    if path == ROUND_TRIP:
        text = f"A round trip between {sender} and {receiver} took {episode.seconds / episode.amount * 1e3:,.0f} ms"
        if episode.counts["compared"]:
            return f"{text}, against {episode.usual_s / episode.amount * 1e3:,.0f} ms {before}."
        return f"{text}, and the exchange took most of each step."
    link = f"The link from {sender} to {receiver}"
    if path:
        link += f" ({path})"
    text = f"{link} carried {8e-6 * episode.amount / episode.seconds:,.1f} Mbit/s"
    if episode.counts["compared"]:
        return f"{text}, against at least {8e-6 * episode.amount / episode.usual_s:,.0f} {before}."
    return f"{text}, and was busy for {min(episode.seconds / episode.counts['span_s'], 1):.0%} of each step."


def slow_link(blame: Blame, links: list[SlowLink]) -> Finding:
    links = sorted(links, key=lambda link: (link.key[2] == ROUND_TRIP, -link.episode.seconds / link.episode.amount))
    merged = merge_episodes([link.episode for link in links])
    if not blame.island:
        where = "the network"
    elif blame.peer:
        where = f"the route between {blame.island} and {blame.peer}"
    else:
        where = "its cable, card and line"
    advice = f"Check {where}, and what else uses it; atoll probe times every link."
    if not merged.counts["changed"]:
        advice += " If that is its normal speed, --sync auto sends less."
    return Finding(
        kind="slow_link",
        island=blame.island,
        first_step=merged.first_step,
        last_step=merged.last_step,
        evidence=_SIDES[blame.side] + " ".join(_describe(link.key, link.episode) for link in links[:3]),
        cost_s=max(link.episode.cost_s for link in links),
        advice=advice,
        ongoing=any(link.ongoing for link in links),
        peer=blame.peer,
    )
