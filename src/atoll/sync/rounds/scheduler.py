"""What all referees share. They do no I/O, and the time comes as an argument."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from msgspec import Struct


class RoundTask(Struct, frozen=True, array_like=True):
    id: int
    island: int
    after: int
    """The step that the island must have committed before it begins."""
    step: int
    """The last one that the result can count for."""
    parts: list[tuple[float, list[int]]] = []
    """The result is the sum of each factor times the gradient of its rows."""
    local_steps: int = 0
    """Or it is the way back from where so many steps on the island's own data have led."""


class TaskResult(Struct, frozen=True, tag=True, array_like=True):
    task: int
    step: int
    loss: float
    tokens: int
    seconds: float


class CommitRecord(Struct, frozen=True, array_like=True):
    step: int
    weights: dict[int, float]
    """By task. The step's gradient is this sum of their results."""
    loss: float
    compute_s: list[float]
    tokens: list[float]
    """These two are for each island, and count only results that are used."""
    last: bool
    """The steps after it need no referee."""


class Assignment(Struct, array_like=True):
    tasks: list[RoundTask] = []
    cancelled: list[int] = []
    verdicts: list[CommitRecord] = []


@dataclass(frozen=True)
class RoundContext:
    size: int
    steps: range
    max_lag: int
    """How many steps' results may pile up for an island that has stalled."""
    rows: Callable[[int], tuple[list[int], list[int]]]
    """A step's rows, and their costs."""
    importance: Sequence[float] = ()
    """Of each island's data, where it has its own."""


class RoundScheduler:
    """Call `decide` at the start, after `hear`, after a change of `reached`, and at `wake_at`."""

    def __init__(self, team: RoundContext) -> None:
        self.team, self.step = team, team.steps.start
        """The next one to conclude."""
        self.reached = [team.steps.start - 1] * team.size
        """For each island, the step that it is known to have begun."""
        self.wake_at = math.inf
        self._ids = count(team.steps.start << 32)
        self._tasks: dict[int, RoundTask] = {}
        self._results: dict[int, TaskResult] = {}
        self._open: set[int] = set()
        self._held: deque[CommitRecord] = deque()
        self._ruling = Assignment()
        self._over = not team.steps

    def hear(self, result: TaskResult, now: float) -> None:
        """A task that was cancelled too late still counts."""
        if (task := self._tasks.get(result.task)) and not self._over:
            self._results[task.id] = result
            self._open.discard(task.id)
            self._on_result(task, result, now)

    def decide(self, now: float) -> Assignment:
        self.wake_at = math.inf
        if not self._over:
            self._rule(now)
        while self._held and self._held[0].step - min(self.reached) <= self._lag(self._held[0].step):
            self._ruling.verdicts.append(self._held.popleft())
        ruling = self._ruling
        self._ruling = Assignment()
        return ruling

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        raise NotImplementedError

    def _rule(self, now: float) -> None:
        raise NotImplementedError

    def _lag(self, step: int) -> int:
        # With the last step, the islands compare their state.
        return 0 if step == self.team.steps[-1] else self.team.max_lag

    def _assign(
        self, island: int, after: int, step: int, parts: list[tuple[float, list[int]]], local: int = 0
    ) -> RoundTask:
        task = RoundTask(next(self._ids), island, after, step, parts, local)
        self._tasks[task.id] = task
        self._open.add(task.id)
        self._ruling.tasks.append(task)
        return task

    def _cancel(self, ids: Iterable[int]) -> None:
        self._ruling.cancelled += (cancelled := self._open.intersection(ids))
        self._open -= cancelled

    def _conclude(self, weights: Mapping[int, float], loss: float | None = None, last: bool = False) -> None:
        """By default the loss is summed like the gradient."""
        compute_s = [0.0] * self.team.size
        tokens = [0.0] * self.team.size
        for task in weights:
            compute_s[self._tasks[task].island] += self._results[task].seconds
            tokens[self._tasks[task].island] += self._results[task].tokens
        if loss is None:
            loss = sum(weight * self._results[task].loss for task, weight in weights.items())
        self._held.append(CommitRecord(self.step, dict(weights), loss, compute_s, tokens, last))
        spent = [task.id for task in self._tasks.values() if task.step <= self.step or task.id in weights]
        self._cancel(spent)
        for task in spent:
            del self._tasks[task]
            self._results.pop(task, None)
        self.step += 1
        self._over = last or self.step not in self.team.steps
