"""`--sync delta` and `lowrank`: islands take steps of their own, and keep exchanging compressed weight changes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.sync.base import Replica, SyncPolicy, with_prefix
from atoll.sync.presets import LocalUpdateMethod


def mean_minus_own(num_payloads: int, own_index: int) -> list[float]:
    """The factors that add the mean of the payloads, and take away this island's own."""
    mean = 1 / num_payloads
    return [mean - 1 if index == own_index else mean for index in range(num_payloads)]


class Delta(SyncPolicy):
    """Sends the island's weights minus the shared weights, compressed.

    On arrival, an island adds the mean of the payloads and takes away its own. What the codec missed therefore stays in
    its weights, still useful there, and goes out with a later message. A merge never changes the islands' mean.
    """

    shared: Tensor

    def __init__(self, replica: Replica, shared: Tensor, codec: Codec, every: int, delay: int) -> None:
        self.shared = shared
        self.delay = delay
        self._replica = replica
        self._codec = codec
        self._every = every

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self._every:
            return None
        change = torch.sub(self._replica.weights, self.shared, out=self._replica.gradients)
        if unmerged:
            self._codec.decode(unmerged).add_to(change, [-1.0] * len(unmerged))
        return self._codec.encode(change)

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        changes = self._codec.decode(payloads)
        changes.add_to(self.shared, [1 / len(payloads)] * len(payloads))
        changes.add_to(self._replica.weights, mean_minus_own(len(payloads), own_index))

    def own_state(self) -> dict[str, Tensor]:
        return with_prefix("codec", self._codec.state())


class DeltaMethod(LocalUpdateMethod):
    label = "weight changes"

    def make_local_policy(self, replica: Replica, shared: Tensor) -> SyncPolicy:
        codec = self.settings.make_codec(replica.layout, shared.device)
        return Delta(replica, shared, codec, self.settings.every, self.settings.delay)


SYNC_METHODS = {"delta": DeltaMethod}
