"""Streaming DiLoCo (Douillard et al., 2025). With one fragment, no delay and no mixing, it is DiLoCo."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atoll.codecs.feedback import NoFeedback
from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica, SyncPolicy, under

_BLOCKS_PER_FRAGMENT = 3


def plan_fragments(layout: FlatIndex, count: int | None) -> list[list[str]]:
    """Blocks are dealt to the fragments in turn. The last fragment takes what is in no block, such as embeddings."""
    if count == 1:
        return [list(layout.shapes)]
    found = {name: re.search(r"\.(\d+)\.", name) for name in layout.spans}
    numbers = {name: int(match[1]) for name, match in found.items() if match}
    outside = len(numbers) < len(found)
    dealt = count - outside if count else -(-len(set(numbers.values())) // _BLOCKS_PER_FRAGMENT)
    fragments: list[list[str]] = [[] for _ in range(dealt + 1)]
    for name in layout.shapes:
        fragments[numbers[name] % dealt if name in numbers else dealt].append(name)
    return [fragment for fragment in fragments if fragment]


def nesterov(velocity: Tensor, uphill: Tensor, momentum: float) -> Tensor:
    """Update the velocity, and turn `uphill` into the direction to step against."""
    return uphill.add_(velocity.mul_(momentum).add_(uphill), alpha=momentum)


class Streaming(SyncPolicy):
    """Treats each fragment's change over `every` steps as a gradient for Nesterov's method."""

    shared: Tensor

    def __init__(
        self,
        replica: Replica,
        shared: Tensor,
        make_feedback: Callable[[FlatIndex], NoFeedback],
        *,
        fragments: int | None,
        every: int,
        delay: int,
        outer_lr: float,
        momentum: float,
        keep_local: float,
    ) -> None:
        assert delay < every
        self.shared = shared
        self.weights = replica.weights
        self.every = every
        self.delay = delay
        self.outer_lr = outer_lr
        self.momentum = momentum
        self.keep_local = keep_local
        self._layout = replica.layout
        self._velocity = torch.zeros_like(shared) if momentum else None
        self._due: dict[int, list[str]] = {}
        """By the step's place in a round."""
        for index, fragment in enumerate(planned := plan_fragments(replica.layout, fragments)):
            self._due.setdefault(index * every // len(planned), []).extend(fragment)
        self._feedback = {
            place: make_feedback(FlatIndex({name: replica.layout.shapes[name] for name in names}))
            for place, names in self._due.items()
        }

    def seat(self, rank: int, size: int, same: bool) -> None:
        for feedback in () if same else self._feedback.values():
            feedback.restart()

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step < self.every or not (spans := self._spans(step)):
            return None
        uphill = torch.cat([self.shared[span] - self.weights[span] for span in spans])
        return self._feedback[step % self.every].encode(uphill)

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        spans = self._spans(step)
        sizes = [span.stop - span.start for span in spans]
        total = self._feedback[step % self.every].merge(payloads, own, self.weights.new_empty(sum(sizes)))
        for span, uphill in zip(spans, total.div_(len(payloads)).split(sizes), strict=True):
            if self._velocity is not None:
                nesterov(self._velocity[span], uphill, self.momentum)
            self.shared[span].sub_(uphill, alpha=self.outer_lr)
            self.weights[span].lerp_(self.shared[span], 1 - self.keep_local)

    def common_state(self) -> dict[str, Tensor]:
        state = {} if self._velocity is None else under("velocity", self._layout.views(self._velocity))
        for place, feedback in self._feedback.items():
            state |= under(place, feedback.common_state())
        return state

    def own_state(self) -> dict[str, Tensor]:
        return {
            k: v for place, feedback in self._feedback.items() for k, v in under(place, feedback.own_state()).items()
        }

    def _spans(self, step: int) -> list[slice]:
        return [self._layout.spans[name] for name in self._due.get(step % self.every, ())]
