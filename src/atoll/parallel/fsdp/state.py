"""All FSDP units of one rank, and when each is all-gathered, resharded and reduce-scattered during a step.

A unit's all-gather overlaps the use of the unit before it, and its reduce-scatter the use of the unit after it.
"""

import math
from collections.abc import Sequence

import torch

from atoll.core.flat_index import FlatIndex
from atoll.parallel.fsdp.collectives import AsyncCollective
from atoll.parallel.fsdp.unit import FsdpUnit
from atoll.parallel.group import RankGroup


class _UseOrder:
    """The order in which a step uses its units. A use may begin before the one before it has ended."""

    def __init__(self, uses: Sequence[FsdpUnit]) -> None:
        self._uses = uses
        self._num_begun = 0
        self._num_ended = 0
        self._reuse_distances = [math.inf] * len(uses)
        next_use: dict[FsdpUnit, int] = {}
        for index, unit in reversed(list(enumerate(uses))):
            self._reuse_distances[index] = next_use.get(unit, math.inf) - index
            next_use[unit] = index

    def begin(self, unit: FsdpUnit) -> FsdpUnit | None:
        """Returns the unit that is used next."""
        assert self._uses[self._num_begun] is unit
        self._num_begun += 1
        return self._uses[self._num_begun] if self._num_begun < len(self._uses) else None

    def end(self, unit: FsdpUnit) -> float:
        """Returns how many uses later this unit is used again, or infinity."""
        assert self._uses[self._num_ended] is unit
        self._num_ended += 1
        return self._reuse_distances[self._num_ended - 1]


class FsdpState:
    def __init__(
        self,
        sharded: Sequence[FsdpUnit],
        resident: Sequence[FsdpUnit],
        device: torch.device,
        tp_group: RankGroup,
        dp_group: RankGroup,
    ) -> None:
        """`resident` units are small, and stay unsharded at all times."""
        self.units = [*resident, *sharded]
        self._resident = resident
        self._tp_group = tp_group
        self._dp_group = dp_group
        self._trained = [unit for unit in self.units if unit.trained]
        layout = FlatIndex({str(id(unit)): (unit.span.stop - unit.span.start,) for unit in self._trained})
        self.weights = torch.zeros(layout.size, device=device)
        """The fp32 master weights that this rank updates."""
        self.gradients = torch.zeros(layout.size, device=device)
        self.offsets = {unit: layout.spans[str(id(unit))].start for unit in self._trained}
        """Where each trained unit starts in `weights` and `gradients`."""
        for unit in self.units:
            span = layout.spans.get(str(id(unit)), slice(0))
            unit.allocate(device, self.weights[span], self.gradients[span])
        self._reductions: list[AsyncCollective] = []

    def begin_step(self, reads: Sequence[FsdpUnit], writes: Sequence[FsdpUnit], keep_distance: int) -> None:
        """The step will read weights in the order of `reads`, and write gradients in that of `writes`.

        A unit that is used again within `keep_distance` uses stays unsharded in between.
        """
        self._reads = _UseOrder(reads)
        self._writes = _UseOrder(writes)
        self._keep_distance = keep_distance
        for unit in self._resident:
            unit.unshard()
        if writes:
            for unit in self._trained:
                unit.zero_gradient()

    def acquire(self, unit: FsdpUnit, reads: bool, writes: bool) -> None:
        """Call it before compute that `reads` the unit's weights or `writes` its gradient."""
        if reads:
            unit.prefetch()
            if following := self._reads.begin(unit):
                following.prefetch()
            unit.unshard()
        if writes:
            self._writes.begin(unit)
            if unit.trained:
                unit.allocate_gradient()

    def release(self, unit: FsdpUnit, reads: bool, writes: bool) -> None:
        if reads:
            distance = self._reads.end(unit)
            # With only one use in between, it would be prefetched again at once.
            if distance > max(self._keep_distance, 2):
                unit.reshard(is_needed_again=distance < math.inf)
        if writes:
            distance = self._writes.end(unit)
            if distance > self._keep_distance and unit.trained:
                self._start_reduction(unit, is_last=distance == math.inf)

    def finish_step(self) -> None:
        """Complete `gradients`."""
        for unit in self._resident:
            if unit.trained:
                self._start_reduction(unit, is_last=True)
        while self._reductions:
            self._advance_reductions()
        # Stages sum their common units only now, since a wait for another stage would hold up the pipeline.
        works = [
            unit.pp_group.all_reduce(self.gradients.narrow(0, self.offsets[unit], len(unit.local_shard)))
            for unit in self._trained
            if unit.pp_group
        ]
        for work in works:
            work.wait()

    def reduce_all(self) -> None:
        """In place of a step's other calls, where no unit is sharded and its uses are not known in advance."""
        for unit in self._trained:
            self._start_reduction(unit, is_last=True)
        while self._reductions:
            self._advance_reductions()

    def start_refresh(self) -> None:
        """Call it after `weights` have changed."""
        for unit in self._trained:
            unit.start_refresh()

    def wait_for_refresh(self) -> None:
        """Call it before `weights` change."""
        for unit in self._trained:
            unit.wait_for_refresh()

    def _start_reduction(self, unit: FsdpUnit, is_last: bool) -> None:
        # The new one starts before the earlier ones are waited for, so that the link does not fall idle.
        reduction = AsyncCollective(unit.reduce_gradient(self._tp_group, self._dp_group, is_last))
        self._advance_reductions()
        self._reductions.append(reduction)

    def _advance_reductions(self) -> None:
        self._reductions = [reduction for reduction in self._reductions if reduction.advance()]
