"""`Link`, the interface for collectives between the members of a generation, and `SoloLink` for a single island."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from atoll.core.errors import PeerLost
from atoll.net.collectives.traffic_meter import Traffic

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

    def complete(self, error: str | None = None) -> None:
        """For links: the collective has completed, or has failed for this reason."""
        self._error = error
        self._ended = time.perf_counter()
        self._done.set()

    def ends_within(self, timeout_s: float) -> bool:
        """Whether `wait` would now return or raise at once."""
        self._pulse()
        return self._done.wait(timeout_s)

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
            self._result = self._collect()
            self._collect = None
        return self._result


OnMessage = Callable[[int, bytes, Tensor], None]
"""Called with the sender's rank, the header and the body of a point-to-point message."""
NO_BODY = torch.empty(0, dtype=torch.uint8)


class Link(Protocol):
    """Collectives return at once. Many may be outstanding, provided that every member issues them in one order.

    Point-to-point messages (`listen`, `post`) need no such order, so a stalled member holds up only its own.
    """

    rank: int
    size: int
    bytes_sent: int
    """The running total of payload that this member has put on the wire."""

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        """Replace `tensor` with its sum over the members. After `PeerLost` its content is undefined."""

    def all_gather(self, tensor: Tensor, among: Sequence[int] | None = None) -> Pending[list[Tensor]]:
        """Every member's tensor, by rank. All have the same shape and type. Members may fall into groups, `among`."""

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        """Replace the targets' contiguous `tensor` with that of `source`. The other members' is not looked at."""

    def listen(self, on_message: OnMessage, max_body_bytes: int) -> None:
        """Call it once. `on_message` runs on other threads, in order for each sender, with bodies on the CPU."""

    def post(self, targets: Collection[int], header: bytes, body: Tensor = NO_BODY) -> None:
        """From any thread, to other members, without waiting. `body` is uint8, and must not change afterwards."""

    def check(self) -> None:
        """While waiting for a message: raises `PeerLost` if none can come."""

    def quiet_s(self, rank: int) -> float:
        """Seconds since the last sign of life from another member, or 0 if this one cannot tell."""

    def take_traffic(self) -> list[Traffic]:
        """What has come from each member since the last call."""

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
    pending.complete()
    return pending


class SoloLink:
    """The link of an island that is alone. It copies nothing: results are the very tensors given."""

    rank = 0
    size = 1
    bytes_sent = 0

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        return _completed(tensor)

    def all_gather(self, tensor: Tensor, among: Sequence[int] | None = None) -> Pending[list[Tensor]]:
        return _completed([tensor])

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        return _completed(tensor)

    def listen(self, on_message: OnMessage, max_body_bytes: int) -> None:
        pass

    def post(self, targets: Collection[int], header: bytes, body: Tensor = NO_BODY) -> None:
        assert not targets

    def check(self) -> None:
        pass

    def quiet_s(self, rank: int) -> float:
        return 0.0

    def take_traffic(self) -> list[Traffic]:
        return []

    def close(self) -> None:
        pass
