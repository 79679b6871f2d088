"""What each island of a pool tells the others as a generation begins, and the stages that follow from it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from atoll.parallel.pool.placement import ModelCosts, PoolMachine, Stage, place
from atoll.training.executors.pooled.units import ENDS, blocks_of_units
from atoll.training.pool.recovery import StateCopy

_ANY_LAN_BYTES_PER_S = 3e7
"""Faster links count as equal, so that the noise in their measurement moves no stage."""


class Offer(Struct):
    layout: int
    """A hash of the model's units."""
    machine: PoolMachine
    costs: ModelCosts
    smallest_costs: ModelCosts
    """With activation checkpointing."""
    micro_tokens: Annotated[int, Meta(gt=0)]
    window_tokens: Annotated[int, Meta(gt=0)]
    held: tuple[Annotated[int, Meta(ge=0)], int]
    """The start and the stop of the units of its last stage."""
    last_members: list[str]
    """The names of the islands that it last trained with, unless it has been started again since."""
    copies: list[StateCopy]
    base_units: frozenset[int]
    """The units whose starting weights are on its disk."""
    has_whole_base: bool
    incoming_rates: dict[str, Annotated[float, Meta(gt=0)]]
    """Bytes a second, by the sender's id."""
    uses_loss_scaling: bool
    store: int | None

    @property
    def num_units(self) -> int:
        return 1 + len(self.costs.block_bytes)


def is_island_missing(offers: Sequence[Offer], names: Sequence[str]) -> bool:
    """Whether an island is away whose disk may have a stage that these lack."""
    expected = {name for offer in offers for name in offer.last_members}
    held = {unit for offer in offers for unit in range(offer.held[0], min(offer.held[1], offer.num_units))}
    return len(held) < offers[0].num_units and not (expected and expected.issubset(names))


def link_rates(offers: Sequence[Offer], ids: Sequence[str], default: float) -> list[list[float]]:
    """Bytes a second from each rank to each other."""
    return [[offer.incoming_rates.get(sender, default) for offer in offers] for sender in ids]


def place_stages(offers: Sequence[Offer], rates: Sequence[Sequence[float]], max_stages: int) -> list[Stage] | None:
    """The holders are ranks. None if the islands cannot hold the model, even on their disks."""
    links = [[1 / min(rate, _ANY_LAN_BYTES_PER_S) for rate in row] for row in rates]
    previous = _previous_stages(offers)
    resident = [replace(machine, offloads=False) for machine in _machines(offers, [offer.costs for offer in offers])]
    stages = place(resident, offers[0].costs, links, previous, max_stages=max_stages)
    if stages is None:
        machines = _machines(offers, [offer.smallest_costs for offer in offers])
        stages = place(machines, offers[0].smallest_costs, links, previous, max_stages=max_stages)
    return stages


def _machines(offers: Sequence[Offer], costs: Sequence[ModelCosts]) -> list[PoolMachine]:
    """Placement takes the first island's costs. Another may need more or less, as it does in another precision."""
    totals = [each.ends_bytes + sum(each.block_bytes) for each in costs]
    return [
        replace(offer.machine, memory_bytes=offer.machine.memory_bytes * totals[0] / total)
        for offer, total in zip(offers, totals, strict=True)
    ]


def _previous_stages(offers: Sequence[Offer]) -> list[Stage] | None:
    """A gap between them is a stage whose holders have all gone. An island that was away may hold an outdated one."""
    num_units = offers[0].num_units
    holders: dict[tuple[int, int], list[int]] = {}
    for rank, offer in enumerate(offers):
        if 0 <= offer.held[0] < offer.held[1] <= num_units:
            holders.setdefault(offer.held, []).append(rank)
    if not holders:
        return None
    stages = []
    end = ENDS
    for start, stop in sorted(holders):
        if start > end:
            stages.append(Stage(blocks_of_units(range(end, start)), ()))
        if start >= end:
            stages.append(Stage(blocks_of_units(range(start, stop)), tuple(holders[start, stop])))
            end = stop
    if end < num_units:
        stages.append(Stage(blocks_of_units(range(end, num_units)), ()))
    return stages
