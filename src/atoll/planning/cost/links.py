"""How long a team's transfers take: within a machine first, and then across."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from atoll.planning.hardware.machines import CPU_COPIES, Cluster, Machine, NetworkLink


class Transfer(NamedTuple):
    seconds: float = 0.0
    num_bytes: float = 0.0
    """That one process sends."""
    trips: float = 0.0

    def __add__(self, other: "Transfer") -> "Transfer":  # type: ignore[override]
        return Transfer(self.seconds + other.seconds, self.num_bytes + other.num_bytes, self.trips + other.trips)

    def times(self, count: float) -> "Transfer":
        return Transfer(self.seconds * count, self.num_bytes * count, self.trips * count)

    def toll_s(self, machine: Machine) -> float:
        copies_s = CPU_COPIES * self.num_bytes / machine.memory_bytes_per_s
        return copies_s + self.trips * machine.transfer_s if machine.is_cpu else 0.0

    def beyond(self, compute_s: float, machine: Machine) -> float:
        """What it adds to so much compute that runs beside it."""
        toll_s = self.toll_s(machine) if machine.is_cpu else machine.interference * min(self.seconds, compute_s)
        return max(toll_s, self.seconds - compute_s)


@dataclass(frozen=True)
class GroupLinks:
    """Every `stride`-th rank. All such teams transfer at once, and share their machines' networks."""

    machine: Machine
    size: int
    stride: int
    per_machine: int
    is_rail_only: bool

    @cached_property
    def near(self) -> int:
        """How many members a machine has, at least."""
        return math.gcd(self.per_machine // self.stride, self.size) if self.per_machine % self.stride == 0 else 1

    @cached_property
    def _lines(self) -> tuple[NetworkLink, NetworkLink]:
        machine = self.machine
        share = self.machine.link_share
        inside = share * machine.inside.bytes_per_s
        outside = share * machine.outside.bytes_per_s / self._senders
        return NetworkLink(inside, machine.inside.latency_s), NetworkLink(outside, machine.outside.latency_s)

    @property
    def _senders(self) -> int:
        """A GPU has its part of the network, however few are used."""
        return self.per_machine if self.machine.is_cpu else self.machine.devices

    def gather(self, whole_bytes: float) -> Transfer:
        """Or a sum that is scattered."""
        near = self.near
        far = self.size // self.near
        inside = whole_bytes * (near - 1) / near
        outside = whole_bytes * (far - 1) / self.size
        is_aligned = self.per_machine % self.stride == 0 or self.stride % self.per_machine == 0
        return self._move(inside, near - 1, outside, far - 1, is_aligned)

    def all_reduce(self, whole_bytes: float) -> Transfer:
        return self.gather(whole_bytes).times(2)

    def all_to_all(self, each_bytes: float) -> Transfer:
        near = self.near - 1
        far = self.size - self.near
        return self._move(each_bytes * near, min(near, 1), each_bytes * far, min(far, 1), is_aligned=not near)

    def ring(self, each_bytes: float) -> Transfer:
        """It runs at its slowest link."""
        hops = self.size - 1
        if self.near == self.size:
            return self._move(each_bytes * hops, hops, 0, 0, True)
        return self._move(0, 0, each_bytes * hops, hops, is_aligned=self.near == 1)

    def _move(self, inside: float, near_trips: int, outside: float, far_trips: int, is_aligned: bool) -> Transfer:
        near, far = self._lines
        detour = outside * (self.is_rail_only and not is_aligned)
        seconds = (inside + detour) / near.bytes_per_s + outside / far.bytes_per_s
        seconds += near_trips * near.latency_s + far_trips * far.latency_s
        return Transfer(seconds, inside + outside, near_trips + far_trips)


def line_between(cluster: Cluster, first: Machine, second: Machine, senders: int) -> NetworkLink:
    """For each of so many processes of two machines, or of two sets of machines."""
    rates = [
        m.link_share * m.outside.bytes_per_s / (min(senders, m.devices) if m.is_cpu else m.devices)
        for m in (first, second)
    ]
    latency_s = max(first.outside.latency_s, second.outside.latency_s)
    if first.site == second.site:
        return NetworkLink(min(rates), latency_s)
    sites = cluster.between_sites
    return NetworkLink(min(*rates, first.link_share * sites.bytes_per_s / senders), max(latency_s, sites.latency_s))
