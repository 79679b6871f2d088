"""Reading C4's delay matrix: a cell is a link, a row a sender and a column a receiver. No I/O and no clock."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

Pair = tuple[str, str]
"""A sender and a receiver."""
_MOST = 0.75
_WORSE = 3.0


@dataclass(frozen=True)
class Blame:
    side: Literal["link", "row", "column", "island", "all"]
    island: str | None
    peer: str | None = None


def read_matrix(
    slow: Mapping[Pair, float], fine: Collection[Pair], newer: Callable[[str, str], str]
) -> dict[Pair, Blame]:
    """Who is behind each slow cell, given their delays and the other cells that have been measured.

    Where both directions of one link are slow alike, the island that is `newer` in the run is named.
    """
    if not fine and len({name for pair in slow for name in pair}) > 2 and not set.intersection(*map(set, slow)):
        return dict.fromkeys(slow, Blame("all", None))
    touching = defaultdict(list)
    fine_rows = defaultdict[str, int](int)
    fine_columns = defaultdict[str, int](int)
    for pair in slow:
        for name in pair:
            touching[name].append(pair)
    for sender, receiver in fine:
        fine_rows[sender] += 1
        fine_columns[receiver] += 1
    blames: dict[Pair, Blame] = {}
    for name in sorted(touching, key=lambda name: (-len(touching[name]), name)):
        cells = [pair for pair in touching[name] if pair not in blames]
        row, column = ([slow[pair] for pair in cells if pair[end] == name] for end in (0, 1))
        is_row = _is_most(len(row), fine_rows[name])
        is_column = _is_most(len(column), fine_columns[name])
        if is_row and is_column:
            # A full queue on one side also holds up the acknowledgements of the other.
            is_row = max(column) < _WORSE * min(row)
            is_column = max(row) < _WORSE * min(column)
        elif not (is_row or is_column):
            many = len({end for pair in cells for end in pair}) > 2
            if not (many and _is_most(len(cells), fine_rows[name] + fine_columns[name])):
                continue
        blames |= dict.fromkeys(cells, Blame("island" if is_row == is_column else "row" if is_row else "column", name))
    for sender, receiver in slow.keys() - blames.keys():
        there = slow[sender, receiver]
        back = slow.get((receiver, sender), 0.0)
        name = sender if there > _WORSE * back else receiver if back > _WORSE * there else newer(sender, receiver)
        blames[sender, receiver] = Blame("link", name, receiver if name == sender else sender)
    return blames


def _is_most(num_slow: int, num_fine: int) -> bool:
    return num_slow >= 2 and num_slow >= _MOST * (num_slow + num_fine)
