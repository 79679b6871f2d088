"""Divides a pool's machines into pipelines, and the model into their stages. It does no I/O and reads no clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from atoll.parallel.pool.placement import ModelCosts, PoolMachine, Stage, missing_bytes, place
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, blocks_for
from atoll.serving.pool.messages import MachineReport, MeasuredLink
from atoll.serving.runner.budget import MIN_CACHE_BYTES, MIN_SPARE_SHARE
from atoll.serving.runner.shard_memory import ModelBytes

SERVER = 0
"""The id of the server's own machine."""
_SLACK_BYTES = 32 << 20
"""For what a process has gained between measuring its memory and loading a stage."""


@dataclass(frozen=True)
class ServingMachine:
    id: int
    report: MachineReport
    link: MeasuredLink
    """To the server."""


@dataclass(frozen=True)
class Split:
    """One pipeline: each stage's machine, and its number of blocks."""

    machines: tuple[int, ...]
    sizes: tuple[int, ...]


class Splitter:
    def __init__(self, model: ModelBytes, bytes_per_weight: float, min_tokens: int, wanted_tokens: int) -> None:
        """`model` is as the server's kernels hold it, which take `bytes_per_weight`.

        Every stage has room for a KV cache of `min_tokens`, and for up to `wanted_tokens` if the memory allows.
        """
        self._model = model
        self._bytes_per_weight = bytes_per_weight
        self._cache_sizes = [max(min_tokens, wanted_tokens)]
        while self._cache_sizes[-1] > min_tokens:
            self._cache_sizes.append(max(self._cache_sizes[-1] // 2, min_tokens))

    @property
    def needed_bytes(self) -> int:
        """For the weights and the smallest KV cache."""
        costs = self._costs(self._cache_sizes[-1])
        return costs.ends_bytes + sum(costs.block_bytes)

    def missing_bytes(self, machines: Sequence[ServingMachine]) -> int:
        return missing_bytes([self._as_placed(machine) for machine in machines], self._costs(self._cache_sizes[-1]))

    def split(self, machines: Sequence[ServingMachine], previous: Sequence[Split] = ()) -> list[Split]:
        """As many pipelines as the machines can hold, which may be none. `machines` are in the order of their arrival.

        A machine that is left over takes part of the slowest pipeline. A previous pipeline that keeps its machines
        keeps its stages too.
        """
        by_id = {machine.id: machine for machine in machines}
        intact = [split for split in previous if by_id.keys() >= set(split.machines)]
        groups = []
        for split in intact:
            members = [machine for machine in machines if machine.id in split.machines]
            groups += self._fill_groups(members)[:1]
        groups += self._fill_groups(_ungrouped(machines, groups))
        if not groups:
            return []
        for machine in _ungrouped(machines, groups):
            former = {each for split in intact if machine.id in split.machines for each in split.machines}
            own = [group for group in groups if group[0].id in former]
            min(own or groups, key=_total_speed).append(machine)

        splits = []
        for group in groups:
            ids = {machine.id for machine in group}
            closest = max(previous, key=lambda split: len(ids & set(split.machines)), default=None)
            splits.append(closest if closest and ids == set(closest.machines) else self._cut(group, closest))
        return splits

    def _fill_groups(self, machines: Sequence[ServingMachine]) -> list[list[ServingMachine]]:
        """Takes machines in turn, and closes a group as soon as it holds the model."""
        groups = []
        group: list[ServingMachine] = []
        for machine in machines:
            group.append(machine)
            if not self.missing_bytes(group):
                groups.append(group)
                group = []
        return groups

    def _cut(self, group: list[ServingMachine], previous: Split | None) -> Split:
        machines = [self._as_placed(machine) for machine in group]
        positions = {machine.id: position for position, machine in enumerate(group)}
        links = [[_byte_s(source) + _byte_s(target) for target in group] for source in group]
        previous_stages = _as_stages(previous, positions) if previous else None
        # With the first stage on the server, requests and their tokens cross no link.
        for first in (positions.get(SERVER), None):
            for num_tokens in self._cache_sizes:
                stages = place(machines, self._costs(num_tokens), links, previous_stages, False, first)
                if stages:
                    sizes = [len(stage.blocks) for stage in stages]
                    sizes[0] += 1
                    return Split(tuple(group[stage.holders[0]].id for stage in stages), tuple(sizes))
        raise AssertionError("a group holds the model")

    def _costs(self, cache_tokens: int) -> ModelCosts:
        """A stage of a server needs a block, so the first block counts as part of the embedding and the head."""
        model = self._model
        cache_bytes = blocks_for(cache_tokens) * BLOCK_SIZE * model.cache_bytes_per_token

        def with_spare(weight_bytes: int, at_least: float) -> int:
            return math.ceil(max(weight_bytes + at_least, weight_bytes / (1 - MIN_SPARE_SHARE)))

        block_bytes = [with_spare(size, cache_bytes) for size in model.blocks]
        # The embedding leaves the mapped file only if it takes less than a quarter of the KV cache's memory.
        table_bytes = min(model.embedding, cache_bytes * len(model.blocks) / 3)
        ends_bytes = with_spare(model.head, table_bytes) + model.logits + block_bytes[0]
        return ModelCosts(block_bytes[1:], model.blocks[1:], ends_bytes, model.head + model.blocks[0])

    def _as_placed(self, machine: ServingMachine) -> PoolMachine:
        report = machine.report
        memory_bytes = max(report.memory_bytes - self._model.every_stage - MIN_CACHE_BYTES - _SLACK_BYTES, 0)
        # Kernels with a wider format hold fewer blocks. A narrower one gains nothing in the KV cache.
        return PoolMachine(
            memory_bytes * min(self._bytes_per_weight / report.bytes_per_weight, 1), report.weights_per_s
        )


def pipeline_link(machines: Sequence[ServingMachine]) -> MeasuredLink:
    """All hops pass through the server, so a step takes each stage's link there and back."""
    return MeasuredLink(
        sum(machine.link.round_trip_s for machine in machines), min(machine.link.bytes_per_s for machine in machines)
    )


def _ungrouped(machines: Sequence[ServingMachine], groups: list[list[ServingMachine]]) -> list[ServingMachine]:
    grouped = {machine.id for group in groups for machine in group}
    return [machine for machine in machines if machine.id not in grouped]


def _total_speed(group: list[ServingMachine]) -> float:
    return sum(machine.report.weights_per_s for machine in group)


def _byte_s(machine: ServingMachine) -> float:
    return 1 / machine.link.bytes_per_s


def _as_stages(split: Split, positions: dict[int, int]) -> list[Stage]:
    """Without the first block, as in `Splitter._costs`, and without the machines that have no position."""
    edges = [0, *(edge - 1 for edge in accumulate(split.sizes))]
    return [
        Stage(range(start, stop), (positions[machine],) if machine in positions else ())
        for (start, stop), machine in zip(pairwise(edges), split.machines, strict=True)
    ]
