"""Islands step on their own, and keep telling each other, coarsely, where they have gone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec, Decoded
from atoll.sync.base import Replica
from atoll.sync.gain import NUM_SIGNS, Gain, sample_signs


class Delta:
    """A `SyncPolicy` that sends a code of the island's weights minus the shared weights.

    On arrival, an island adds the mean of the codes and takes away its own. What the codec missed therefore stays in
    its weights, still useful there, and goes out with a later message. The islands' mean is never changed by a merge.
    """

    shares_gradients = False

    def __init__(self, replica: Replica, shared: Tensor, codec: Codec, every: int, delay: int) -> None:
        self.replica, self.codec, self.every, self.delay = replica, codec, every, delay
        self.shared: Tensor | None = shared
        self._shared = shared
        self._gain = Gain()

    @property
    def lr_scale(self) -> float:
        return self._gain.factor if self.replica.normalizes else 1.0

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self.every:
            return None
        signs = sample_signs(self.replica.gradients, step)
        change = torch.sub(self.replica.weights, self._shared, out=self.replica.gradients)
        if unmerged:
            self._decode(unmerged).add_to(change, [-1.0] * len(unmerged))
        return torch.cat([self.codec.encode(change), signs.view(torch.uint8)])

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        self._gain.observe(torch.stack([payload[-NUM_SIGNS:] for payload in payloads]).view(torch.int8))
        changes, share = self._decode(payloads), 1 / len(payloads)
        changes.add_to(self._shared, [share] * len(payloads))
        changes.add_to(self.replica.weights, [share - (index == own) for index in range(len(payloads))])

    def state(self) -> dict[str, Tensor]:
        return {"gain": self._gain.state} | {f"codec/{name}": tensor for name, tensor in self.codec.state().items()}

    def _decode(self, payloads: Sequence[Tensor]) -> Decoded:
        return self.codec.decode([payload[:-NUM_SIGNS] for payload in payloads])
