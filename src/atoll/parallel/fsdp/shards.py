"""A process's units through a step: each is gathered during the use before, and summed during the use after."""

import math
from collections.abc import Sequence

import torch

from atoll.core.flat_index import FlatIndex
from atoll.parallel.fsdp.levels import AsyncCollective
from atoll.parallel.fsdp.unit import FsdpUnit
from atoll.parallel.group import RankGroup


class _Agenda:
    """The order in which a step uses its units. A use may begin before the one before it has ended."""

    def __init__(self, uses: Sequence[FsdpUnit]) -> None:
        self._uses = uses
        self._begun = 0
        self._ended = 0
        self._gaps = [math.inf] * len(uses)
        later = dict[FsdpUnit, int]()
        for index, unit in reversed(list(enumerate(uses))):
            self._gaps[index] = later.get(unit, math.inf) - index
            later[unit] = index

    def begin(self, unit: FsdpUnit) -> FsdpUnit | None:
        """It returns the next."""
        assert self._uses[self._begun] is unit
        self._begun += 1
        return self._uses[self._begun] if self._begun < len(self._uses) else None

    def end(self, unit: FsdpUnit) -> float:
        """It returns how many uses on the unit's next one is."""
        assert self._uses[self._ended] is unit
        self._ended += 1
        return self._gaps[self._ended - 1]


class ShardedUnits:
    def __init__(
        self,
        units: Sequence[FsdpUnit],
        resident: Sequence[FsdpUnit],
        device: torch.device,
        tensor_team: RankGroup,
        replicas: RankGroup,
    ) -> None:
        """`resident` units are small, and whole at all times."""
        self.units = [*resident, *units]
        self._resident = resident
        self._tensor_team = tensor_team
        self._replicas = replicas
        self.trained = [unit for unit in self.units if unit.trained]
        layout = FlatIndex({str(id(unit)): (unit.span.stop - unit.span.start,) for unit in self.trained})
        self.weights, self.gradients = (torch.zeros(layout.size, device=device) for _ in range(2))
        """The master weights that this process updates, and their gradient."""
        self.offsets = {unit: layout.spans[str(id(unit))].start for unit in self.trained}
        for unit in self.units:
            span = layout.spans.get(str(id(unit)), slice(0))
            unit.place(device, self.weights[span], self.gradients[span])
        self._sums: list[AsyncCollective] = []

    def begin(self, reads: Sequence[FsdpUnit], writes: Sequence[FsdpUnit], window: int) -> None:
        """The orders in which weights will be read and gradients written. What recurs within `window` uses stays."""
        self._reads, self._writes, self._window = _Agenda(reads), _Agenda(writes), window
        for unit in self._resident:
            unit.fetch()
        for unit in self.trained if writes else ():
            unit.clear_gradient()

    def open(self, unit: FsdpUnit, reads: bool, writes: bool) -> None:
        if reads:
            unit.prefetch()
            if following := self._reads.begin(unit):
                following.prefetch()
            unit.fetch()
        if writes:
            self._writes.begin(unit)
            if unit.trained:
                unit.open_gradient()

    def close(self, unit: FsdpUnit, reads: bool, writes: bool) -> None:
        # With one use between, it would be fetched again at once.
        if reads and (gap := self._reads.end(unit)) > max(self._window, 2):
            unit.drop(again=gap < math.inf)
        if writes and (gap := self._writes.end(unit)) > self._window and unit.trained:
            self._sum(unit, last=gap == math.inf)

    def finish(self) -> None:
        """Complete `gradients`."""
        for unit in self._resident:
            if unit.trained:
                self._sum(unit, last=True)
        while self._sums:
            self._advance()
        # Only now, since a wait for another stage would hold up the pipeline.
        homes = {unit: self.gradients.narrow(0, self.offsets[unit], len(unit.home)) for unit in self.trained}
        for flight in [unit.twins.all_reduce(home) for unit, home in homes.items() if unit.twins]:
            flight.wait()

    def settle(self) -> None:
        """Before `weights` change."""
        for unit in self.trained:
            unit.settle()

    def refresh(self) -> None:
        """After they have."""
        for unit in self.trained:
            unit.refresh()

    def _sum(self, unit: FsdpUnit, last: bool) -> None:
        # The earlier ones go on once the new one has left, so that the link does not fall idle.
        task = AsyncCollective(unit.sum_gradient(self._tensor_team, self._replicas, last))
        self._advance()
        self._sums.append(task)

    def _advance(self) -> None:
        self._sums = [task for task in self._sums if task.advance()]
