"""Streaming DiLoCo (Douillard et al., 2025). With one fragment, no delay and no mixing, it is DiLoCo."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.core.layout import Layout
from atoll.sync.base import Replica

_BLOCKS_PER_FRAGMENT = 3


def plan_fragments(layout: Layout, count: int | None) -> list[list[slice]]:
    """Blocks are dealt to the fragments in turn. The last fragment takes what is in no block, such as embeddings."""
    if count == 1:
        return [[slice(0, layout.size)]]
    found = {name: re.search(r"\.(\d+)\.", name) for name in layout.spans}
    numbers = {name: int(match[1]) for name, match in found.items() if match}
    outside = len(numbers) < len(found)
    dealt = count - outside if count else -(-len(set(numbers.values())) // _BLOCKS_PER_FRAGMENT)
    fragments: list[list[slice]] = [[] for _ in range(dealt + 1)]
    for name, span in layout.spans.items():
        fragments[numbers[name] % dealt if name in numbers else dealt].append(span)
    return [fragment for fragment in fragments if fragment]


class Streaming:
    """A `SyncPolicy` that treats each fragment's change over `every` steps as a gradient for Nesterov's method."""

    shares_gradients = False

    def __init__(
        self,
        replica: Replica,
        shared: Tensor,
        make_codec: Callable[[int], Codec],
        *,
        fragments: int | None,
        every: int,
        delay: int,
        outer_lr: float,
        momentum: float,
        keep_local: float,
    ) -> None:
        assert delay < every
        self.weights, self.make_codec, self.every, self.delay = replica.weights, make_codec, every, delay
        self.outer_lr, self.momentum, self.keep_local = outer_lr, momentum, keep_local
        self.shared: Tensor | None = shared
        self._shared, self._velocity = shared, torch.zeros_like(shared)
        self._layout, self._fragments = replica.layout, plan_fragments(replica.layout, fragments)

    def _due(self, step: int) -> list[slice]:
        due = []
        for index, fragment in enumerate(self._fragments):
            if step >= self.every and (step - index * self.every // len(self._fragments)) % self.every == 0:
                due += fragment
        return due

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if not (spans := self._due(step)):
            return None
        uphill = torch.cat([self._shared[span] - self.weights[span] for span in spans])
        return self.make_codec(len(uphill)).encode(uphill)

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        spans = self._due(step)
        sizes = [span.stop - span.start for span in spans]
        mean = self.weights.new_zeros(sum(sizes))
        self.make_codec(len(mean)).decode(payloads).add_to(mean, [1 / len(payloads)] * len(payloads))
        for span, uphill in zip(spans, mean.split(sizes), strict=True):
            velocity = self._velocity[span].mul_(self.momentum).add_(uphill)
            self._shared[span].sub_(uphill.add_(velocity, alpha=self.momentum), alpha=self.outer_lr)
            self.weights[span].lerp_(self._shared[span], 1 - self.keep_local)

    def state(self) -> dict[str, Tensor]:
        return {f"velocity/{name}": view for name, view in self._layout.views(self._velocity).items()}
