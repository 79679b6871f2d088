"""The report's section on a pool's stages, and its goodput."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from atoll.diagnose.report.chart import Point
from atoll.diagnose.stages import Placement, StageRow, describe_placement, stage_rows

_MAX_PLACEMENTS = 8


class StageTable(NamedTuple):
    caption: str
    rows: list[StageRow]


def stage_tables(placements: Sequence[Placement]) -> list[StageTable]:
    """One for each of the last few placements."""
    shown = range(len(placements))[-_MAX_PLACEMENTS:]
    return [StageTable(describe_placement(placements, index), stage_rows(placements[index])) for index in shown]


def pool_goodputs(goodputs: Sequence[Point], placements: Sequence[Placement]) -> list[Point]:
    """In a pool, an island's recorded compute time includes its waits for other stages, so the busy shares count."""
    busy = {step: fmean(shares.values()) for each in placements for step, shares in each.busy_by_step.items()}
    return [point._replace(value=busy[point.step]) for point in goodputs if point.step in busy]
