"""A group of an island's processes, and transfers among them that go on during compute.

Gathers and scatters are made of torch's sends and receives. They may be uneven, and on gloo they take a quarter to two
thirds of the time of its own collectives.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

Parcels = Mapping[int, Tensor]
"""Contiguous tensors, by the rank within a team that each goes to or comes from."""


@dataclass
class CommunicationStats:
    """What one process has spent on its teams."""

    bytes_to: Counter[int] = field(default_factory=Counter)
    """By the island's rank."""
    waited_s: float = 0.0


class AsyncWork:
    """Transfers under way. Their tensors must be left alone until `wait` returns."""

    def __init__(self, team: "RankGroup", receives: Parcels, works: Sequence[Any] = ()) -> None:
        self._team = team
        self._works = list(works)
        self._receives = receives
        # gloo sends only to a receive that is posted. NCCL would hang on one that is posted without its send.
        if team.receives_early:
            self.send({})

    def send(self, sends: Parcels) -> "AsyncWork":
        team = self._team
        receives = self._receives
        self._receives = {}
        operations = [
            dist.P2POp(operation, tensor, team.ranks[rank], team.group)
            for operation, parcels in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in parcels.items()
            if tensor.numel()
        ]
        team.usage.bytes_to.update({team.ranks[rank]: tensor.nbytes for rank, tensor in sends.items()})
        self._works += dist.batch_isend_irecv(operations) if operations else []
        return self

    def wait(self) -> None:
        if self._receives:
            self.send({})
        start = time.perf_counter()
        while self._works:
            self._works.pop(0).wait()
        self._team.usage.waited_s += time.perf_counter() - start


class RankGroup:
    """Between two members, tensors arrive in the order in which they were sent."""

    def __init__(self, group: Any, usage: CommunicationStats) -> None:
        """With no `group`, the team is this process alone."""
        self.group = group
        self.usage = usage
        self.ranks: list[int] = dist.get_process_group_ranks(group) if group else [dist.get_rank()]
        self.rank, self.size = self.ranks.index(dist.get_rank()), len(self.ranks)
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.receives_early = bool(group) and dist.get_backend(group) == "gloo"

    def expect(self, receives: Parcels) -> AsyncWork:
        return AsyncWork(self, receives)

    def swap(self, sends: Parcels, receives: Parcels) -> AsyncWork:
        return AsyncWork(self, receives).send(sends)

    def all_gather(self, parts: Sequence[Tensor]) -> AsyncWork:
        """Fill in the others' `parts`, given this member's."""
        return self.swap(dict.fromkeys(self.peers, parts[self.rank]), {peer: parts[peer] for peer in self.peers})

    def all_reduce(self, tensor: Tensor) -> AsyncWork:
        if not self.peers:
            return AsyncWork(self, {})
        self.usage.bytes_to[self.ranks[self.rank - 1]] += 2 * tensor.nbytes * len(self.peers) // self.size
        return AsyncWork(self, {}, [dist.all_reduce(tensor, group=self.group, async_op=True)])

    def sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start an all-reduce of a copy. The function waits for it."""
        total = tensor.detach().contiguous().clone() if self.peers else tensor.detach()
        flight = self.all_reduce(total)

        def result() -> Tensor:
            flight.wait()
            return total

        return result
