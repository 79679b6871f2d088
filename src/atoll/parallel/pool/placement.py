"""Places a model on the machines of a pool: which blocks make each pipeline stage, and who holds it.

A pool is a ring. The first stage holds the embedding, the head and the first blocks, if any. Each later stage holds at
least one block, and the last one's output returns to the first. Placement does no I/O and is deterministic, so every
machine computes the same stages from the same inputs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from atoll.parallel.pool.stage_costs import (
    Links,
    ModelCosts,
    PoolMachine,
    Stage,
    fits,
    stage_bytes,
    stage_cost,
    stage_times,
)
from atoll.parallel.pool.stage_cuts import Order, StageCutter
from atoll.parallel.pool.stage_order import OrderSearch, hop_times

__all__ = [
    "Links",
    "ModelCosts",
    "PoolMachine",
    "Stage",
    "fits",
    "missing_bytes",
    "place",
    "stage_bytes",
    "stage_times",
]

TIME_SLACK = 1.1
"""The slowest stage may take this many times its best time, if fewer blocks move."""
REORDER_GAIN = 1.5
"""A new order moves most blocks, so it must be this many times as fast as the present one."""
_HOP_SLACK = 2.0


def place(
    machines: Sequence[PoolMachine],
    model: ModelCosts,
    links: Links | None = None,
    previous: Sequence[Stage] | None = None,
    replicate: bool = True,
    first: int | None = None,
    max_stages: int | None = None,
) -> list[Stage] | None:
    """The stages whose slowest takes the least time, or None if the machines cannot hold the model.

    Machines offload only if the model cannot be held in memory. A machine that cannot hold a block is in no stage,
    unless it is needed for the ends. There are no more than `max_stages` stages unless memory needs more. Machines
    beyond the number of stages hold stages together, or without `replicate` are in none. `first` is a holder of the
    first stage.

    `previous` has the stages until now, without their lost holders. The machines then keep their order, a joiner takes
    a lost stage or part of the slowest, and as few blocks move as `TIME_SLACK` allows (ElasWave).
    """
    if not all(0 < machine.speed < math.inf for machine in machines):
        raise ValueError(f"Speeds must be positive and finite: {[machine.speed for machine in machines]}.")
    if max_stages is None:
        max_stages = len(machines)
    for may_offload in (False, True):
        cutter = StageCutter(machines, model, may_offload=may_offload)
        search = OrderSearch(cutter, links, replicate, first)
        order = search.best(max(max_stages, 1))
        if previous:
            stages = _place_again(search, previous, order)
            if stages is not None:
                return stages
        elif order is not None:
            return cutter.cut(order, cutter.best_time(order), {})
    return None


def missing_bytes(machines: Sequence[PoolMachine], model: ModelCosts, first: int | None = None) -> int:
    """The bytes of the model that find no place in the machines' memory, in whole blocks. It is 0 if all fit."""
    search = OrderSearch(StageCutter(machines, model, may_offload=False), None, False, first)
    return math.ceil(search.bytes_left_over())


def _place_again(search: OrderSearch, previous: Sequence[Stage], fresh: Order | None) -> list[Stage] | None:
    cutter = search.cutter
    num_stages = len(fresh) if fresh else len(search.members)
    kept = [order for order in _kept_orders(search, previous, num_stages) if math.isfinite(cutter.best_time(order))]
    if fresh is not None:
        kept = [order for order in kept if cutter.best_time(order) <= REORDER_GAIN * cutter.best_time(fresh)] or [fresh]
    if not kept:
        return None
    slowest_hops = {order: hop_times(order, search.links)[0] for order in kept}
    kept = [order for order in kept if slowest_hops[order] <= _HOP_SLACK * min(slowest_hops.values())]
    time_limit = TIME_SLACK * min(cutter.best_time(order) for order in kept)
    held = {holder: stage.blocks for stage in previous for holder in stage.holders}
    options = [cutter.cut(order, time_limit, held) for order in kept if cutter.best_time(order) <= time_limit]
    return min(options, key=lambda stages: _num_moved(stages, held))


def _num_moved(stages: Sequence[Stage], held: Mapping[int, range]) -> int:
    return sum(
        block not in held.get(holder, ()) for stage in stages for holder in stage.holders for block in stage.blocks
    )


@dataclass
class _Draft:
    """A stage's holders, with an estimate of the cost that they will have."""

    holders: list[int]
    cost: float


def _kept_orders(search: OrderSearch, previous: Sequence[Stage], num_stages: int) -> list[Order]:
    """The previous order with the joiners after the stages that they relieve, and with them before those stages."""
    orders = []
    for joins_before in (False, True):
        drafts = _draft_stages(search, previous, num_stages, joins_before)
        order = tuple(tuple(sorted(draft.holders)) for draft in drafts if draft.holders)
        # The earliest stage that can hold the ends goes first.
        for position, group in enumerate(order):
            moved = (group, *order[:position], *order[position + 1 :])
            may_start = search.first is None or search.first in group
            if len(order) <= num_stages and may_start and search.cutter.bytes_left_over(moved) == 0:
                orders.append(moved)
                break
    return orders


def _draft_stages(search: OrderSearch, previous: Sequence[Stage], num_stages: int, joins_before: bool) -> list[_Draft]:
    cutter = search.cutter
    drafts = []
    for position, stage in enumerate(previous):
        holders = [holder for holder in stage.holders if holder in search.members or position == 0]
        drafts.append(_Draft(holders, stage_cost(cutter.model, stage.blocks, is_first=position == 0)))
    placed = {holder for draft in drafts for holder in draft.holders}
    joiners = sorted(
        (index for index in search.members if index not in placed), key=lambda index: index != search.first
    )

    def time_of(draft: _Draft) -> float:
        return draft.cost / cutter.speed(tuple(draft.holders)) if draft.holders else math.inf

    def num_held() -> int:
        return sum(bool(draft.holders) for draft in drafts)

    # A stage gives up holders while the pool has room for more stages.
    while shared := [draft for draft in drafts if len(draft.holders) > 1]:
        if search.replicate and num_held() + len(joiners) >= num_stages:
            break
        quickest = min(shared, key=time_of)
        spare = [holder for holder in quickest.holders if holder != search.first][-1]
        quickest.holders.remove(spare)
        joiners.append(spare)

    for joiner in joiners:
        if num_held() >= num_stages:
            if search.replicate:
                held = [draft for draft in drafts if draft.holders]
                (held[0] if joiner == search.first else max(held, key=time_of)).holders.append(joiner)
            continue
        position = max(range(len(drafts)), key=lambda position: time_of(drafts[position]))
        slowest = drafts[position]
        if not slowest.holders:
            slowest.holders.append(joiner)
            continue
        cost = slowest.cost * cutter.speed((joiner,)) / cutter.speed((joiner, *slowest.holders))
        slowest.cost -= cost
        drafts.insert(position if joins_before and position > 0 else position + 1, _Draft([joiner], cost))
    return drafts
