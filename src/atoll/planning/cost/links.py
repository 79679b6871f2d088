"""The time of collectives and point-to-point transfers, within machines and between them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from atoll.planning.hardware.machines import CPU_COPIES, Cluster, Machine, NetworkLink


class Transfer(NamedTuple):
    seconds: float = 0.0
    num_bytes: float = 0.0
    """What one rank sends."""
    num_messages: float = 0.0

    def __add__(self, other: "Transfer") -> "Transfer":  # type: ignore[override]
        return Transfer(
            self.seconds + other.seconds, self.num_bytes + other.num_bytes, self.num_messages + other.num_messages
        )

    def times(self, count: float) -> "Transfer":
        return Transfer(self.seconds * count, self.num_bytes * count, self.num_messages * count)

    def cpu_s(self, machine: Machine) -> float:
        """On a CPU, the cores that compute also copy the bytes, so overlap cannot hide this time."""
        if not machine.is_cpu:
            return 0.0
        copying_s = CPU_COPIES * self.num_bytes / machine.memory_bytes_per_s
        return copying_s + self.num_messages * machine.transfer_overhead_s

    def exposed_s(self, compute_s: float, machine: Machine) -> float:
        """The time that the transfer adds to `compute_s` of overlapping compute."""
        slowdown_s = self.cpu_s(machine) if machine.is_cpu else machine.interference * min(self.seconds, compute_s)
        return max(slowdown_s, self.seconds - compute_s)


NO_TRANSFER = Transfer()


@dataclass(frozen=True)
class GroupLinks:
    """A process group of every `stride`-th rank. All such groups transfer at once, and share the network."""

    machine: Machine
    size: int
    stride: int
    ranks_per_machine: int
    is_rail_only: bool

    @cached_property
    def local_size(self) -> int:
        """The fewest members that a machine has."""
        if self.ranks_per_machine % self.stride:
            return 1
        return math.gcd(self.ranks_per_machine // self.stride, self.size)

    def all_gather(self, whole_bytes: float) -> Transfer:
        """A reduce-scatter costs the same."""
        local = self.local_size
        num_machines = self.size // local
        local_bytes = whole_bytes * (local - 1) / local
        remote_bytes = whole_bytes * (num_machines - 1) / self.size
        is_on_rail = self.ranks_per_machine % self.stride == 0 or self.stride % self.ranks_per_machine == 0
        return self._transfer(local_bytes, local - 1, remote_bytes, num_machines - 1, is_on_rail)

    def all_reduce(self, whole_bytes: float) -> Transfer:
        return self.all_gather(whole_bytes).times(2)

    def all_to_all(self, bytes_per_peer: float) -> Transfer:
        local = self.local_size - 1
        remote = self.size - self.local_size
        return self._transfer(
            bytes_per_peer * local, min(local, 1), bytes_per_peer * remote, min(remote, 1), is_on_rail=not local
        )

    def ring(self, bytes_per_hop: float) -> Transfer:
        """A ring runs at the speed of its slowest link."""
        hops = self.size - 1
        if self.local_size == self.size:
            return self._transfer(bytes_per_hop * hops, hops, 0, 0, is_on_rail=True)
        return self._transfer(0, 0, bytes_per_hop * hops, hops, is_on_rail=self.local_size == 1)

    def _transfer(
        self, local_bytes: float, local_messages: int, remote_bytes: float, remote_messages: int, is_on_rail: bool
    ) -> Transfer:
        machine = self.machine
        local_rate = machine.link_efficiency * machine.intra_node.bytes_per_s
        remote_rate = _network_bytes_per_s(machine, self.ranks_per_machine)
        # On a rail-only network, bytes for another rail first cross their own machine.
        detour_bytes = remote_bytes if self.is_rail_only and not is_on_rail else 0
        seconds = (local_bytes + detour_bytes) / local_rate + remote_bytes / remote_rate
        seconds += local_messages * machine.intra_node.latency_s + remote_messages * machine.inter_node.latency_s
        return Transfer(seconds, local_bytes + remote_bytes, local_messages + remote_messages)


def link_between(cluster: Cluster, first: Machine, second: Machine, num_senders: int) -> NetworkLink:
    """The link that each of `num_senders` ranks has between two machines, or two sets of machines."""
    rate = min(_network_bytes_per_s(machine, min(num_senders, machine.devices)) for machine in (first, second))
    latency_s = max(first.inter_node.latency_s, second.inter_node.latency_s)
    if first.site == second.site:
        return NetworkLink(rate, latency_s)
    wide_area = cluster.between_sites
    wide_area_rate = first.link_efficiency * wide_area.bytes_per_s / num_senders
    return NetworkLink(min(rate, wide_area_rate), max(latency_s, wide_area.latency_s))


def _network_bytes_per_s(machine: Machine, num_senders: int) -> float:
    """For one rank. A GPU has only its own part of the network, however few are used."""
    num_shares = num_senders if machine.is_cpu else machine.devices
    return machine.link_efficiency * machine.inter_node.bytes_per_s / num_shares
