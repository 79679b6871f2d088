"""Cuts a model's blocks into stages, for holders whose order is given, by dynamic programming.

Every table is indexed [start, end] by a stage's range of blocks. Only elementwise arithmetic and minima are used, so
the results do not depend on the processor.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from atoll.parallel.pool.stage_costs import ModelCosts, PoolMachine, Stage

Group = tuple[int, ...]
"""The holders of one stage."""
Order = tuple[Group, ...]
"""The holders of each stage, from the first."""

# All the imbalance of a placement weighs less than moving one block.
_IMBALANCE_WEIGHT = 1e-4


class StageCutter:
    def __init__(self, machines: Sequence[PoolMachine], model: ModelCosts, *, may_offload: bool) -> None:
        self.machines = machines
        self.model = model
        self.num_blocks = len(model.block_bytes)
        self.capacities = [_capacity(machine, model, may_offload) for machine in machines]
        self._bytes_before = [0, *accumulate(model.block_bytes)]
        self._bytes = _spans(self._bytes_before)
        self._costs = _spans([0.0, *accumulate(model.block_costs)])
        self._is_range = _spans(range(self.num_blocks + 1)) > 0
        self._later_times: dict[Group, np.ndarray] = {}
        self._best_times: dict[Order, float] = {}

    def capacity(self, group: Group) -> float:
        """The most bytes that a stage of these holders can have."""
        return min(self.capacities[holder] for holder in group)

    def speed(self, group: Group) -> float:
        return math.fsum(self.machines[holder].speed for holder in group)

    def bytes_left_over(self, order: Order) -> float:
        """The bytes that find no place when each stage in turn takes all the blocks that it can."""
        room = [self.capacity(group) for group in order]
        ends_left_over = max(self.model.ends_bytes - room[0], 0)
        room[0] = max(room[0] - self.model.ends_bytes, 0)
        end = 0
        for room_bytes in room:
            end = max(end, bisect_right(self._bytes_before, self._bytes_before[end] + room_bytes) - 1)
        return ends_left_over + self._bytes_before[-1] - self._bytes_before[end]

    def best_time(self, order: Order) -> float:
        """The least time of the slowest stage over all cuts. It is infinite if no cuts fit."""
        if order not in self._best_times:
            self._best_times[order] = self._find_best_time(order)
        return self._best_times[order]

    def cut(self, order: Order, time_limit: float, held: Mapping[int, range]) -> list[Stage]:
        """The stages within the limit that add the fewest blocks to those `held`, and of those the most even ones.

        The limit must be at least `best_time(order)`.
        """
        totals = np.zeros(1)
        starts = []
        for position, group in enumerate(order):
            times = self._times(group, is_first=position == 0)
            is_allowed = times <= time_limit
            shares = np.where(is_allowed, times, 0.0) / (time_limit or 1.0)
            penalties = _IMBALANCE_WEIGHT * (shares * shares) * (shares * shares)
            if held:
                for holder in group:
                    penalties = penalties + self._num_new_blocks(held.get(holder, range(0)))[: len(times)]
            options = totals[:, None] + np.where(is_allowed, penalties, math.inf)
            starts.append(options.argmin(axis=0))
            totals = options.min(axis=0)
        stages = []
        end = self.num_blocks
        for group, start_by_end in zip(reversed(order), reversed(starts), strict=True):
            start = int(start_by_end[end])
            stages.append(Stage(range(start, end), group))
            end = start
        return stages[::-1]

    def _find_best_time(self, order: Order) -> float:
        if self.bytes_left_over(order) > 0:
            return math.inf
        slowest = self._times(order[0], is_first=True)[0]
        for group in order[1:]:
            slowest = np.maximum(slowest[:, None], self._times(group, is_first=False)).min(axis=0)
        return float(slowest[-1])

    def _times(self, group: Group, *, is_first: bool) -> np.ndarray:
        """The stage's times, infinite where it cannot be. The first stage starts at block 0, so it has one row."""
        if is_first:
            return self._times_of(
                group, self._bytes[:1] + self.model.ends_bytes, self._costs[:1] + self.model.ends_cost
            )
        if group not in self._later_times:
            times = self._times_of(group, self._bytes, self._costs)
            self._later_times[group] = np.where(self._is_range, times, math.inf)
        return self._later_times[group]

    def _times_of(self, group: Group, sizes: np.ndarray, costs: np.ndarray) -> np.ndarray:
        speeds = np.zeros_like(costs)
        for holder in group:
            machine = self.machines[holder]
            speeds += np.where(
                sizes <= machine.memory_bytes, machine.speed, machine.speed / self.model.offload_slowdown
            )
        return np.where(sizes <= self.capacity(group), costs / speeds, math.inf)

    def _num_new_blocks(self, held: range) -> np.ndarray:
        return _spans([0, *accumulate(int(block not in held) for block in range(self.num_blocks))])


def _capacity(machine: PoolMachine, model: ModelCosts, may_offload: bool) -> float:
    if may_offload and machine.offloads and machine.memory_bytes >= model.offload_min_bytes:
        return math.inf
    return machine.memory_bytes


def _spans(totals_before: Sequence[float]) -> np.ndarray:
    totals = np.array(totals_before, dtype=np.float64)
    return totals[None, :] - totals[:, None]
