"""State that only one island holds, kept in the others' memory as parity (REFT). Any one island's can be rebuilt.

Each of n members cuts its bytes into n - 1 blocks, and sends one to every other member, which keeps the XOR of those
that it gets. That costs each member 1/(n - 1) of the state in memory, and one copy of it on the link.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.checkpoint.base import DamagedCheckpoint
from atoll.checkpoint.format import new_checksum
from atoll.net.collectives.link import Link, Pending


def _checksum(data: Tensor) -> Tensor:
    return torch.tensor(list(new_checksum(data.numpy()).digest()), dtype=torch.uint8)


class Parity:
    """The parity of one step. Every member of the link creates it at the same point, from a tensor of the same size."""

    def __init__(self, link: Link, own: Tensor) -> None:
        """The blocks travel in the background."""
        self.index = link.rank
        self.count = link.size
        self._dtype = own.dtype
        self._size = own.nbytes
        self._block_bytes = -(-own.nbytes // (link.size - 1))
        self._own = torch.zeros(self._block_bytes * (link.size - 1), dtype=torch.uint8)
        self._own[: own.nbytes].copy_(own.view(torch.uint8))
        self._parity = torch.zeros(self._block_bytes, dtype=torch.uint8)
        self._checksums = link.all_gather(_checksum(self._own[: self._size]))
        self._arriving: list[Pending[Tensor]] = []
        for shift in range(1, link.size):
            for source in range(link.size):
                holder = (source + shift) % link.size
                block = self._block(holder) if source == link.rank else self._empty(holder == link.rank)
                pending = link.send(block, source, [holder])
                if holder == link.rank:
                    self._arriving.append(pending)

    @property
    def own(self) -> Tensor:
        """This member's tensor, as it was."""
        return self._own[: self._size].view(self._dtype)

    def is_whole(self) -> bool:
        """Whether all blocks have arrived. It also folds in those that have, which frees their memory."""
        while self._arriving and self._arriving[0].succeeded:
            self._parity.bitwise_xor_(self._arriving.pop(0).wait())
        return not self._arriving and self._checksums.succeeded

    def rebuild(self, link: Link, ranks: Sequence[int | None]) -> Tensor:
        """The lost member's tensor. `ranks` gives each member's rank in the new `link`, and None for that one."""
        lost = ranks.index(None)
        survivors = {index: rank for index, rank in enumerate(ranks) if rank is not None}
        recovered = self._parity.clone()
        for holder, holder_rank in survivors.items():
            for source, rank in survivors.items():
                if source != holder:
                    block = self._block(holder) if source == self.index else self._empty(holder == self.index)
                    link.send(block, rank, [holder_rank]).wait()
                    if holder == self.index:
                        recovered.bitwise_xor_(block)
        blocks = link.all_gather(recovered).wait()
        data = torch.cat([blocks[rank] for rank in survivors.values()])[: self._size]
        if not torch.equal(_checksum(data), self._checksums.wait()[lost]):
            raise DamagedCheckpoint("The state rebuilt from parity does not match its checksum.")
        return data.view(self._dtype)

    def _block(self, holder: int) -> Tensor:
        """The block of this member's bytes that `holder` gets. A member gets none of its own."""
        position = holder - 1 if holder > self.index else holder
        start = position * self._block_bytes
        return self._own[start : start + self._block_bytes]

    def _empty(self, is_receiver: bool) -> Tensor:
        return torch.empty(self._block_bytes if is_receiver else 0, dtype=torch.uint8)
