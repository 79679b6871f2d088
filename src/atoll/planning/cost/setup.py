"""What is planned: the work of a step, the devices of an island, and one way to run it there."""

from dataclasses import dataclass
from functools import cached_property

from atoll.config.layout import Degrees
from atoll.parallel.pipeline.presets import owners
from atoll.planning.cost.links import GroupLinks
from atoll.planning.hardware.machines import Cluster, Machine
from atoll.planning.shape import ModelShape


@dataclass(frozen=True, eq=False)
class StepWorkload:
    shape: ModelShape
    row: float
    """The mean tokens of a row."""
    reach: float
    """The length of a mean token's row."""
    longest_row: int
    lora: int = 0
    trains_ends: bool = True
    optimizer: str = "adamw"
    has_dropout: bool = False
    is_compiled: bool = False
    balances: bool = False
    copies: int = 0
    """Further fp32 ones of what is trained, for syncing or a sweep."""

    @property
    def moments(self) -> int:
        return 2 * (self.optimizer == "adamw")

    @property
    def packs(self) -> bool:
        return self.shape.packs and not self.has_dropout

    def adapter_values(self, tp: int) -> float:
        """In one block."""
        return self.lora * sum((each.outer + each.part(tp)) * each.copies for each in self.shape.matrices)

    @cached_property
    def trained(self) -> float:
        shape = self.shape
        if not self.lora:
            return shape.parameters
        return shape.blocks * self.adapter_values(1) + self.trains_ends * shape.vocabulary * shape.width * 2


@dataclass(frozen=True, eq=False)
class IslandHardware:
    """Its ranks run through the cluster's groups in order."""

    cluster: Cluster
    rows: int
    in_fleet: bool = False

    @cached_property
    def size(self) -> int:
        return self.cluster.devices

    @cached_property
    def per_machine(self) -> int:
        return min(min(group.machine.devices, group.devices) for group in self.cluster.groups)

    def places(self, pp: int) -> list[Machine]:
        """By rank of the pipeline. There are fewer than `pp` if a stage would lie in two groups."""
        return [group.machine for group in self.cluster.groups for _ in range(group.devices * pp // self.size)]

    def team(self, machine: Machine, size: int, stride: int) -> GroupLinks:
        per_machine = self.size if self.size <= self.per_machine else self.per_machine
        return GroupLinks(machine, size, stride, per_machine, self.cluster.is_rail_only)


@dataclass(frozen=True)
class Setup:
    degrees: Degrees
    batches: int = 1
    """Micro-batches in a step."""
    recompute: float = 0.0
    """The share of forward that is done again."""
    weight_shards: int = 1
    gradient_shards: int = 1
    pipeline: str = "1f1b"
    chunks: int = 1
    overlap: str = "none"
    sequence: bool = True
    splits_rows: bool = False
    zeropp: frozenset[str] = frozenset()
    spread: bool = False
    stages: tuple[int, ...] = ()
    """If they are given."""
    cp_method: str = "auto"

    @cached_property
    def owners(self) -> tuple[int, ...]:
        return owners(self.pipeline, self.degrees.pp, self.chunks)

    @property
    def row_parts(self) -> int:
        return self.degrees.cp if self.splits_rows else 1

    def own_rows(self, island: IslandHardware) -> int:
        """Of the busiest process."""
        return -(-island.rows * self.row_parts // self.degrees.groups)
