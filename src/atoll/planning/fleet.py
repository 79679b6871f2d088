"""The ways to divide a cluster into islands, and the fastest setups of each."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.config.sweep import checked_variants
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.memory_model import FP32_BYTES
from atoll.planning.cost.setup import IslandHardware, StepWorkload
from atoll.planning.cost.step import StepCost
from atoll.planning.hardware.machines import GBIT, Cluster, MachineGroup, NetworkLink
from atoll.planning.search import LayoutSearch
from atoll.training.executors.sharded import flags

if TYPE_CHECKING:  # Whatever concerns synchronization imports torch, which a plan for one island does without.
    from atoll.planning.simulate.sync import SimulatedExchange

_MAX_ISLANDS = 256
_FAST_NETWORK = 100 * GBIT
_MAX_FLEET_LAYOUTS = 3


class PlannedIsland(NamedTuple):
    """One kind of island, of which a fleet has `replicas`."""

    island: IslandHardware
    replicas: int
    cost: StepCost

    @property
    def per_machine(self) -> int:
        return min(max(self.island.first_machine.devices // self.island.size, 1), self.replicas)

    @property
    def failure_domains(self) -> int:
        """How many sets of these islands fail independently. Islands on one machine fail together."""
        return -(-self.replicas // self.per_machine)


@dataclass(frozen=True)
class PlannedFleet:
    members: tuple[PlannedIsland, ...]
    exchange: "SimulatedExchange | None" = None
    """None for a single island."""

    @property
    def seconds(self) -> float:
        return self.exchange.step_s if self.exchange else self.members[0].cost.seconds

    @property
    def size(self) -> int:
        return sum(member.replicas for member in self.members)

    @property
    def groups(self) -> list[MachineGroup]:
        return [
            MachineGroup(group.machine, member.replicas * group.devices)
            for member in self.members
            for group in member.island.cluster.groups
        ]

    @property
    def tightest(self) -> StepCost:
        """The cost of the island that is nearest to its memory limit."""
        return max((member.cost for member in self.members), key=lambda cost: cost.memory_share)


Partition = list[tuple[Cluster, int]]
"""The devices of each kind of island, and how many such islands there are."""


def rank_fleets(
    config: PlanConfig, work: StepWorkload, cluster: Cluster, batch: int, degrees: Degrees | None, may_divide: bool
) -> list[PlannedFleet]:
    """Those that fit, the fastest first, or else the one that comes nearest. `degrees` are each island's."""
    if config.first_islands > 1:
        partitions = [_partition_into(cluster, config.first_islands)]
    else:
        partitions = _candidate_partitions(config, cluster, may_divide and not degrees)
    fleets = []
    refusals = []
    for partition in partitions:
        try:
            fleets += _plan_partition(config, work, cluster, partition, batch, degrees)
        except UserError as error:
            refusals.append(error)
    if not fleets:
        raise refusals[0]
    fitting = sorted((fleet for fleet in fleets if fleet.tightest.fits), key=lambda fleet: fleet.seconds)
    return fitting or [min(fleets, key=lambda fleet: fleet.tightest.memory_share)]


def machines_as_islands(config: PlanConfig, work: StepWorkload, cluster: Cluster, batch: int) -> PlannedFleet | None:
    """The fastest fleet in which each machine is an island. None unless each holds the model in memory."""
    sizes = [min(group.machine.devices, group.devices) for group in cluster.groups]
    fleets = _plan_partition(config, work, cluster, _partition(cluster, sizes), batch, None)
    fitting = [fleet for fleet in fleets if fleet.tightest.fits and fleet.exchange]
    return min(fitting, key=lambda fleet: fleet.seconds, default=None)


def fleet_of(config: PlanConfig, work: StepWorkload, cluster: Cluster, members: list[PlannedIsland]) -> PlannedFleet:
    fleet_config = _fleet_config(config, sum(member.replicas for member in members))
    return PlannedFleet(tuple(members), _exchange(fleet_config, work, cluster, members))


