"""Tensor parallelism's all-reduce over NCCL, for a pipeline stage whose ranks each have a GPU of this machine.

NCCL does not notice a lost rank: its kernels wait for ever, and an abort ends them with garbage and no error. So the
channels stay in charge. A process that loses one closes all of the stage's channels, and only then aborts. Hence a
forward pass is sound if every rank still answers after it.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from atoll.core.errors import PeerLost, describe_failure
from atoll.net.collectives.nccl import ABORT_S, AbortableGroup, nccl_group
from atoll.net.waiting import start
from atoll.serving.workers.channel import Ping, WorkerChannel


class GpuGroup:
    """One process's side of a stage's communicator. The leader has one for a later stage too, and never connects it."""

    def __init__(self, channels: list[WorkerChannel]) -> None:
        """`channels` lead from the leader to the stage's other ranks, or from one of those to the leader."""
        self.channels = channels
        self._communicator: AbortableGroup | None = None
        self._lock = threading.Lock()
        self._failure: PeerLost | None = None
        self._aborted: Future[None] | None = None
        for channel in channels:
            channel.receive_in_background(self._fail)

    def connect(self, store_path: str, rank: int, size: int, device: torch.device) -> None:
        """Returns once all ranks have called it. They meet in the file `store_path`, which only this user can read."""
        with self._nccl_errors():
            group = nccl_group(dist.FileStore(store_path, size), rank, size, device, self._raise_failure)
            with self._lock:
                self._communicator = AbortableGroup(group)
                self._abort_if_failed()

    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        """It overwrites `term`. The returned function makes the GPU wait for the total, and never the host."""
        total = term.contiguous()
        work = self._call(lambda group: group.allreduce([total]))

        def wait_for_total() -> Tensor:
            self._call(lambda _: work.wait())
            return total

        return wait_for_total

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Fills a contiguous tensor with the first rank's."""
        self._call(lambda group: group.broadcast([tensor], dist.BroadcastOptions()).wait())
        return tensor

    def check(self) -> None:
        """Raises `PeerLost` if this process has aborted, or torch's watchdog has done so for it."""
        if self._communicator and self._call(lambda group: group.get_error()).name != "SUCCESS":
            self._fail(PeerLost("NCCL failed, and torch has aborted it."))
        self._raise_failure()

    def confirm(self) -> None:
        """On the leader, after a pass's results have reached the host: raises `PeerLost` unless they are sound."""
        for channel in self.channels:
            channel.send(Ping())
        for channel in self.channels:
            channel.expect(Ping)
        self.check()

    def close(self) -> None:
        """It also closes the channels."""
        self._fail(PeerLost("The ranks have been disconnected."))
        if self._aborted:
            wait([self._aborted], ABORT_S)

    def _call(self, function: Callable[[Any], Any]) -> Any:
        assert self._communicator
        with self._nccl_errors():
            return self._communicator.call(function)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _fail(self, error: PeerLost) -> None:
        with self._lock:
            if not self._failure:
                self._failure = error
                for channel in self.channels:
                    channel.fail(error)
                self._abort_if_failed()

    def _abort_if_failed(self) -> None:
        if self._failure and self._communicator:
            self._aborted = start(self._communicator.abort)

    @contextmanager
    def _nccl_errors(self) -> Iterator[None]:
        """Turns an error of NCCL's into the loss of the group, and reports the first cause of that."""
        self._raise_failure()
        try:
            yield
        except RuntimeError as error:
            self._fail(PeerLost(f"NCCL failed: {describe_failure(error)}."))
        self._raise_failure()
