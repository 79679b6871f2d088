"""Chooses the state from which a pool goes on, and who sends which of it to whom. It does no I/O.

Every island tells the others which copies of the training state it has: the live state of its stage, and the stage
checkpoints and whole checkpoints on its disk. All islands then reach the same plan from the same lists.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct


class Version(Struct, frozen=True, order=True):
    """Units of one version belong together. After a pool has gone back, a step can have several versions."""

    step: int
    generation: str
    """The one that committed the step."""


START = Version(0, "")
"""Its state is the base model's, and needs no copy."""


class StateCopy(Struct, frozen=True):
    version: Version
    units: frozenset[int]
    seconds: float
    """The training time up to its step."""


class Move(NamedTuple):
    unit: int
    source: int
    targets: tuple[int, ...]


Copies = Sequence[Sequence[StateCopy]]
"""By rank."""


def units_at(copies: Sequence[StateCopy], version: Version) -> set[int]:
    return {unit for copy in copies if copy.version == version for unit in copy.units}


def newest_whole(copies: Copies, num_units: int) -> Version:
    """The latest version of which the members together have every unit."""
    everyones = [copy for own in copies for copy in own]
    whole = [copy.version for copy in everyones if len(units_at(everyones, copy.version)) == num_units]
    return max(whole, default=START)


def lost_work(copies: Copies, version: Version) -> tuple[int, float]:
    """The steps and the seconds of training that going on from this version repeats."""
    everyones = [copy for own in copies for copy in own]
    kept_s = max((copy.seconds for copy in everyones if copy.version == version), default=0.0)
    later = [copy for copy in everyones if copy.version.step > version.step]
    if not later:
        return 0, 0.0
    furthest = max(later, key=lambda copy: copy.version)
    return furthest.version.step - version.step, max(furthest.seconds - kept_s, 0.0)


def plan_moves(copies: Copies, version: Version, wanted: Sequence[Collection[int]]) -> list[Move]:
    """The transfers after which each rank has the units that it wants. Sources take turns."""
    held = [units_at(own, version) for own in copies]
    num_sent = [0] * len(copies)
    moves = []
    for unit in sorted({unit for units in wanted for unit in units}):
        targets = tuple(rank for rank, units in enumerate(wanted) if unit in units and unit not in held[rank])
        if targets:
            source = min((rank for rank, units in enumerate(held) if unit in units), key=num_sent.__getitem__)
            num_sent[source] += len(targets)
            moves.append(Move(unit, source, targets))
    return moves
