"""A process group, and asynchronous transfers among its ranks.

All-gathers and reduce-scatters are built from torch's sends and receives. Their parts may therefore be uneven, and on
gloo they take a quarter to two thirds of the time of gloo's own collectives.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

TensorsByRank = Mapping[int, Tensor]
"""Contiguous tensors, by the group rank that each is sent to or received from."""
PendingTensor = Callable[[], Tensor]
"""Waits for a transfer, and returns its result."""


@dataclass
class CommunicationStats:
    """What one rank has sent, and how long it has waited, in all its process groups."""

    bytes_to: Counter[int] = field(default_factory=Counter)
    """By the receiver's global rank."""
    waited_s: float = 0.0


class AsyncWork:
    """Transfers in flight. Their tensors must be left alone until `wait` returns."""

    def __init__(self, group: "RankGroup", receives: TensorsByRank, works: Sequence[Any] = ()) -> None:
        self._group = group
        self._works = list(works)
        self._unposted_receives = receives
        # gloo sends only to a receive that is posted. NCCL would hang on one that is posted without its send.
        if group.is_gloo:
            self.send({})

    def send(self, sends: TensorsByRank) -> "AsyncWork":
        """Post these sends, and any receives that are not yet posted."""
        group = self._group
        receives = self._unposted_receives
        self._unposted_receives = {}
        operations = [
            dist.P2POp(operation, tensor, group.ranks[rank], group.process_group)
            for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in tensors.items()
            if tensor.numel()
        ]
        group.stats.bytes_to.update({group.ranks[rank]: tensor.nbytes for rank, tensor in sends.items()})
        if operations:
            self._works += dist.batch_isend_irecv(operations)
        return self

    def wait(self) -> None:
        """On a GPU it returns at once, and the current stream waits."""
        if self._unposted_receives:
            self.send({})
        start = time.perf_counter()
        while self._works:
            self._works.pop(0).wait()
        self._group.stats.waited_s += time.perf_counter() - start

    def wait_on_host(self) -> None:
        """`wait`, for values that the host will act on. If NCCL is aborted this raises, where reading gives garbage."""
        self.send({})
        while not self._group.is_gloo and not all(work.is_completed() for work in self._works):
            time.sleep(0)
        self.wait()


class RankGroup:
    """A process group, as one of its ranks sees it. Between two ranks, tensors arrive in the order of sending."""

    def __init__(self, process_group: Any, stats: CommunicationStats) -> None:
        """With no `process_group`, the group is this rank alone."""
        self.process_group = process_group
        self.stats = stats
        self.ranks: list[int] = dist.get_process_group_ranks(process_group) if process_group else [dist.get_rank()]
        """The global rank of each group rank."""
        self.rank = self.ranks.index(dist.get_rank())
        self.size = len(self.ranks)
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.is_gloo = bool(process_group) and dist.get_backend(process_group) == "gloo"

    def connect(self, device: torch.device, only_all_reduce: bool) -> None:
        """Make NCCL's connections now, while all the group's ranks are at the same point.

        A group's first call blocks the host until every rank has made one, and so does a pair's first transfer in each
        direction. A step would deadlock on either. Each connection takes GPU memory, so none is made for nothing.
        """
        if not self.peers:
            return
        values = torch.zeros(self.size, 1, device=device)
        bytes_before = self.stats.bytes_to.copy()
        work = self.all_reduce(values) if only_all_reduce else self.all_gather(values.unbind())
        work.wait()
        self.stats.bytes_to = bytes_before

    def receive(self, receives: TensorsByRank) -> AsyncWork:
        """Start receiving. Sends can be added to the returned work later."""
        return AsyncWork(self, receives)

    def send_and_receive(self, sends: TensorsByRank, receives: TensorsByRank) -> AsyncWork:
        return AsyncWork(self, receives).send(sends)

    def all_gather(self, shards: Sequence[Tensor]) -> AsyncWork:
        """Fill in the other ranks' `shards`, given this rank's."""
        return self.send_and_receive(
            dict.fromkeys(self.peers, shards[self.rank]), {peer: shards[peer] for peer in self.peers}
        )

    def all_reduce(self, tensor: Tensor) -> AsyncWork:
        if not self.peers:
            return AsyncWork(self, {})
        # Counted as a ring all-reduce, in which each rank sends to one neighbor.
        self.stats.bytes_to[self.ranks[self.rank - 1]] += 2 * tensor.nbytes * len(self.peers) // self.size
        return AsyncWork(self, {}, [dist.all_reduce(tensor, group=self.process_group, async_op=True)])

    def start_sum(self, tensor: Tensor) -> PendingTensor:
        """Start an all-reduce that leaves `tensor` as it is."""
        total = tensor.detach().contiguous().clone() if self.peers else tensor.detach()
        work = self.all_reduce(total)

        def result() -> Tensor:
            work.wait()
            return total

        return result
