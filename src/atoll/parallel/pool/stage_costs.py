"""What a pipeline stage costs the machines of a pool, in memory and in time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Links = Sequence[Sequence[float]]
"""`links[i][j]` is the seconds that a byte takes from machine i to machine j."""


@dataclass(frozen=True)
class PoolMachine:
    memory_bytes: float
    """Memory available for a stage."""
    speed: float
    """Compute speed, relative to the other machines. It must be positive."""
    offloads: bool = False
    """Whether it may keep on disk what does not fit."""


@dataclass(frozen=True)
class ModelCosts:
    """The bytes that holding each part takes, and its relative compute. The ends are the embedding and the head."""

    block_bytes: Sequence[int]
    block_costs: Sequence[float]
    ends_bytes: int
    ends_cost: float
    offload_slowdown: float = 1.7
    offload_min_bytes: int = 0
    """Memory that a machine needs even when it offloads."""


@dataclass(frozen=True)
class Stage:
    blocks: range
    holders: tuple[int, ...]
    """Indices into the machines."""


def stage_bytes(model: ModelCosts, blocks: range, *, is_first: bool) -> int:
    """The bytes that each holder keeps. The first stage has the ends too."""
    ends_bytes = model.ends_bytes if is_first else 0
    return ends_bytes + sum(model.block_bytes[block] for block in blocks)


def stage_cost(model: ModelCosts, blocks: range, *, is_first: bool) -> float:
    ends_cost = model.ends_cost if is_first else 0.0
    return ends_cost + math.fsum(model.block_costs[block] for block in blocks)


def fits(machine: PoolMachine, model: ModelCosts, blocks: range, *, is_first: bool) -> bool:
    """Whether the machine holds such a stage in memory. A holder for which this is false must offload."""
    return stage_bytes(model, blocks, is_first=is_first) <= machine.memory_bytes


def stage_times(machines: Sequence[PoolMachine], model: ModelCosts, stages: Sequence[Stage]) -> list[float]:
    """Each stage's cost over the summed speed of its holders, with the slowdown of those that offload."""
    times = []
    for position, stage in enumerate(stages):
        is_first = position == 0
        speeds = []
        for holder in stage.holders:
            machine = machines[holder]
            in_memory = fits(machine, model, stage.blocks, is_first=is_first)
            speeds.append(machine.speed if in_memory else machine.speed / model.offload_slowdown)
        times.append(stage_cost(model, stage.blocks, is_first=is_first) / math.fsum(speeds))
    return times
