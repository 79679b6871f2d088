"""Finds who is at fault in a matrix of link delays (C4), in which a row is a sender and a column is a receiver."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

Pair = tuple[str, str]
"""A sender and a receiver."""
_MAJORITY = 0.75
_WORSE_FACTOR = 3.0


@dataclass(frozen=True)
class Blame:
    """The part of the matrix that is slow, and the island that is named for it."""

    side: Literal["link", "row", "column", "island", "all"]
    island: str | None
    peer: str | None = None


def assign_blame(
    slow: Mapping[Pair, float], healthy: Collection[Pair], newer: Callable[[str, str], str]
) -> dict[Pair, Blame]:
    """Who is at fault for each slow link, given their delays and the links that were measured and are healthy.

    Where both directions of one link are slow alike, the island that is `newer` in the run is named.
    """
    all_ends = {name for pair in slow for name in pair}
    if not healthy and len(all_ends) > 2 and not set.intersection(*map(set, slow)):
        return dict.fromkeys(slow, Blame("all", None))
    touching = defaultdict(list)
    healthy_rows = Counter(sender for sender, _ in healthy)
    healthy_columns = Counter(receiver for _, receiver in healthy)
    for pair in slow:
        for name in pair:
            touching[name].append(pair)
    blames: dict[Pair, Blame] = {}
    for name in sorted(touching, key=lambda name: (-len(touching[name]), name)):
        cells = [pair for pair in touching[name] if pair not in blames]
        row = [slow[sender, receiver] for sender, receiver in cells if sender == name]
        column = [slow[sender, receiver] for sender, receiver in cells if receiver == name]
        is_row = _is_most(len(row), healthy_rows[name])
        is_column = _is_most(len(column), healthy_columns[name])
        if is_row and is_column:
            # A full queue on one side also holds up the acknowledgements of the other.
            is_row = max(column) < _WORSE_FACTOR * min(row)
            is_column = max(row) < _WORSE_FACTOR * min(column)
        elif not (is_row or is_column):
            has_several_peers = len({end for pair in cells for end in pair}) > 2
            if not (has_several_peers and _is_most(len(cells), healthy_rows[name] + healthy_columns[name])):
                continue
        blame = Blame("island", name) if is_row == is_column else Blame("row" if is_row else "column", name)
        blames |= dict.fromkeys(cells, blame)
    for sender, receiver in slow.keys() - blames.keys():
        there = slow[sender, receiver]
        back = slow.get((receiver, sender), 0.0)
        if there > _WORSE_FACTOR * back:
            name = sender
        elif back > _WORSE_FACTOR * there:
            name = receiver
        else:
            name = newer(sender, receiver)
        blames[sender, receiver] = Blame("link", name, receiver if name == sender else sender)
    return blames


def _is_most(num_slow: int, num_healthy: int) -> bool:
    return num_slow >= 2 and num_slow >= _MAJORITY * (num_slow + num_healthy)
