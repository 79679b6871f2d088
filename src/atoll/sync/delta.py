"""Islands step on their own, and keep telling each other, coarsely, where they have gone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.sync.base import Replica, SyncPolicy, under


class Delta(SyncPolicy):
    """Sends a code of the island's weights minus the shared weights.

    On arrival, an island adds the mean of the codes and takes away its own. What the codec missed therefore stays in
    its weights, still useful there, and goes out with a later message. The islands' mean is never changed by a merge.
    """

    shared: Tensor

    def __init__(self, replica: Replica, shared: Tensor, codec: Codec, every: int, delay: int) -> None:
        self.replica = replica
        self.codec = codec
        self.every = every
        self.delay = delay
        self.shared = shared

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self.every:
            return None
        change = torch.sub(self.replica.weights, self.shared, out=self.replica.gradients)
        if unmerged:
            self.codec.decode(unmerged).add_to(change, [-1.0] * len(unmerged))
        return self.codec.encode(change)

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        changes = self.codec.decode(payloads)
        share = 1 / len(payloads)
        changes.add_to(self.shared, [share] * len(payloads))
        changes.add_to(self.replica.weights, [share - (index == own) for index in range(len(payloads))])

    def own_state(self) -> dict[str, Tensor]:
        return under("codec", self.codec.state())
