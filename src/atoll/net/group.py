"""The `Link` of an epoch with several members: a torch process group, and a way to leave it.

gloo counts a send as done once it is in a buffer, so a member can finish a collective long before a peer on a slow
link does. A member that leaves therefore says how many collectives it completed. The others fail every later one at
once, finish the earlier ones, and then say that they have left too. Connections are cut when all have.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from atoll.net.link import DEADLINE_S, SMALL_BYTES, Pending, gather_bytes, reduce_bytes
from atoll.net.rendezvous import Rendezvous

T = TypeVar("T")

LINGER_S = 150.0
"""How long to wait for the others to leave: enough for full socket buffers to drain at 1 Mbit/s."""
BRIEF_LINGER_S = 2.0
"""The same when nothing that matters can be in those buffers."""
_CPU = torch.device("cpu")
_MAX_TAG = 1 << 30
_UNWIND_S = 0.5


class GroupLink:
    def __init__(
        self,
        group: Any,
        store: Rendezvous,
        names: list[str],
        announce: Callable[[int, str], None],
        nccl_device: torch.device | None = None,
    ) -> None:
        """`announce(num_collectives, reason)` must lead to a call of `member_left` on every other member."""
        self.rank: int = group.rank()
        self.size = len(names)
        self.bytes_sent = 0
        self._group, self._store, self._announce, self._nccl_device = group, store, announce, nccl_device
        self._name = names[self.rank]
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._lock = threading.Condition()
        self._outstanding: dict[int, Pending[Any]] = {}
        self._num_issued = 0
        self._limit = sys.maxsize  # Collectives from this number on cannot complete.
        self._reason = ""
        self._left: set[int] = set()
        self._linger_s = LINGER_S if store.relays else BRIEF_LINGER_S
        # Not a daemon: the interpreter must not exit while peers still need our buffers, or gloo's threads need it.
        self._closer = threading.Thread(target=self._wind_down, name="atoll-link-closer", daemon=False)
        self._works: SimpleQueue[tuple[list[Any], Future[None]] | None] = SimpleQueue()
        self._waiter = threading.Thread(target=self._await_works, name="atoll-link-waiter", daemon=True)
        self._waiter.start()
        for peer, relay in store.relays.items():
            symptom = f"The connection from island {self._name} to island {names[peer]} broke."
            relay.ended.add_done_callback(partial(self._break, symptom, 0))

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        own = tensor.detach()
        staged = self._stage(own)
        # A ring takes two turns on the link, and for a few numbers each is spent queueing behind larger tensors.
        parts = self._parts(staged) if own.nbytes <= SMALL_BYTES else None

        def collect() -> Tensor:
            own.copy_(sum(parts[1:], parts[0]) if parts else staged)
            return tensor

        start = partial(self._gather, parts) if parts else lambda: self._group.allreduce([staged]).get_future()
        return self._issue(start, collect, reduce_bytes(own, self.size))

    def all_gather(self, tensor: Tensor) -> Pending[list[Tensor]]:
        parts = self._parts(self._stage(tensor.detach()))
        return self._issue(
            partial(self._gather, parts),
            lambda: [part.to(tensor.device) for part in parts],
            gather_bytes(tensor, self.size),
        )

    def close(self) -> None:
        with self._lock:
            if self._outstanding:
                self._linger_s = BRIEF_LINGER_S
            num_completed = min(self._outstanding, default=self._num_issued)
        self.member_left(None, num_completed, f"Island {self._name} left the group.")

    def wait_closed(self, check: Callable[[], None]) -> None:
        """Close, then wait until peers have what we sent and nothing writes to the tensors of failed collectives."""
        self.close()
        while self._closer.is_alive():
            check()
            self._closer.join(0.2)

    def member_left(self, rank: int | None, num_collectives: int, reason: str) -> None:
        """No collective after the first `num_collectives` can complete. For a member that died, that is 0."""
        with self._lock:
            if not self._reason:
                self._closer.start()
            if num_collectives < self._limit:
                self._limit, self._reason = num_collectives, reason or "An island left the group."
            for number in [number for number in self._outstanding if number >= self._limit]:
                self._outstanding.pop(number).settle(self._reason)
            if rank is not None:
                self._left.add(rank)
            self._lock.notify_all()

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._nccl_device or _CPU).contiguous()

    def _parts(self, own: Tensor) -> list[Tensor]:
        return [own.clone() if rank == self.rank else torch.empty_like(own) for rank in range(self.size)]

    def _gather(self, parts: list[Tensor]) -> Any:
        if self._nccl_device is not None:
            return self._group.allgather([parts], [parts[self.rank]]).get_future()
        # gloo sends only once told that the peer is ready to receive. Its own all-gather says so after sending, where
        # the word queues behind the data, so the two directions of a slow link take turns. Hence receives first.
        tag = 1 + self._num_issued % _MAX_TAG
        works = [self._group.recv([parts[peer]], peer, tag) for peer in self._peers]
        works += [self._group.send([parts[self.rank]], peer, tag) for peer in self._peers]
        future: Future[None] = Future()
        self._works.put((works, future))
        return future

    def _issue(self, start: Callable[[], Any], collect: Callable[[], T], num_bytes: int) -> Pending[T]:
        """`start` returns a future, of torch's kind or of Python's."""

        def finish() -> T:
            if self._nccl_device is not None:
                future.wait()  # It has completed. This makes the caller's CUDA stream wait for the data.
            return collect()

        pending = Pending(finish)
        with self._lock:
            number = self._num_issued
            if number >= self._limit:
                pending.settle(self._reason)
                return pending
            try:
                future = start()
            except RuntimeError as error:  # A send on a broken connection fails at once.
                future = Future()
                future.set_exception(error)
            self._outstanding[number] = pending
            self._num_issued += 1
            self.bytes_sent += num_bytes
        future.add_done_callback(partial(self._completed, number))
        return pending

    def _completed(self, number: int, future: Any) -> None:
        try:
            future.result() if isinstance(future, Future) else future.value()
        except RuntimeError as error:
            return self._break(f"An exchange failed on island {self._name}: {error}", number)
        with self._lock:
            if pending := self._outstanding.pop(number, None):
                pending.settle()
            self._lock.notify_all()

    def _break(self, symptom: str, number: int, _: object = None) -> None:
        """The data's path shows a death a moment before the control connection does, but the latter knows more."""
        with self._lock:
            explained = self._lock.wait_for(lambda: number >= self._limit or self._group is None, timeout=1.0)
        if not explained:
            self.member_left(None, 0, symptom)

    def _await_works(self) -> None:
        """Sends and receives have no futures, so this thread waits for them."""
        while job := self._works.get():
            works, future = job
            try:
                for work in works:
                    work.wait(timedelta(seconds=DEADLINE_S))
                future.set_result(None)
            except RuntimeError as error:
                future.set_exception(error)

    def _wind_down(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._outstanding and self._num_issued >= self._limit)
            self._left.add(self.rank)
        self._announce(self._limit, self._reason)
        with self._lock:
            self._lock.wait_for(lambda: self._limit == 0 or len(self._left) >= self.size, self._linger_s)
            last_reference, self._group = [self._group], None
        self._cut(last_reference[0])
        # gloo never fails a receive that was cut off halfway. The wait for it, and the group's destructor, then last
        # until the deadline. No more data can arrive, so it is safe to leave those threads behind.
        destructor = threading.Thread(target=last_reference.clear, name="atoll-link-destructor", daemon=True)
        destructor.start()
        self._works.put(None)
        for thread in destructor, self._waiter:
            thread.join(_UNWIND_S)

    def _cut(self, group: Any) -> None:
        if self._nccl_device is not None:
            (group.shutdown if self._limit else group.abort)()
        else:
            # gloo ignores `abort`, but a receive that times out closes all its connections.
            for peer in self._peers:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
        for relay in self._store.relays.values():
            relay.close()
