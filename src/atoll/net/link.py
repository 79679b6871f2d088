"""`Link` moves tensors between the members of one epoch. These are the links that need no network."""

import threading
import time
from collections.abc import Callable, Collection
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from atoll.core.errors import PeerLost

T = TypeVar("T")

DEADLINE_S = 3600.0
"""A healthy transfer at 1 Mbit/s takes minutes, and a peer may be evaluating. Deaths are noticed by other means."""
SMALL_BYTES = 4096
"""A tensor up to this size is summed by sending it whole to every member."""


class Pending(Generic[T]):
    """A collective that goes on in the background. Its tensor must be left alone until `wait` returns."""

    def __init__(self, collect: Callable[[], T], pulse: Callable[[], None] = lambda: None) -> None:
        """`collect` makes the result. It runs once, on the waiting thread, whose device stream needs the data."""
        self._pulse = pulse
        self._collect: Callable[[], T] | None = collect
        self._result: T
        self._error: str | None = None
        self._started = time.perf_counter()
        self._ended: float | None = None
        self._done = threading.Event()

    @property
    def seconds(self) -> float:
        """From the call until it completed in the background, or until now if it has not."""
        return (self._ended or time.perf_counter()) - self._started

    @property
    def succeeded(self) -> bool:
        return self._done.is_set() and self._error is None

    def settle(self, error: str | None = None) -> None:
        """For links: the collective has completed, or has failed for this reason."""
        self._error, self._ended = error, time.perf_counter()
        self._done.set()

    def wait(self, timeout_s: float = DEADLINE_S) -> T:
        """The result, as often as asked for. Raises `PeerLost` if it cannot complete, or has not in `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        # In slices, because a signal that the kernel gave to another thread does not wake this one for its handler.
        while not self._done.wait(min(0.2, timeout_s)):
            self._pulse()
            if time.monotonic() >= deadline:
                raise PeerLost(f"The other islands did not complete an exchange within {timeout_s:g} s.")
        if self._error is not None:
            raise PeerLost(self._error)
        if self._collect is not None:
            self._result, self._collect = self._collect(), None
        return self._result


class Link(Protocol):
    """Collectives return at once. Many may be outstanding, provided that every member issues them in one order."""

    rank: int
    size: int
    bytes_sent: int
    """The running total of payload that this member has put on the wire."""

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        """Replace `tensor` with its sum over the members. After `PeerLost` its content is undefined."""

    def all_gather(self, tensor: Tensor) -> Pending[list[Tensor]]:
        """Every member's tensor, by rank. All have the same shape and type."""

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        """Replace the targets' contiguous `tensor` with that of `source`. The other members' is not looked at."""

    def close(self) -> None:
        """Collectives that have not completed raise `PeerLost`, here and perhaps on the other members."""


def reduce_bytes(tensor: Tensor, size: int) -> int:
    """What each member sends in an all-reduce."""
    return gather_bytes(tensor, size) if tensor.nbytes <= SMALL_BYTES else 2 * tensor.nbytes * (size - 1) // size


def gather_bytes(tensor: Tensor, size: int) -> int:
    """What each member sends in an all-gather."""
    return tensor.nbytes * (size - 1)


def _completed(result: T) -> Pending[T]:
    pending = Pending(lambda: result)
    pending.settle()
    return pending


class SoloLink:
    """The link of an island that is alone. It copies nothing: results are the very tensors given."""

    rank = 0
    size = 1
    bytes_sent = 0

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        return _completed(tensor)

    def all_gather(self, tensor: Tensor) -> Pending[list[Tensor]]:
        return _completed([tensor])

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        return _completed(tensor)

    def close(self) -> None:
        pass


class _Table:
    """Where threads meet: for each numbered collective, what each rank has brought so far."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.rounds: dict[int, dict[int, tuple[Tensor, list[Tensor] | None, Pending[Any]]]] = {}
        self.closed: str | None = None


class _ThreadLink:
    def __init__(self, table: _Table, rank: int, size: int) -> None:
        self.rank, self.size, self.bytes_sent = rank, size, 0
        self._table = table
        self._num_issued = 0

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        self.bytes_sent += reduce_bytes(tensor, self.size)
        return self._bring(tensor.detach(), None, Pending(lambda: tensor))

    def all_gather(self, tensor: Tensor) -> Pending[list[Tensor]]:
        self.bytes_sent += gather_bytes(tensor, self.size)
        gathered: list[Tensor] = []
        return self._bring(tensor.detach(), gathered, Pending(lambda: gathered))

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        self.bytes_sent += tensor.nbytes * len(targets) * (self.rank == source)
        gathered: list[Tensor] = []
        pending = Pending(lambda: tensor.copy_(gathered[source]) if self.rank in targets else tensor)
        return self._bring(tensor.detach(), gathered, pending)

    def close(self) -> None:
        with self._table.lock:
            self._table.closed = self._table.closed or f"Member {self.rank} closed its link."
            for brought in self._table.rounds.values():
                for _, _, pending in brought.values():
                    pending.settle(self._table.closed)
            self._table.rounds.clear()

    def _bring(self, tensor: Tensor, gathered: list[Tensor] | None, pending: Pending[T]) -> Pending[T]:
        with self._table.lock:
            if self._table.closed:
                pending.settle(self._table.closed)
                return pending
            brought = self._table.rounds.setdefault(self._num_issued, {})
            brought[self.rank] = (tensor, gathered, pending)
            if len(brought) == self.size:
                self._complete([brought[rank] for rank in range(self.size)])
                del self._table.rounds[self._num_issued]
            self._num_issued += 1
        return pending

    @staticmethod
    def _complete(parts: list[tuple[Tensor, list[Tensor] | None, Pending[Any]]]) -> None:
        kinds = {gathered is None for _, gathered, _ in parts}
        assert len(kinds) == 1, "Members issued different collectives."
        tensors = [tensor for tensor, _, _ in parts]
        if parts[0][1] is None:
            # In rank order, so that rounding does not depend on which thread came last.
            total = tensors[0]
            for tensor in tensors[1:]:
                total.add_(tensor.to(total.device))
            for tensor in tensors[1:]:
                tensor.copy_(total)
        for own, gathered, _ in parts:
            if gathered is not None:
                gathered.extend(tensor.to(own.device, copy=True) for tensor in tensors)
        for _, _, pending in parts:
            pending.settle()


def thread_links(size: int) -> list[Link]:
    """Links between threads of this process. They count the bytes that a network would carry."""
    table = _Table()
    return [_ThreadLink(table, rank, size) for rank in range(size)]
