"""The `Link` of a generation with several members: a torch process group that can be left without blocking."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial, reduce
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device import device_kind
from atoll.core.errors import PeerLost, describe
from atoll.net import waiting
from atoll.net.collectives.device_waiter import DeviceWaiter, IsDone
from atoll.net.collectives.host_staging import HostStaging, pinned_like
from atoll.net.collectives.link import DEADLINE_S, NO_BODY, SMALL_BYTES, OnMessage, Pending, gather_bytes, reduce_bytes
from atoll.net.collectives.messenger import Messenger
from atoll.net.collectives.nccl import AbortableGroup
from atoll.net.collectives.rendezvous import Rendezvous
from atoll.net.collectives.traffic_meter import Traffic, TrafficMeter

T = TypeVar("T")
_Start = Callable[[int], Any]
"""Given a tag, it starts transfers in gloo. It returns a future, of torch's kind or of Python's."""

_MAX_TAG = 1 << 30
_UNWIND_S = 0.1


class GroupLink:
    """gloo completes every collective. On a GPU, it begins once a copy to the host, or NCCL's part, has completed."""

    def __init__(
        self,
        group: Any,
        store: Rendezvous,
        names: list[str],
        pulse: Callable[[], None],
        quiet_s: Callable[[int], float],
        device: torch.device,
        nccl: AbortableGroup | None,
    ) -> None:
        """`group` is gloo's. An `nccl` group carries the large tensors of collectives that all members take part in.

        `pulse` is called now and then during a wait.
        """
        self.rank: int = group.rank()
        self.size = len(names)
        self.bytes_sent = 0
        self._group = group
        self._store = store
        self._pulse = pulse
        self._quiet_s = quiet_s
        self._device = device
        self._nccl = nccl
        self._nccl_aborted: Future[None] | None = None
        has_gpu = device_kind(device) == "cuda"
        self._staging = HostStaging(device) if has_gpu else None
        self._device_waiter = DeviceWaiter(device, self._fail_on_device) if has_gpu else None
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

        def collect(total: Tensor) -> Tensor:
            own.copy_(total, non_blocking=self._is_on_gpu(own))
            mapped.release(own)
            return tensor

        # A ring takes two turns on the link, and for a few numbers each is spent queueing behind larger tensors.
        if own.nbytes <= SMALL_BYTES:
            return self._gather_by_gloo(own, range(self.size), lambda parts: collect(reduce(torch.add, parts)))
        num_bytes = reduce_bytes(own, self.size)
        self._record_received((self.rank + 1) % self.size, num_bytes)
        if self._nccl:
            staged = own.to(self._device).contiguous()
            return self._issue_by_nccl(lambda nccl: nccl.allreduce([staged]), lambda: collect(staged), num_bytes)

        is_ready: IsDone | None
        if self._staging and self._is_on_gpu(own):
            staged, is_ready = self._staging.download(own)
        else:
            staged = own.cpu().contiguous()
            # gloo matches rings by their order, so this one must not overtake those that wait for a copy.
            is_ready = (lambda: True) if self._staging else None

        def start_ring(_tag: int) -> Any:
            future = self._group.allreduce([staged]).get_future()
            if mapped.is_mapped(own):
                # Nobody may wait for it until all of a gradient has been summed.
                future.add_done_callback(lambda _: mapped.release(own))
            return future

        return self._issue(start_ring, lambda: collect(staged), num_bytes, is_ready)

    def all_gather(self, tensor: Tensor, among: Sequence[int] | None = None) -> Pending[list[Tensor]]:
        ranks = among or range(self.size)

        def collect(parts: Sequence[Tensor]) -> list[Tensor]:
            return [part.to(tensor.device, non_blocking=self._is_on_gpu(tensor)) for part in parts]

        # All members must choose alike, and they may keep the same tensor on different devices. So its size decides.
        if not self._nccl or len(ranks) < self.size or tensor.nbytes <= SMALL_BYTES:
            return self._gather_by_gloo(tensor.detach(), ranks, collect)
        own = tensor.detach().to(self._device, copy=True).contiguous()
        parts = [own if rank == self.rank else torch.empty_like(own) for rank in ranks]
        for peer in self._peers:
            self._record_received(peer, own.nbytes)
        num_bytes = gather_bytes(own, self.size)
        return self._issue_by_nccl(lambda nccl: nccl.allgather([parts], [own]), lambda: collect(parts), num_bytes)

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
        """From any thread: every collective that has not completed raises `PeerLost`, and NCCL's kernels end."""
        with self._lock:
            self._failure = self._failure or reason
            while self._outstanding:
                self._outstanding.popitem()[1].complete(self._failure)
            if self._nccl and not self._nccl_aborted:
                self._nccl_aborted = waiting.start(self._nccl.abort)

    def close(self) -> None:
        self.fail("The generation is over.")
        last_reference = [self._group]
        self._group = None
        self._nccl = None
        if last_reference[0] is None:
            return
        self._close_connections(last_reference[0])
        # gloo never fails a receive that was cut off halfway. The wait for it, and the group's destructor, then last
        # until the deadline. No more data can arrive, so it is safe to leave those threads behind.
        destructor = threading.Thread(target=last_reference.clear, name="atoll-link-destructor", daemon=True)
        destructor.start()
        self._works.put(None)
        threads = [destructor, self._waiter]
        if self._messenger:
            threads += self._messenger.close()
        if self._staging and self._device_waiter:
            self._device_waiter.close()
            self._staging.close()
            threads.append(self._device_waiter.thread)
        deadline = time.monotonic() + _UNWIND_S
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def frees_device_within(self, timeout_s: float) -> bool:
        """After `close`: whether NCCL's kernels have ended. Until they have, they can write to their tensors."""
        if self._nccl_aborted is None:
            return True
        return bool(wait([self._nccl_aborted], timeout_s).done) and not self._nccl_aborted.exception()

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        return self._staging is not None and tensor.device == self._device

    def _fail_on_device(self, cause: str) -> None:
        first_line = cause.partition("\n")[0].rstrip(".")
        self.fail(f"An exchange with the other islands failed on the GPU: {first_line}.")

    def _record_received(self, sender: int, num_bytes: int) -> None:
        if meter := self._local_meters.get(sender):
            meter.add(num_bytes)

    def _gather_by_gloo(self, own: Tensor, ranks: Sequence[int], collect: Callable[[list[Tensor]], T]) -> Pending[T]:
        is_ready = None
        make_buffer: Callable[[Tensor], Tensor] = torch.empty_like
        if self._staging and self._is_on_gpu(own):
            staged, is_ready = self._staging.snapshot(own)
            make_buffer = pinned_like
        else:
            staged = own.to("cpu", copy=True).contiguous()
        receives = {rank: make_buffer(staged) for rank in ranks if rank != self.rank}
        parts = [receives.get(rank, staged) for rank in ranks]
        start = partial(self._transfer, receives, dict.fromkeys(receives, staged))
        return self._issue(start, lambda: collect(parts), gather_bytes(own, len(ranks)), is_ready)

    def _issue_by_nccl(self, collective: Callable[[Any], Any], collect: Callable[[], T], num_bytes: int) -> Pending[T]:
        """A member's aborted kernel still signals its neighbors, whose collective then completes with garbage and no
        error. So the result counts only when every member has confirmed that its part completed before any abort.
        """
        assert self._nccl
        has_completed = None
        try:
            has_completed = self._nccl.launch(collective)
        except RuntimeError as error:
            self._fail_on_device(describe(error))
        confirmations = {peer: torch.empty(1, dtype=torch.uint8) for peer in self._peers}
        confirm = partial(self._transfer, confirmations, dict.fromkeys(self._peers, torch.ones(1, dtype=torch.uint8)))
        return self._issue(confirm, collect, num_bytes, has_completed)

    def _transfer(self, receives: dict[int, Tensor], sends: dict[int, Tensor], tag: int) -> Any:
        # gloo sends only once told that the peer is ready to receive. Its own all-gather says so after sending, where
        # the word queues behind the data, so the two directions of a slow link take turns. Hence receives first.
        for peer, tensor in receives.items():
            self._record_received(peer, tensor.nbytes)
        works = [self._group.recv([tensor], peer, tag) for peer, tensor in receives.items()]
        works += [self._group.send([tensor], peer, tag) for peer, tensor in sends.items()]
        future: Future[None] = Future()
        self._works.put((works, future))
        return future

    def _issue(
        self, start: _Start, collect: Callable[[], T], num_bytes: int, is_ready: IsDone | None = None
    ) -> Pending[T]:
        """With `is_ready`, `start` runs on another thread once that work on the GPU has completed."""
        pending = Pending(collect, self._pulse)
        with self._lock:
            if self._failure:
                pending.complete(self._failure)
                return pending
            number = self._num_issued
            self._outstanding[number] = pending
            self._num_issued += 1
            self.bytes_sent += num_bytes
        if is_ready:
            assert self._device_waiter
            self._device_waiter.after(is_ready, partial(self._start, start, number))
        else:
            self._start(start, number)
        return pending

    def _start(self, start: _Start, number: int) -> None:
        with self._lock:
            if self._failure:
                return
            try:
                future = start(1 + number % _MAX_TAG)
            except RuntimeError as error:  # A send on a broken connection fails at once.
                future = Future()
                future.set_exception(error)
        future.add_done_callback(partial(self._completed, number))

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

    def _close_connections(self, group: Any) -> None:
        # gloo ignores `abort`, but a receive that times out closes all its connections.
        for peer in self._peers:
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
        self._store.close()
