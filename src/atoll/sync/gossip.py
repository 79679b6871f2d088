"""NoLoCo (Kolehmainen et al., 2025): each round, islands meet in random pairs. All are averaged once, at the end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.core.seeds import derive
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy, under


def pair_of(step: int, rank: int, size: int) -> list[int]:
    """With an odd number of islands, one is left alone."""
    shuffled = sorted(range(size), key=lambda other: derive("pairs", step, other))
    first = shuffled.index(rank) // 2 * 2
    return sorted(shuffled[first : first + 2])


class Gossip(SyncPolicy):
    """The paper's pair exchanges outer weights and changes, and weighs both by one rate here.

    Their difference is the live weights, so a message needs only those. It codes them as a change from the weights
    that the run began with, which are all that the islands share.
    """

    pairs = True
    shared: Tensor

    def __init__(
        self, replica: Replica, shared: Tensor, codec: Codec, every: int, outer_lr: float, momentum: float
    ) -> None:
        self.shared = shared
        self._weights = replica.weights
        self._scratch = replica.gradients
        self._codec = codec
        self._every = every
        self._outer_lr = outer_lr
        self._momentum = momentum
        self._outer = replica.weights.clone()
        self._velocity = torch.zeros_like(shared)
        self._rank = 0
        self._size = 1

    def seat(self, rank: int, size: int, same: bool) -> None:
        self._rank = rank
        self._size = size

    def partners(self, step: int) -> Sequence[int]:
        return pair_of(step, self._rank, self._size)

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self._every:
            return None
        return self._codec.encode(torch.sub(self._weights, self.shared, out=self._scratch))

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        decoded = self._codec.decode(payloads)
        share = 1 / len(payloads)
        if own == NOT_OURS:
            decoded.add_to(self._outer.copy_(self.shared), [share] * len(payloads))
        else:
            # As a difference of two codes, so that the codec's errors cancel over the pair.
            decoded.add_to(self._weights, [share - (index == own) for index in range(len(payloads))])
            self._velocity.mul_(self._momentum).add_(self._weights.sub_(self._outer), alpha=self._outer_lr)
            self._outer.add_(self._velocity)
        self._weights.copy_(self._outer)

    def own_state(self) -> dict[str, Tensor]:
        return {"outer": self._outer, "velocity": self._velocity} | under("codec", self._codec.state())

    def for_joiner(self) -> Tensor:
        return self._outer

    def landed(self) -> None:
        self._outer.copy_(self.shared)
