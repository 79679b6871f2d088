"""The ways to make islands of a cluster, and the fastest setups of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.planning.cost.setup import IslandHardware, StepWorkload
from atoll.planning.cost.step import StepCost
from atoll.planning.hardware.machines import GBIT, Cluster, MachineGroup, NetworkLink
from atoll.planning.search import price_layout, rank_layouts
from atoll.training.executors.sharded import flags

if TYPE_CHECKING:
    from atoll.planning.simulate.sync import SimulatedExchange

_MAX_ISLANDS = 256
_FAST_NETWORK = 100 * GBIT


class PlannedIsland(NamedTuple):
    """Equal islands."""

    island: IslandHardware
    copies: int
    price: StepCost

    @property
    def neighbours(self) -> int:
        """How many of them one machine holds."""
        return min(max(self.island.cluster.groups[0].machine.devices // self.island.size, 1), self.copies)

    @property
    def homes(self) -> int:
        """How many sets of them fail apart. Islands on one machine fail together."""
        return -(-self.copies // self.neighbours)


@dataclass(frozen=True)
class PlannedFleet:
    members: tuple[PlannedIsland, ...]
    exchange: "SimulatedExchange | None" = None

    @property
    def seconds(self) -> float:
        return self.exchange.step_s if self.exchange else self.members[0].price.seconds

    @property
    def size(self) -> int:
        return sum(member.copies for member in self.members)

    @property
    def groups(self) -> list[MachineGroup]:
        return [
            MachineGroup(g.machine, copies * g.devices)
            for island, copies, _ in self.members
            for g in island.cluster.groups
        ]

    @property
    def tightest(self) -> StepCost:
        return max((member.price for member in self.members), key=lambda each: each.memory_bytes / each.limit_bytes)


Division = list[tuple[Cluster, int]]
"""Each kind of island, and how many there are."""


def rank_fleets(
    config: PlanConfig, work: StepWorkload, cluster: Cluster, batch: int, degrees: Degrees | None, may_divide: bool
) -> list[PlannedFleet]:
    """Those that fit, in no order, or else the one that comes nearest. `degrees` are each island's."""
    fleets = list[PlannedFleet]()
    refusals = list[UserError]()
    for division in _divisions(config, cluster, may_divide and not degrees):
        try:
            fleets += _fleets(config, work, cluster, division, batch, degrees)
        except UserError as error:
            refusals.append(error)
    if not fleets:
        raise refusals[0]
    nearest = min(fleets, key=lambda fleet: fleet.tightest.memory_bytes / fleet.tightest.limit_bytes)
    return [fleet for fleet in fleets if fleet.tightest.fits] or [nearest]


