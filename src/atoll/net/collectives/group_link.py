"""The `Link` of a generation with several members: a torch process group that can be left without blocking."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial, reduce
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.errors import PeerLost
from atoll.net.collectives.link import DEADLINE_S, NO_BODY, SMALL_BYTES, OnMessage, Pending, gather_bytes, reduce_bytes
from atoll.net.collectives.messenger import Messenger
from atoll.net.collectives.rendezvous import Rendezvous
from atoll.net.collectives.traffic_meter import Traffic, TrafficMeter

T = TypeVar("T")

_CPU = torch.device("cpu")
_MAX_TAG = 1 << 30
_UNWIND_S = 0.1


class GroupLink:
    def __init__(
        self,
        group: Any,
        store: Rendezvous,
        names: list[str],
        pulse: Callable[[], None],
        quiet_s: Callable[[int], float],
        nccl: tuple[Any, torch.device] | None = None,
    ) -> None:
        """`group` is gloo's. With an `nccl` group as well, that one carries what all members take part in.

        `pulse` is called now and then during a wait.
        """
        self.rank: int = group.rank()
        self.size = len(names)
        self.bytes_sent = 0
        self._group = group
        self._store = store
        self._pulse = pulse
        self._quiet_s = quiet_s
        self._nccl: Any = nccl and nccl[0]
        self._device = nccl[1] if nccl else _CPU
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._local_meters = {peer: TrafficMeter() for peer in self._peers if peer not in store.relays}
        self._messenger: Messenger | None = None
        self._lock = threading.Lock()
        self._outstanding: dict[int, Pending[Any]] = {}
        self._num_issued = 0
        self._failure: str | None = None
        self._works: SimpleQueue[tuple[list[Any], Future[None]] | None] = SimpleQueue()
        self._waiter = threading.Thread(target=self._await_works, name="atoll-link-waiter", daemon=True)
        self._waiter.start()
        for peer, relay in store.relays.items():
            relay.ended.add_done_callback(partial(self.fail, f"The connection to island {names[peer]} broke."))

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        own = tensor.detach()
        staged = own.to(self._device).contiguous()
        group = self._nccl or self._group
        # A ring takes two turns on the link, and for a few numbers each is spent queueing behind larger tensors.
        parts = self._gather_buffers(staged, range(self.size)) if own.nbytes <= SMALL_BYTES else None

        def collect() -> Tensor:
            own.copy_(reduce(torch.add, parts.values()) if parts else staged)
            mapped.release(own)
            return tensor

        def start_ring() -> Any:
            future = group.allreduce([staged]).get_future()
            if mapped.is_mapped(own):
                # Nobody may wait for it until all of a gradient has been summed.
                future.add_done_callback(lambda _: mapped.release(own))
            return future

        num_bytes = reduce_bytes(own, self.size)
        if parts:
            return self._issue(partial(self._gather, parts), collect, num_bytes)
        self._record_received((self.rank + 1) % self.size, num_bytes)
        return self._issue(start_ring, collect, num_bytes)

    def all_gather(self, tensor: Tensor, among: Sequence[int] | None = None) -> Pending[list[Tensor]]:
        parts = self._gather_buffers(tensor.detach(), among or range(self.size))
        return self._issue(
            partial(self._gather, parts),
            lambda: [part.to(tensor.device) for part in parts.values()],
            gather_bytes(tensor, len(parts)),
        )

    def send(self, tensor: Tensor, source: int, targets: Collection[int]) -> Pending[Tensor]:
        staged = tensor.detach().cpu().contiguous()
        receives = {source: staged} if self.rank in targets else {}
        sends = dict.fromkeys(targets, staged) if self.rank == source else {}
        return self._issue(
            partial(self._transfer, receives, sends),
            lambda: tensor.copy_(staged) if receives else tensor,
            tensor.nbytes * len(sends),
        )

    def listen(self, on_message: OnMessage, max_body_bytes: int) -> None:
        def counted(sender: int, header: bytes, body: Tensor) -> None:
            self._record_received(sender, len(header) + len(body))
            on_message(sender, header, body)

        self._messenger = Messenger(self._group, self._peers, _MAX_TAG + 1, counted, max_body_bytes)
        self._messenger.start()

    def post(self, targets: Collection[int], header: bytes, body: Tensor = NO_BODY) -> None:
        assert self._messenger
        with self._lock:
            self.bytes_sent += (len(header) + len(body)) * len(targets)
        self._messenger.post(targets, header, body.cpu())

    def check(self) -> None:
        self._pulse()
        failure = self._failure or (self._messenger and self._messenger.failure)
        if failure:
            raise PeerLost(failure)

    def quiet_s(self, rank: int) -> float:
        return self._quiet_s(rank)

    def take_traffic(self) -> list[Traffic]:
        meters = [(peer, "", meter) for peer, meter in self._local_meters.items()]
        for peer, relay in self._store.relays.items():
            meters += [(peer, path, meter) for path, meter in relay.meters.items()]
        traffic = []
        for peer, path, meter in meters:
            num_bytes, seconds = meter.take()
            if num_bytes:
                traffic.append(Traffic(peer, path, num_bytes, seconds))
        return traffic

    def fail(self, reason: str, _: object = None) -> None:
        """From any thread: every collective that has not completed raises `PeerLost`."""
        with self._lock:
            self._failure = self._failure or reason
            while self._outstanding:
                self._outstanding.popitem()[1].complete(self._failure)

    def close(self) -> None:
        self.fail("The generation is over.")
        last_reference = [self._group, self._nccl]
        self._group = None
        self._nccl = None
        if last_reference[0] is None:
            return
        self._abort(*last_reference)
        # gloo never fails a receive that was cut off halfway. The wait for it, and the group's destructor, then last
        # until the deadline. No more data can arrive, so it is safe to leave those threads behind.
        destructor = threading.Thread(target=last_reference.clear, name="atoll-link-destructor", daemon=True)
        destructor.start()
        self._works.put(None)
        deadline = time.monotonic() + _UNWIND_S
        threads = [destructor, self._waiter]
        if self._messenger:
            threads += self._messenger.close()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _record_received(self, sender: int, num_bytes: int) -> None:
        if meter := self._local_meters.get(sender):
            meter.add(num_bytes)

    def _gather_buffers(self, own: Tensor, ranks: Sequence[int]) -> dict[int, Tensor]:
        own = own.to(self._device if len(ranks) == self.size else _CPU, copy=True).contiguous()
        return {rank: own if rank == self.rank else torch.empty_like(own) for rank in ranks}

    def _gather(self, parts: dict[int, Tensor]) -> Any:
        if self._nccl is not None and len(parts) == self.size:
            return self._nccl.allgather([list(parts.values())], [parts[self.rank]]).get_future()
        others = {rank: part for rank, part in parts.items() if rank != self.rank}
        return self._transfer(others, dict.fromkeys(others, parts[self.rank]))

    def _transfer(self, receives: dict[int, Tensor], sends: dict[int, Tensor]) -> Any:
        # gloo sends only once told that the peer is ready to receive. Its own all-gather says so after sending, where
        # the word queues behind the data, so the two directions of a slow link take turns. Hence receives first.
        tag = 1 + self._num_issued % _MAX_TAG
        for peer, tensor in receives.items():
            self._record_received(peer, tensor.nbytes)
        works = [self._group.recv([tensor], peer, tag) for peer, tensor in receives.items()]
        works += [self._group.send([tensor], peer, tag) for peer, tensor in sends.items()]
        future: Future[None] = Future()
        self._works.put((works, future))
        return future

    def _issue(self, start: Callable[[], Any], collect: Callable[[], T], num_bytes: int) -> Pending[T]:
        """`start` returns a future, of torch's kind or of Python's."""

        def finish() -> T:
            if self._device != _CPU and not isinstance(future, Future):
                future.wait()  # It has completed. This makes the caller's CUDA stream wait for the data.
            return collect()

        pending = Pending(finish, self._pulse)
        with self._lock:
            number = self._num_issued
            if self._failure:
                pending.complete(self._failure)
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
            if isinstance(future, Future):
                future.result()
            else:
                future.value()
        except RuntimeError:
            return self.fail("A connection to another island broke.")
        with self._lock:
            if pending := self._outstanding.pop(number, None):
                pending.complete()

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

    def _abort(self, group: Any, nccl: Any) -> None:
        if nccl is not None:
            nccl.abort()
        # gloo ignores `abort`, but a receive that times out closes all its connections.
        for peer in self._peers:
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
        self._store.close()
