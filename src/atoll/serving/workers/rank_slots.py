"""Tracks which ranks of a replica have a worker."""

import threading
from typing import NamedTuple

from atoll.core.errors import PeerLost
from atoll.serving.workers.channel import Ping, WorkerChannel


class ReadyRank(NamedTuple):
    channel: WorkerChannel
    max_blocks: int
    """How many blocks of KV cache it has room for."""
    gpu: str | None
    """None unless it has a GPU of this machine that NCCL can use."""


class RankSlots:
    """Rank 0 is this process. The last `num_remote` ranks are for workers that join from other machines."""

    def __init__(self, size: int, num_remote: int) -> None:
        self.local = range(1, size - num_remote)
        self._remote = range(size - num_remote, size)
        self._changed = threading.Condition()
        self._claimed = set[int]()
        self._ready: dict[int, ReadyRank] = {}

    def claim(self, preferred_rank: int) -> int:
        """A remote rank for a joiner: the one that it had before, or another. It is 0 if none is vacant."""
        with self._changed:
            vacant = [rank for rank in self._remote if rank not in self._claimed]
            rank = preferred_rank if preferred_rank in vacant else min(vacant, default=0)
            self._claimed.add(rank)
            return rank

    def fill(self, rank: int, ready: ReadyRank) -> None:
        with self._changed:
            self._ready[rank] = ready
            self._changed.notify_all()

    def vacate(self, rank: int, channel: WorkerChannel) -> None:
        """Closes the channel. A worker that is still alive then reconnects."""
        with self._changed:
            if rank not in self._ready or self._ready[rank].channel is channel:
                self._claimed.discard(rank)
                self._ready.pop(rank, None)
        channel.close()

    def wait_for_all(self, timeout_s: float) -> dict[int, ReadyRank] | None:
        """All ranks but 0, in order. None if one is not ready in time, or no longer responds."""
        count = len(self.local) + len(self._remote)
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) == count, timeout_s)
            ready = dict(sorted(self._ready.items()))
        for rank, (channel, _, _) in list(ready.items()):
            try:
                channel.send(Ping())
                channel.expect(Ping)
            except PeerLost:
                del ready[rank]
                self.vacate(rank, channel)
        return ready if len(ready) == count else None
