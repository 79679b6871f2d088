"""The ring of a pool: its devices, the stages that the real placement gives them, and the hops between those."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

from atoll.config.pool import PoolCodec
from atoll.parallel.pool.placement import ModelCosts, PoolMachine, Stage, fits, place, stage_bytes
from atoll.planning.cost.links import link_between
from atoll.planning.hardware.machines import Cluster, Machine, NetworkLink

if TYPE_CHECKING:  # The codecs import torch, which a plan for one machine does without.
    from atoll.codecs.activations import ActivationFormat

MAX_POOL_DEVICES = 64


@dataclass(frozen=True)
class PoolHardware:
    """Each device is an island of its own."""

    cluster: Cluster

    @cached_property
    def devices(self) -> list[Machine]:
        return [group.machine for group in self.cluster.groups for _ in range(group.devices)]

    @cached_property
    def links(self) -> list[list[NetworkLink]]:
        indices = range(len(self.devices))
        return [[self._link(sender, receiver) for receiver in indices] for sender in indices]

    def place(self, machines: list[PoolMachine], model: ModelCosts, max_stages: int | None = None) -> "PoolRing | None":
        byte_s = [[1 / link.bytes_per_s for link in row] for row in self.links]
        stages = place(machines, model, byte_s, max_stages=max_stages)
        return PoolRing(self, machines, model, stages) if stages else None

    @cached_property
    def _hosts(self) -> list[tuple[int, int]]:
        """Equal for the devices of one machine."""
        groups = enumerate(self.cluster.groups)
        return [(kind, index // group.machine.devices) for kind, group in groups for index in range(group.devices)]

    def _link(self, sender: int, receiver: int) -> NetworkLink:
        """Islands talk through sockets, even on one machine."""
        one = self.devices[sender]
        other = self.devices[receiver]
        if self._hosts[sender] == self._hosts[receiver]:
            return one.socket
        network = link_between(self.cluster, one, other, 1)
        rate = min(network.bytes_per_s, one.socket.bytes_per_s, other.socket.bytes_per_s)
        return NetworkLink(rate, one.socket.latency_s + network.latency_s)


@dataclass(frozen=True)
class PoolRing:
    hardware: PoolHardware
    machines: list[PoolMachine]
    model: ModelCosts
    stages: list[Stage]

    @cached_property
    def hops(self) -> list[NetworkLink]:
        """From each stage to the next, and from the last to the first. A single stage has none."""
        if len(self.stages) == 1:
            return []
        following = [*self.stages[1:], self.stages[0]]
        return [self.slowest_link(one, other) for one, other in zip(self.stages, following, strict=True)]

    def slowest_link(self, one: Stage, other: Stage) -> NetworkLink:
        pairs = product(one.holders, other.holders)
        links = [self.hardware.links[sender][receiver] for sender, receiver in pairs if sender != receiver]
        return NetworkLink(min(link.bytes_per_s for link in links), max(link.latency_s for link in links))

    def num_bytes(self, position: int) -> int:
        return stage_bytes(self.model, self.stages[position].blocks, is_first=position == 0)

    def offloaders(self, position: int) -> list[int]:
        stage = self.stages[position]
        return [
            holder
            for holder in stage.holders
            if not fits(self.machines[holder], self.model, stage.blocks, is_first=position == 0)
        ]

    def codec(self, given: PoolCodec, values_per_s: float) -> "ActivationFormat":
        """The format under `--pool-codec`. `values_per_s` is what a stage would send if no link made it wait."""
        from atoll.codecs.activations import choose_training_format

        if given != "auto":
            return given
        if not self.hops:
            return "fp32"
        return choose_training_format(min(hop.bytes_per_s for hop in self.hops), values_per_s)

    def send_s(self, codec: "ActivationFormat", tokens: float, hidden_size: int) -> list[float]:
        """For each hop, the time for which one payload occupies it."""
        from atoll.codecs.activations import payload_bytes

        num_bytes = payload_bytes(codec, max(round(tokens), 1), hidden_size)
        return [num_bytes / hop.bytes_per_s for hop in self.hops]

    @property
    def latency_s(self) -> float:
        """Once round the ring."""
        return sum(hop.latency_s for hop in self.hops)


def pipeline_s(num_items: int, period_s: float, round_trip_s: float, max_in_flight: int) -> float:
    """The time for items that enter a pipeline once a period, while fewer than `max_in_flight` are in it."""
    num_rounds, num_left = divmod(num_items - 1, max_in_flight)
    return round_trip_s + num_rounds * max(round_trip_s, max_in_flight * period_s) + num_left * period_s
