"""`RoundScheduler`, which assigns tasks to islands and makes up steps from their results, and its records.

A scheduler does no I/O and gets the time as an argument, so it also runs in simulated time.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from msgspec import Struct

from atoll.sync.reports import add_metric_sums


class RoundTask(Struct, frozen=True, array_like=True):
    id: int
    island: int
    after: int
    """The step that the island must have committed before it begins."""
    step: int
    """The last step that the result can count for."""
    parts: list[tuple[float, list[int]]] = []
    """The result is the sum of each factor times the gradient of its samples."""
    local_steps: int = 0
    """If set, the result is instead the negated weight change of so many steps on the island's own data."""


class TaskResult(Struct, frozen=True, tag=True, array_like=True):
    task: int
    step: int
    loss: float
    tokens: int
    seconds: float
    metric_sums: list[float] = []


class CommitRecord(Struct, frozen=True, array_like=True):
    step: int
    weights: dict[int, float]
    """By task id. The step's gradient is this weighted sum of the tasks' results."""
    loss: float
    compute_s: list[float]
    tokens: list[float]
    """`compute_s` and `tokens` are by island, and count only results that are used."""
    last: bool
    """Whether the following steps go back to the all-reduce."""
    metric_sums: list[float] = []


class Assignment(Struct, array_like=True):
    """What one call of `RoundScheduler.decide` has decided."""

    tasks: list[RoundTask] = []
    cancelled: list[int] = []
    commits: list[CommitRecord] = []


@dataclass(frozen=True)
class RoundContext:
    world_size: int
    steps: range
    max_lag: int
    """How many steps' results may pile up for an island that has stalled."""
    samples: Callable[[int], tuple[list[int], list[int]]]
    """A step's samples, and their costs."""
    importance: Sequence[float] = ()
    """The weight of each island's data, in a federated run."""


class RoundScheduler:
    """Call `decide` at the start, after `add_result`, after a change of `reached`, and at `wake_at`."""

    def __init__(self, context: RoundContext) -> None:
        self.context = context
        self.step = context.steps.start
        """The next step to commit."""
        self.reached = [context.steps.start - 1] * context.world_size
        """For each island, the step that it is known to have begun."""
        self.wake_at = math.inf
        self._ids = count(context.steps.start << 32)
        self._tasks: dict[int, RoundTask] = {}
        self._results: dict[int, TaskResult] = {}
        self._open_tasks: set[int] = set()
        self._held_commits: deque[CommitRecord] = deque()
        """Held back until no island would fall too far behind."""
        self._assignment = Assignment()
        self._is_finished = not context.steps

    def add_result(self, result: TaskResult, now: float) -> None:
        """A task that was cancelled too late still counts."""
        task = self._tasks.get(result.task)
        if task and not self._is_finished:
            self._results[task.id] = result
            self._open_tasks.discard(task.id)
            self._on_result(task, result, now)

    def decide(self, now: float) -> Assignment:
        self.wake_at = math.inf
        if not self._is_finished:
            self._schedule(now)
        while self._held_commits and self._may_release(self._held_commits[0].step):
            self._assignment.commits.append(self._held_commits.popleft())
        assignment = self._assignment
        self._assignment = Assignment()
        return assignment

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        raise NotImplementedError

    def _schedule(self, now: float) -> None:
        raise NotImplementedError

    def _may_release(self, step: int) -> bool:
        # With the last step, the islands compare their state.
        max_lag = 0 if step == self.context.steps[-1] else self.context.max_lag
        return step - min(self.reached) <= max_lag

    def _assign(
        self, island: int, after: int, step: int, parts: list[tuple[float, list[int]]], local_steps: int = 0
    ) -> RoundTask:
        task = RoundTask(next(self._ids), island, after, step, parts, local_steps)
        self._tasks[task.id] = task
        self._open_tasks.add(task.id)
        self._assignment.tasks.append(task)
        return task

    def _cancel(self, ids: Iterable[int]) -> None:
        cancelled = self._open_tasks.intersection(ids)
        self._assignment.cancelled += cancelled
        self._open_tasks -= cancelled

    def _commit_step(self, weights: Mapping[int, float], loss: float | None = None, last: bool = False) -> None:
        """By default the loss and the metrics are summed like the gradient. Given a `loss`, all rows count alike."""
        compute_s = [0.0] * self.context.world_size
        tokens = [0.0] * self.context.world_size
        for task_id in weights:
            island = self._tasks[task_id].island
            compute_s[island] += self._results[task_id].seconds
            tokens[island] += self._results[task_id].tokens
        metric_sums: list[float] = []
        for task_id, weight in weights.items():
            metric_sums = add_metric_sums(
                metric_sums, self._results[task_id].metric_sums, weight if loss is None else 1.0
            )
        if loss is None:
            loss = sum(weight * self._results[task_id].loss for task_id, weight in weights.items())
        self._held_commits.append(CommitRecord(self.step, dict(weights), loss, compute_s, tokens, last, metric_sums))
        spent = [task.id for task in self._tasks.values() if task.step <= self.step or task.id in weights]
        self._cancel(spent)
        for task_id in spent:
            del self._tasks[task_id]
            self._results.pop(task_id, None)
        self.step += 1
        self._is_finished = last or self.step not in self.context.steps
