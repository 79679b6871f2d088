"""Islands that have finished take over the rows of one that is late. Whichever is first counts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from atoll.sync.load_balance import LoadBalancer
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler, RoundTask, TaskResult

_GRACE = 0.3
_GRACE_S = 0.01
CALM_STEPS = 10
"""After so many with every island on time, the all-reduce is the cheaper way again."""


@dataclass
class _Lot:
    task: RoundTask
    began: float
    expected_s: float
    backups: list["_Lot"] = field(default_factory=list)


class Takeover(RoundScheduler):
    def __init__(
        self, team: RoundContext, pace: LoadBalancer, away: Sequence[int] = (), calm_steps: float = CALM_STEPS
    ) -> None:
        """Islands that are `away` get no rows until they have caught up."""
        super().__init__(team)
        self._pace = pace
        self._away = set(away)
        self._calm_steps = calm_steps
        self._num_calm = 0
        self._lots: list[_Lot] = []
        self._cost_of: dict[int, int] = {}
        self._late: set[int] = set()
        self._first: tuple[float, float] | None = None
        """When the step's first result was begun, and its time over the expected."""

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        self._late.discard(task.island)
        if not self._first:
            expected_s = self._pace.seconds(task.island, result.tokens)
            self._first = now - result.seconds, max(1.0, result.seconds / expected_s)

    def _rule(self, now: float) -> None:
        if self._lots and (cover := self._cover(self._lots)):
            self._end_step(cover, now)
        self._away = {island for island in self._away if self.reached[island] < self.step}
        if not self._lots and not self._over:
            rows, costs = self.team.rows(self.step)
            self._cost_of = dict(zip(rows, costs, strict=True))
            self._lots = self._share(rows, self._idle() or range(self.team.size), now)
        elif idle := self._idle():
            # What delays all alike, such as an evaluation or a busy machine, makes none late.
            began, slowness = self._first or (0.0, 1.0)
            waiting = list(self._unfinished(self._lots))
            dues = [max(lot.began, began) + (1 + _GRACE) * slowness * lot.expected_s + _GRACE_S for lot in waiting]
            overdue = [lot for lot, due in zip(waiting, dues, strict=True) if due <= now][: len(idle)]
            for index, lot in enumerate(overdue):
                self._late.add(lot.task.island)
                lot.backups = self._share(lot.task.parts[0][1], idle[index :: len(overdue)], now)
            self.wake_at = now if overdue else min(dues, default=math.inf)

    def _idle(self) -> list[int]:
        busy = self._away | {self._tasks[task].island for task in self._open}
        return [island for island in range(self.team.size) if island not in busy]

    def _share(self, rows: list[int], among: Sequence[int], now: float) -> list[_Lot]:
        lots = []
        for island, part in enumerate(self._pace.share(rows, [self._cost_of[row] for row in rows], among)):
            if part:
                task = self._assign(island, self.step - 1, self.step, [(1.0, part)])
                lots.append(_Lot(task, now, self._pace.seconds(island, sum(self._cost_of[row] for row in part))))
        return lots

    def _cover(self, lots: Sequence[_Lot]) -> list[int] | None:
        """Finished tasks that hold each of the lots' rows once."""
        found = []
        for lot in lots:
            if not (cover := [lot.task.id] if lot.task.id in self._results else self._cover(lot.backups)):
                return None
            found += cover
        return found

    def _unfinished(self, lots: Sequence[_Lot]) -> Iterator[_Lot]:
        """Those that the step still waits for, and that nobody backs up."""
        for lot in lots:
            if lot.task.id not in self._results:
                yield from self._unfinished(lot.backups) if lot.backups else [lot]

    def _end_step(self, cover: list[int], now: float) -> None:
        seconds = [0.0] * self.team.size
        tokens = [0.0] * self.team.size
        for lot in self._lots:
            # An island that has slowed down for good never finishes first, and must still come to get fewer rows.
            result = self._results.get(lot.task.id)
            island = lot.task.island
            seconds[island] = result.seconds if result else now - lot.began
            tokens[island] = sum(self._cost_of[row] for row in lot.task.parts[0][1])
        self._pace.observe(seconds, tokens)
        self._away |= self._late
        self._num_calm = 0 if self._away else self._num_calm + 1
        self._conclude(dict.fromkeys(cover, 1.0), last=self._num_calm >= self._calm_steps)
        self._lots, self._late, self._first = [], set(), None
