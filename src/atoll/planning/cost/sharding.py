"""What keeping weights and gradients in shards moves, for each block and for each end of the model."""

from functools import lru_cache
from typing import NamedTuple

from atoll.config.layout import Degrees
from atoll.planning.cost.links import GroupLinks, Transfer
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Machine


class ShardingTraffic(NamedTuple):
    gather: Transfer
    regather: Transfer
    """For backward."""
    add: Transfer
    """These three are for each use."""
    last_add: Transfer
    refresh: Transfer
    """These two are for each step."""


class _Key(NamedTuple):
    degrees: Degrees
    weight_shards: int
    gradient_shards: int
    zeropp: frozenset[str]


def unit_moves(
    work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine
) -> tuple[ShardingTraffic, ShardingTraffic]:
    """Of a block, and of the embedding or the head."""
    return _both(work, island, _Key(setup.degrees, setup.weight_shards, setup.gradient_shards, setup.zeropp), machine)


@lru_cache(maxsize=1 << 12)
def _both(
    work: StepWorkload, island: IslandHardware, key: _Key, machine: Machine
) -> tuple[ShardingTraffic, ShardingTraffic]:
    shape = work.shape
    degrees = key.degrees
    trains = work.optimizer != "zo"
    parts = [
        _moves(island, key, machine, shape.values(degrees.tp, False), 1, trains and not work.lora),
        _moves(island, key, machine, shape.values(degrees.tp, True) / degrees.ep, degrees.ep, trains and not work.lora),
        _moves(island, _Key(degrees, 1, 1, frozenset()), machine, work.adapter_values(degrees.tp), 1, trains),
    ]
    end = _moves(island, key, machine, shape.vocabulary * shape.width / degrees.tp, 1, trains and work.trains_ends)
    return ShardingTraffic(*(sum(each, Transfer()) for each in zip(*parts, strict=True))), end


def _moves(
    island: IslandHardware, key: _Key, machine: Machine, values: float, apart: int, is_trained: bool
) -> ShardingTraffic:
    """The nearest `apart` sharers hold other values."""
    if not values:
        return ShardingTraffic(*[Transfer()] * 5)
    degrees = key.degrees
    stride = key.degrees.tp * apart
    weights, gradients, sharers = (
        max(n // apart, 1) for n in (key.weight_shards, key.gradient_shards, degrees.sharers)
    )

    def team(size: int, within: int = 1) -> GroupLinks:
        return island.team(machine, size // within, stride * within)

    def coded(team: GroupLinks, count: float, plain: float, code: float | None) -> Transfer:
        """Between machines if there are several, and otherwise within the one."""
        if code is None or team.near == team.size:
            return team.gather(count * (code or plain))
        near = island.team(machine, team.near, team.stride)
        return near.gather(count * (plain - code)) + team.gather(count * code)

    weight_code, gradient_code = (
        size if name in key.zeropp else None for name, size in (("weights", 1), ("gradients", 0.5))
    )
    gather = regather = coded(team(weights), values, machine.itemsize, weight_code)
    if "secondary" in key.zeropp and (near := team(weights).near) < weights:
        regather = team(near).gather(values * machine.itemsize)
    if not is_trained:
        return ShardingTraffic(gather, regather, *[Transfer()] * 3)
    last_add = coded(team(sharers, gradients), values / gradients, 4, gradient_code)
    last_add += island.team(machine, degrees.dp, degrees.tp * degrees.sharers).all_reduce(4 * values / sharers)
    refresh = coded(team(sharers, weights), values / weights, machine.itemsize, weight_code)
    return ShardingTraffic(gather, regather, coded(team(gradients), values, 4, gradient_code), last_add, refresh)
