"""Which of a replica's ranks are taken."""

import threading

from atoll.core.errors import PeerLost
from atoll.serving.workers.channel import Ping, WorkerChannel


class RankSlots:
    """Rank 0 is this process. The last `num_remote` are for joiners."""

    def __init__(self, size: int, num_remote: int) -> None:
        self.local = range(1, size - num_remote)
        self._remote = range(size - num_remote, size)
        self._changed = threading.Condition()
        self._claimed = set[int]()
        self._ready: dict[int, tuple[WorkerChannel, int]] = {}

    def claim(self, wish: int) -> int:
        """For a joiner: the rank that it had, or another. It is 0 if none is vacant."""
        with self._changed:
            vacant = [rank for rank in self._remote if rank not in self._claimed]
            self._claimed.add(rank := wish if wish in vacant else min(vacant, default=0))
            return rank

    def fill(self, rank: int, channel: WorkerChannel, num_pages: int) -> None:
        with self._changed:
            self._ready[rank] = channel, num_pages
            self._changed.notify_all()

    def vacate(self, rank: int, channel: WorkerChannel) -> None:
        """A process that still lives calls again."""
        with self._changed:
            if self._ready.get(rank, (channel,))[0] is channel:
                self._claimed.discard(rank)
                self._ready.pop(rank, None)
        channel.close()

    def gather(self, timeout_s: float) -> dict[int, tuple[WorkerChannel, int]] | None:
        """By rank: each one's channel and the pages that it has room for, if all are there in time."""
        count = len(self.local) + len(self._remote)
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) == count, timeout_s)
            ready = dict(sorted(self._ready.items()))
        for rank, (channel, _) in list(ready.items()):
            try:
                channel.send(Ping())
                channel.expect(Ping)
            except PeerLost:
                self.vacate(rank, ready.pop(rank)[0])
        return ready if len(ready) == count else None
