"""The policy that assigns groups of rollouts to workers. It does no I/O and reads no clock."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class AssignableWorker(Protocol):
    version: int
    load: int
    capacity: int


T = TypeVar("T")
W = TypeVar("W", bound=AssignableWorker)


@dataclass(order=True, frozen=True)
class PendingGroup(Generic[T]):
    step: int
    position: int
    """Among the step's prompts."""
    min_version: int = field(compare=False)
    """Of the oldest weights that may generate it."""
    size: int = field(compare=False)
    handle: T = field(compare=False)
    """What `assign` yields for it."""


class GroupAssigner(Generic[T]):
    """Groups start in the order of their steps, and none is dropped, so short rollouts are not favored."""

    def __init__(self) -> None:
        self._pending: list[PendingGroup[T]] = []

    def add(self, group: PendingGroup[T]) -> None:
        heapq.heappush(self._pending, group)

    def assign(self, workers: Sequence[W], max_in_flight: int) -> Iterator[tuple[T, W]]:
        """Yield the groups that can start now, each with its worker, and add them to that worker's load."""
        # The first worker to get new weights must leave the others their share of the rollouts.
        fair_share = math.ceil(max_in_flight / max(len(workers), 1))
        while self._pending:
            group = self._pending[0]
            candidates = [worker for worker in workers if worker.load < fair_share and _can_take(worker, group)]
            if not candidates:
                return
            worker = min(candidates, key=lambda worker: worker.load / worker.capacity)
            worker.load += group.size
            yield heapq.heappop(self._pending).handle, worker


def _can_take(worker: AssignableWorker, group: PendingGroup[T]) -> bool:
    """An idle worker also takes a group that is larger than its capacity."""
    has_room = not worker.load or worker.load + group.size <= worker.capacity
    return has_room and worker.version >= group.min_version