def _divisions(config: PlanConfig, cluster: Cluster, may_divide: bool) -> Iterator[Division]:
    def cut(sizes: list[int]) -> Division:
        pairs = zip(cluster.groups, sizes, strict=True)
        return [(replace(cluster, groups=(MachineGroup(g.machine, size),)), g.devices // size) for g, size in pairs]

    groups = cluster.groups
    wanted = config.first_islands
    if wanted > 1:
        if wanted > _MAX_ISLANDS:
            raise UserError(f"The planner takes up to {_MAX_ISLANDS} islands, not {wanted:,}.")
        if cluster.devices % wanted == 0 and all(group.devices % (cluster.devices // wanted) == 0 for group in groups):
            yield cut([cluster.devices // wanted] * len(groups))
        elif wanted == len(groups):
            yield cut([group.devices for group in groups])
        else:
            raise UserError(f"{cluster} cannot be divided into {wanted} equal islands, or into one of each kind.")
        return
    is_alone = config.sync in ("auto", "exact")
    found: list[Division] = [[(cluster, 1)]] * is_alone
    if may_divide:
        found += [cut([group.devices for group in groups])] * (len(groups) > 1)
        is_slow = any(group.machine.outside.bytes_per_s < _FAST_NETWORK for group in groups)
        are_whole = all(group.devices % min(group.machine.devices, group.devices) == 0 for group in groups)
        if (is_slow or config.faults or not is_alone) and are_whole:
            sizes = [min(group.machine.devices, group.devices) for group in groups]
            found += [cut(sizes)] * (len(groups) < sum(group.machines for group in groups) <= _MAX_ISLANDS)
        if is_alone and len(groups) > 1 and not config.devices:
            # The others may cost more than they give.
            strongest = max(groups, key=lambda group: group.devices * group.machine.product_flops)
            found += _divisions(config, replace(cluster, groups=(strongest,)), may_divide)
    if not found:
        raise UserError(f"--sync {config.sync} is between islands. Say how many with --islands.")
    yield from found


def _fleets(
    config: PlanConfig, work: StepWorkload, cluster: Cluster, division: Division, batch: int, degrees: Degrees | None
) -> list[PlannedFleet]:
    def ranked(island: IslandHardware, top: int) -> list[StepCost]:
        if not degrees:
            return rank_layouts(work, island, config, top)
        if degrees.size != island.size:
            raise UserError(
                f"--layout {degrees} has {degrees.size:,} processes, and an island has {island.cluster}. "
                "Give a multiple of that as --devices, or leave it out."
            )
        return [price_layout(work, island, config, flags.check_degrees(config, degrees))]

    if (size := sum(count for _, count in division)) == 1:
        island = IslandHardware(division[0][0], batch)
        return [PlannedFleet((PlannedIsland(island, 1, price),)) for price in ranked(island, config.top)]

    from atoll.training.sweep_runs import checked_variants
    from atoll.training.sync_options import check_fleet, wanted_sync

    fleet_config = config.as_training(islands=size, min_islands=None, steps=config.steps or 1, epochs=None)
    if config.sweep and config.sync == "auto":
        fleet_config = replace(fleet_config, sync="exact")
    check_fleet(fleet_config, len(checked_variants(fleet_config)))
    choice = wanted_sync(fleet_config)
    work = replace(work, copies=choice.copies(size) if choice else int(work.optimizer != "zo"))
    if batch < size and not config.is_federated:
        raise UserError(f"--batch {batch} has fewer rows than there are islands, which are {size}.")
    if len(division) == 1:
        island = IslandHardware(division[0][0], batch if config.is_federated else -(-batch // size), in_fleet=True)
        options = [[PlannedIsland(island, size, price)] for price in ranked(island, min(config.top, 3))]
    else:
        # Rows go by speed: first by the devices' rates, and then by the times that those rows took.
        speeds = [part.devices * part.groups[0].machine.product_flops for part, _ in division]
        for _ in range(2):
            rows = (
                [batch] * len(division) if config.is_federated else share_rows(batch, speeds, [n for _, n in division])
            )
            islands = [IslandHardware(part, own, in_fleet=True) for (part, _), own in zip(division, rows, strict=True)]
            members = [
                PlannedIsland(each, count, ranked(each, 1)[0])
                for each, (_, count) in zip(islands, division, strict=True)
            ]
            speeds = [member.island.rows / member.price.seconds for member in members]
        options = [members]
    return [PlannedFleet(tuple(members), _exchange(fleet_config, work, cluster, members)) for members in options]


def share_rows(batch: int, speeds: list[float], counts: list[int]) -> list[int]:
    """The most rows of an island of each kind, so that the last ends soonest. Each has at least one."""
    total = sum(speed * count for speed, count in zip(speeds, counts, strict=True))
    rows = [max(int((batch - sum(counts)) * speed / total), 1) for speed in speeds]
    while sum(own * count for own, count in zip(rows, counts, strict=True)) < batch:
        rows[min(range(len(rows)), key=lambda kind: (rows[kind] + 1) / speeds[kind])] += 1
    return rows


def _exchange(
    config: TrainConfig, work: StepWorkload, cluster: Cluster, members: list[PlannedIsland]
) -> "SimulatedExchange":
    from atoll.planning.simulate import sync
    from atoll.training.sync_options import wanted_sync

    own = []
    for island, count, price in members:
        machine = island.cluster.groups[0].machine
        is_divided = island.size > 1
        # A divided island's weights pass through its first process, which speaks for it.
        inner = machine.inside if island.size <= machine.devices else machine.outside
        relay_s = (
            is_divided * 8 * work.trained / (machine.link_share * min(inner.bytes_per_s, machine.host_bytes_per_s))
        )
        overlap_s = 0.0 if is_divided else sum(price.passes[0][1:])
        own.append(sync.SimulatedIsland(machine, count, price.seconds, overlap_s, relay_s))
    return sync.exchange(work, own, _line(cluster, members), wanted_sync(config))


def _line(cluster: Cluster, members: list[PlannedIsland]) -> NetworkLink:
    """The slowest that an island has. Islands talk through sockets, and share their machine's and site's links."""
    lines = []
    machines = [member.island.cluster.groups[0].machine for member in members]
    for member, machine in zip(members, machines, strict=True):
        neighbours = member.neighbours
        lines.append(machine.socket)
        if len(members) > 1 or member.homes > 1:
            lines.append(
                NetworkLink(machine.link_share * machine.outside.bytes_per_s / neighbours, machine.outside.latency_s)
            )
        if len({other.site for other in machines}) > 1:
            at_site = sum(
                each.copies for each, other in zip(members, machines, strict=True) if other.site == machine.site
            )
            lines.append(replace(cluster.between_sites, bytes_per_s=cluster.between_sites.bytes_per_s / at_site))
    return NetworkLink(min(line.bytes_per_s for line in lines), max(line.latency_s for line in lines))
