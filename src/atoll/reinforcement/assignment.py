"""Which worker writes which group. No I/O and no clock."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class AssignableWorker(Protocol):
    version: int
    load: int
    room: int


T = TypeVar("T")
W = TypeVar("W", bound=AssignableWorker)


@dataclass(order=True, frozen=True)
class PendingGroup(Generic[T]):
    step: int
    place: int
    version: int = field(compare=False)
    """The oldest weights that may write it."""
    size: int = field(compare=False)
    holder: T = field(compare=False)


class GroupAssigner(Generic[T]):
    """Groups start in the order of their steps, and none is dropped, so short answers are not favoured."""

    def __init__(self) -> None:
        self._waiting: list[PendingGroup[T]] = []

    def add(self, ticket: PendingGroup[T]) -> None:
        heapq.heappush(self._waiting, ticket)

    def assign(self, workers: Sequence[W], answers_under_way: int) -> Iterator[tuple[T, W]]:
        """It adds to the workers' loads. The first to get new weights leaves the others their share of the answers."""
        share = -(-answers_under_way // max(len(workers), 1))
        while self._waiting:
            ticket = self._waiting[0]
            fresh = [worker for worker in workers if worker.version >= ticket.version and worker.load < share]
            if not (
                able := [worker for worker in fresh if not worker.load or worker.load + ticket.size <= worker.room]
            ):
                return
            worker = min(able, key=lambda worker: worker.load / worker.room)
            worker.load += ticket.size
            yield heapq.heappop(self._waiting).holder, worker