def share_batch(batch: int, speeds: list[float], counts: list[int]) -> list[int]:
    """The most samples that an island of each kind takes, so that the last finishes soonest. Each has at least one."""
    total_speed = sum(speed * count for speed, count in zip(speeds, counts, strict=True))
    shares = [max(int((batch - sum(counts)) * speed / total_speed), 1) for speed in speeds]
    while sum(share * count for share, count in zip(shares, counts, strict=True)) < batch:
        soonest = min(range(len(shares)), key=lambda kind: (shares[kind] + 1) / speeds[kind])
        shares[soonest] += 1
    return shares


def _partition(cluster: Cluster, island_sizes: list[int]) -> Partition:
    """Each group of machines is cut into islands of its size."""
    return [
        (replace(cluster, groups=(MachineGroup(group.machine, size),)), group.devices // size)
        for group, size in zip(cluster.groups, island_sizes, strict=True)
    ]


def _partition_into(cluster: Cluster, num_islands: int) -> Partition:
    groups = cluster.groups
    if num_islands > _MAX_ISLANDS:
        raise UserError(f"The planner takes up to {_MAX_ISLANDS} islands, not {num_islands:,}.")
    size, left_over = divmod(cluster.devices, num_islands)
    if not left_over and all(group.devices % size == 0 for group in groups):
        return _partition(cluster, [size] * len(groups))
    if num_islands == len(groups):
        return _partition(cluster, [group.devices for group in groups])
    raise UserError(f"{cluster} cannot be divided into {num_islands} equal islands, or into one of each kind.")


def _candidate_partitions(config: PlanConfig, cluster: Cluster, may_divide: bool) -> list[Partition]:
    """One island, one for each kind of machine, one for each machine, and the fastest kind of machine alone."""
    groups = cluster.groups
    may_be_alone = config.sync in ("auto", "exact")
    partitions: list[Partition] = [[(cluster, 1)]] if may_be_alone else []
    if may_divide:
        if len(groups) > 1:
            partitions.append(_partition(cluster, [group.devices for group in groups]))
        is_slow = any(group.machine.inter_node.bytes_per_s < _FAST_NETWORK for group in groups)
        machine_sizes = [min(group.machine.devices, group.devices) for group in groups]
        are_whole = all(group.devices % size == 0 for group, size in zip(groups, machine_sizes, strict=True))
        num_machines = cluster.num_machines
        if (is_slow or config.faults or not may_be_alone) and are_whole and len(groups) < num_machines <= _MAX_ISLANDS:
            partitions.append(_partition(cluster, machine_sizes))
        if may_be_alone and len(groups) > 1 and not config.devices:
            # The other machines may cost more time than they save.
            fastest = max(groups, key=lambda group: group.devices * group.machine.matmul_flops)
            partitions += _candidate_partitions(config, replace(cluster, groups=(fastest,)), may_divide)
    if not partitions:
        raise UserError(f"--sync {config.sync} is between islands. Say how many with --islands.")
    return partitions


def _plan_partition(
    config: PlanConfig, work: StepWorkload, cluster: Cluster, partition: Partition, batch: int, degrees: Degrees | None
) -> list[PlannedFleet]:
    num_islands = sum(count for _, count in partition)
    first_kind, _ = partition[0]
    if num_islands == 1:
        island = IslandHardware(first_kind, batch)
        costs = _best_costs(config, work, island, degrees, config.top)
        return [PlannedFleet((PlannedIsland(island, 1, cost),)) for cost in costs]

    from atoll.training.memory.sync_copies import num_sync_copies

    fleet_config = _fleet_config(config, num_islands)
    work = replace(work, num_sync_copies=num_sync_copies(fleet_config, work.num_state_tensors(is_sharded=False)))
    if batch < num_islands and not config.is_federated:
        raise UserError(f"--batch {batch} has fewer samples than there are islands, which are {num_islands}.")
    if len(partition) == 1:
        island = IslandHardware(first_kind, batch if config.is_federated else -(-batch // num_islands), in_fleet=True)
        costs = _best_costs(config, work, island, degrees, min(config.top, _MAX_FLEET_LAYOUTS))
        choices = [[PlannedIsland(island, num_islands, cost)] for cost in costs]
    else:
        choices = [_plan_unequal_islands(config, work, partition, batch, degrees)]
    return [PlannedFleet(tuple(members), _exchange(fleet_config, work, cluster, members)) for members in choices]


def _fleet_config(config: PlanConfig, num_islands: int) -> TrainConfig:
    """The config that `train` would get, once it has passed `train`'s checks."""
    from atoll.training.sync_options import check_fleet

    fleet_config = config.as_training(islands=num_islands, min_islands=None, steps=config.steps or 1, epochs=None)
    if config.sweep and config.sync == "auto":
        fleet_config = replace(fleet_config, sync="exact")
    check_fleet(fleet_config, len(checked_variants(fleet_config)))
    return fleet_config


def _best_costs(
    config: PlanConfig, work: StepWorkload, island: IslandHardware, degrees: Degrees | None, top: int
) -> list[StepCost]:
    search = LayoutSearch(work, island, config)
    if not degrees:
        return search.rank_layouts(top)
    if degrees.size != island.size:
        raise UserError(
            f"--layout {degrees} has {degrees.size:,} processes, and an island has {island.cluster}. "
            "Give a multiple of that as --devices, or leave it out."
        )
    return [search.cost_of_layout(flags.check_degrees(config, degrees))]


def _plan_unequal_islands(
    config: PlanConfig, work: StepWorkload, partition: Partition, batch: int, degrees: Degrees | None
) -> list[PlannedIsland]:
    """The batch is shared by speed: first by the devices' FLOP/s, and then by the times that those shares took."""
    counts = [count for _, count in partition]
    speeds = [devices.devices * devices.groups[0].machine.matmul_flops for devices, _ in partition]
    for _ in range(2):
        shares = [batch] * len(partition) if config.is_federated else share_batch(batch, speeds, counts)
        members = []
        for (devices, count), share in zip(partition, shares, strict=True):
            island = IslandHardware(devices, share, in_fleet=True)
            members.append(PlannedIsland(island, count, _best_costs(config, work, island, degrees, 1)[0]))
        speeds = [member.island.batch_size / member.cost.seconds for member in members]
    return members


def _exchange(
    config: TrainConfig, work: StepWorkload, cluster: Cluster, members: list[PlannedIsland]
) -> "SimulatedExchange":
    from atoll.planning.simulate.sync import SimulatedIsland, simulate_exchange
    from atoll.training.sync_options import wanted_sync

    islands = []
    for island, replicas, cost in members:
        machine = island.first_machine
        if island.size == 1:
            overlap_s = cost.passes[0].backward + cost.passes[0].weights
            relay_s = 0.0
        else:  # A sharded island's weights pass through its first rank, there and back.
            link = machine.intra_node if island.size <= machine.devices else machine.inter_node
            rate = machine.link_efficiency * min(link.bytes_per_s, machine.host_bytes_per_s)
            overlap_s = 0.0
            relay_s = 2 * FP32_BYTES * work.num_trainable / rate
        islands.append(SimulatedIsland(machine, replicas, cost.seconds, overlap_s, relay_s))
    return simulate_exchange(work, islands, _slowest_link(cluster, members), wanted_sync(config))


def _slowest_link(cluster: Cluster, members: list[PlannedIsland]) -> NetworkLink:
    """Islands talk through sockets, and share their machine's and their site's links."""
    links = []
    sites = [member.island.first_machine.site for member in members]
    for member in members:
        machine = member.island.first_machine
        links.append(machine.socket)
        if len(members) > 1 or member.failure_domains > 1:
            rate = machine.link_efficiency * machine.inter_node.bytes_per_s / member.per_machine
            links.append(NetworkLink(rate, machine.inter_node.latency_s))
        if len(set(sites)) > 1:
            at_site = sum(other.replicas for other, site in zip(members, sites, strict=True) if site == machine.site)
            links.append(replace(cluster.between_sites, bytes_per_s=cluster.between_sites.bytes_per_s / at_site))
    return NetworkLink(min(link.bytes_per_s for link in links), max(link.latency_s for link in links))
