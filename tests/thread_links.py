"""Links between the threads of one process."""

import threading
from collections.abc import Collection, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from torch import Tensor

from atoll.core.errors import PeerLost
from atoll.net.collectives.link import NO_BODY, Link, OnMessage, Pending, gather_bytes, reduce_bytes
from atoll.net.collectives.traffic_meter import Traffic

T = TypeVar("T")


class _Table:
    """Where threads meet: for each numbered collective, what each rank has brought so far."""

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.inboxes: list[SimpleQueue[tuple[int, bytes, Tensor] | None]] = [SimpleQueue() for _ in range(size)]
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

    def all_gather(self, tensor: Tensor, among: Sequence[int] | None = None) -> Pending[list[Tensor]]:
        ranks = among or range(self.size)
        self.bytes_sent += gather_bytes(tensor, len(ranks))
        gathered: list[Tensor] = []
        return self._bring(tensor.detach(), gathered, Pending(lambda: [gathered[rank] for rank in ranks]))

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        self.bytes_sent += tensor.nbytes * len(targets) * (self.rank == source)
        gathered: list[Tensor] = []
        pending = Pending(lambda: tensor.copy_(gathered[source]) if self.rank in targets else tensor)
        return self._bring(tensor.detach(), gathered, pending)

    def listen(self, on_message: OnMessage, max_body_bytes: int) -> None:
        def deliver() -> None:
            while mail := self._table.inboxes[self.rank].get():
                on_message(*mail)

        threading.Thread(target=deliver, name="atoll-mail", daemon=True).start()

    def post(self, targets: Collection[int], note: bytes, body: Tensor = NO_BODY) -> None:
        self.bytes_sent += (len(note) + len(body)) * len(targets)
        for target in targets:
            self._table.inboxes[target].put((self.rank, note, body.cpu()))

    def check(self) -> None:
        if self._table.closed:
            raise PeerLost(self._table.closed)

    def quiet_s(self, rank: int) -> float:
        return 0.0

    def take_traffic(self) -> list[Traffic]:
        return []

    def close(self) -> None:
        self._table.inboxes[self.rank].put(None)
        with self._table.lock:
            self._table.closed = self._table.closed or f"Member {self.rank} closed its link."
            for brought in self._table.rounds.values():
                for _, _, pending in brought.values():
                    pending.complete(self._table.closed)
            self._table.rounds.clear()

    def _bring(self, tensor: Tensor, gathered: list[Tensor] | None, pending: Pending[T]) -> Pending[T]:
        with self._table.lock:
            if self._table.closed:
                pending.complete(self._table.closed)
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
            pending.complete()


def thread_links(size: int) -> list[Link]:
    """Links between threads of this process. They count the bytes that a network would carry."""
    table = _Table(size)
    return [_ThreadLink(table, rank, size) for rank in range(size)]
