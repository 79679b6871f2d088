"""`--sync noloco`: gossip averaging in random pairs, with one global average at the end (Kolehmainen et al., 2025)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.core.seeds import derive
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy, with_prefix
from atoll.sync.delta import mean_minus_own
from atoll.sync.presets import LocalUpdateMethod


def pair_of(step: int, rank: int, world_size: int) -> list[int]:
    """The ranks of the pair that `rank` is in at this step. With an odd number of islands, one is left alone."""
    shuffled = sorted(range(world_size), key=lambda other: derive("pairs", step, other))
    first = shuffled.index(rank) // 2 * 2
    return sorted(shuffled[first : first + 2])


class Gossip(SyncPolicy):
    """The paper's pair exchanges outer weights and changes. Here one outer learning rate weighs both.

    Their difference is the live weights, so a message needs only those. It encodes them as a change from the weights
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
        self._outer_weights = replica.weights.clone()
        self._velocity = torch.zeros_like(shared)
        self._rank = 0
        self._world_size = 1

    def begin_generation(self, rank: int, world_size: int, same_members: bool) -> None:
        self._rank = rank
        self._world_size = world_size

    def partners(self, step: int) -> Sequence[int]:
        return pair_of(step, self._rank, self._world_size)

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self._every:
            return None
        return self._codec.encode(torch.sub(self._weights, self.shared, out=self._scratch))

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        decoded = self._codec.decode(payloads)
        if own_index == NOT_OURS:
            decoded.add_to(self._outer_weights.copy_(self.shared), [1 / len(payloads)] * len(payloads))
        else:
            # As a difference of two payloads, so that the codec's errors cancel over the pair.
            decoded.add_to(self._weights, mean_minus_own(len(payloads), own_index))
            self._velocity.mul_(self._momentum).add_(self._weights.sub_(self._outer_weights), alpha=self._outer_lr)
            self._outer_weights.add_(self._velocity)
        self._weights.copy_(self._outer_weights)

    def own_state(self) -> dict[str, Tensor]:
        return {"outer": self._outer_weights, "velocity": self._velocity} | with_prefix("codec", self._codec.state())

    def weights_for_joiner(self) -> Tensor:
        return self._outer_weights

    def after_final_average(self) -> None:
        self._outer_weights.copy_(self.shared)


class GossipMethod(LocalUpdateMethod):
    label = "weights with a random partner"
    state_copies = 3

    def make_local_policy(self, replica: Replica, shared: Tensor) -> SyncPolicy:
        settings = self.settings
        codec = settings.make_codec(replica.layout, shared.device)
        return Gossip(replica, shared, codec, settings.every, settings.outer_lr, settings.outer_momentum)


SYNC_METHODS = {"gossip": GossipMethod}
