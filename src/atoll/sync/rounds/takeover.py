"""Backup tasks: islands that have finished take over the samples of one that is late, and the first result counts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from atoll.sync.load_balance import LoadBalancer
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler, RoundTask, TaskResult

_GRACE = 0.3
_GRACE_S = 0.01
_CALM_STEPS = 10
"""After so many steps with every island on time, the all-reduce is the cheaper way again."""


@dataclass
class _Shard:
    """One island's samples of a step, and the shards into which other islands have divided them if it is late."""

    task: RoundTask
    began: float
    expected_s: float
    backups: list["_Shard"] = field(default_factory=list)

    @property
    def samples(self) -> list[int]:
        ((_, samples),) = self.task.parts
        return samples


class Takeover(RoundScheduler):
    def __init__(
        self,
        context: RoundContext,
        balancer: LoadBalancer,
        stalled: Sequence[int] = (),
        calm_steps: float = _CALM_STEPS,
    ) -> None:
        """Islands that are `stalled` get no samples until they have caught up."""
        super().__init__(context)
        self._balancer = balancer
        self._stalled = set(stalled)
        self._calm_steps = calm_steps
        self._num_calm = 0
        self._shards: list[_Shard] = []
        self._cost_of: dict[int, int] = {}
        self._late: set[int] = set()
        self._first_result: tuple[float, float] | None = None
        """When the step's first finished task began, and the ratio of its time to the expected time."""

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        self._late.discard(task.island)
        if not self._first_result:
            expected_s = self._balancer.seconds(task.island, result.tokens)
            self._first_result = now - result.seconds, max(1.0, result.seconds / expected_s)

    def _schedule(self, now: float) -> None:
        if cover := self._covering_tasks(self._shards):
            self._end_step(cover, now)
        self._stalled = {island for island in self._stalled if self.reached[island] < self.step}
        if not self._shards and not self._is_finished:
            samples, costs = self.context.samples(self.step)
            self._cost_of = dict(zip(samples, costs, strict=True))
            self._shards = self._assign_shards(samples, self._idle() or range(self.context.world_size), now)
        elif idle := self._idle():
            self._back_up_overdue(idle, now)

    def _back_up_overdue(self, idle: list[int], now: float) -> None:
        # What delays all islands alike, such as an evaluation or a busy machine, makes none late.
        began, slowness = self._first_result or (0.0, 1.0)
        waiting = list(self._unfinished(self._shards))
        deadlines = [
            max(shard.began, began) + (1 + _GRACE) * slowness * shard.expected_s + _GRACE_S for shard in waiting
        ]
        overdue = [shard for shard, deadline in zip(waiting, deadlines, strict=True) if deadline <= now][: len(idle)]
        for index, shard in enumerate(overdue):
            self._late.add(shard.task.island)
            shard.backups = self._assign_shards(shard.samples, idle[index :: len(overdue)], now)
        self.wake_at = now if overdue else min(deadlines, default=math.inf)

    def _idle(self) -> list[int]:
        busy = self._stalled | {self._tasks[task].island for task in self._open_tasks}
        return [island for island in range(self.context.world_size) if island not in busy]

    def _assign_shards(self, samples: list[int], among: Sequence[int], now: float) -> list[_Shard]:
        shards = []
        costs = [self._cost_of[sample] for sample in samples]
        for island, part in enumerate(self._balancer.share(samples, costs, among)):
            if part:
                task = self._assign(island, self.step - 1, self.step, [(1.0, part)])
                tokens = sum(self._cost_of[sample] for sample in part)
                shards.append(_Shard(task, now, self._balancer.seconds(island, tokens)))
        return shards

    def _covering_tasks(self, shards: Sequence[_Shard]) -> list[int] | None:
        """Finished tasks that hold each of the shards' samples once."""
        found = []
        for shard in shards:
            cover = [shard.task.id] if shard.task.id in self._results else self._covering_tasks(shard.backups)
            if not cover:
                return None
            found += cover
        return found

    def _unfinished(self, shards: Sequence[_Shard]) -> Iterator[_Shard]:
        """The shards that the step still waits for, and that nobody backs up."""
        for shard in shards:
            if shard.task.id not in self._results:
                yield from self._unfinished(shard.backups) if shard.backups else [shard]

    def _end_step(self, cover: list[int], now: float) -> None:
        seconds = [0.0] * self.context.world_size
        tokens = [0.0] * self.context.world_size
        for shard in self._shards:
            # An island that has slowed down for good never finishes first, and must still come to get fewer samples.
            result = self._results.get(shard.task.id)
            island = shard.task.island
            seconds[island] = result.seconds if result else now - shard.began
            tokens[island] = sum(self._cost_of[sample] for sample in shard.samples)
        self._balancer.observe(seconds, tokens)
        self._stalled |= self._late
        self._num_calm = 0 if self._stalled else self._num_calm + 1
        self._commit_step(dict.fromkeys(cover, 1.0), last=self._num_calm >= self._calm_steps)
        self._shards = []
        self._late = set()
        self._first_result = None
