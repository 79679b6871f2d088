"""`--sync streaming`, `diloco` and `sparseloco`: Streaming DiLoCo (Douillard et al., 2025).

With one fragment, no delay and no mixing with the local weights, it is plain DiLoCo.
"""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica, SyncPolicy, with_prefix
from atoll.sync.presets import LocalUpdateMethod, SyncSettings

_BLOCKS_PER_FRAGMENT = 3


def plan_fragments(layout: FlatIndex, count: int | None) -> list[list[str]]:
    """Assigns blocks to fragments round-robin. The last fragment takes what is in no block, such as embeddings."""
    if count == 1:
        return [list(layout.shapes)]
    block_of = {}
    for name in layout.spans:
        if match := re.search(r"\.(\d+)\.", name):
            block_of[name] = int(match[1])
    if not count:
        num_block_fragments = math.ceil(len(set(block_of.values())) / _BLOCKS_PER_FRAGMENT)
    elif len(block_of) < len(layout.spans):
        num_block_fragments = count - 1
    else:
        num_block_fragments = count
    fragments: list[list[str]] = [[] for _ in range(num_block_fragments + 1)]
    for name in layout.shapes:
        index = block_of[name] % num_block_fragments if name in block_of else num_block_fragments
        fragments[index].append(name)
    return [fragment for fragment in fragments if fragment]


def nesterov_direction(velocity: Tensor, outer_gradient: Tensor, momentum: float) -> Tensor:
    """Update the velocity, and turn `outer_gradient`, in place, into the direction to step against."""
    return outer_gradient.add_(velocity.mul_(momentum).add_(outer_gradient), alpha=momentum)


class StreamingDiloco(SyncPolicy):
    """Treats each fragment's change over `every` steps as the gradient of an outer SGD with Nesterov momentum."""

    shared: Tensor

    def __init__(self, replica: Replica, shared: Tensor, settings: SyncSettings) -> None:
        assert settings.delay < settings.every
        self.shared = shared
        self.delay = settings.delay
        self._weights = replica.weights
        self._layout = replica.layout
        self._every = settings.every
        self._outer_lr = settings.outer_lr
        self._momentum = settings.outer_momentum
        self._keep_local = settings.keep_local
        self._velocity = torch.zeros_like(shared) if self._momentum else None
        self._names_by_phase: dict[int, list[str]] = {}
        """The tensors that are sent at each step's phase, which is its position within a round."""
        fragments = plan_fragments(self._layout, settings.fragments)
        for index, fragment in enumerate(fragments):
            self._names_by_phase.setdefault(index * self._every // len(fragments), []).extend(fragment)
        self._feedback = {
            phase: settings.make_feedback(FlatIndex({name: self._layout.shapes[name] for name in names}), shared.device)
            for phase, names in self._names_by_phase.items()
        }

    def begin_generation(self, rank: int, world_size: int, same_members: bool) -> None:
        if not same_members:
            for feedback in self._feedback.values():
                feedback.restart()

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        spans = self._spans(step)
        if step < self._every or not spans:
            return None
        outer_gradient = torch.cat([self.shared[span] - self._weights[span] for span in spans])
        return self._feedback[step % self._every].encode(outer_gradient)

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        spans = self._spans(step)
        sizes = [span.stop - span.start for span in spans]
        total = self._feedback[step % self._every].merge(payloads, own_index, self._weights.new_empty(sum(sizes)))
        for span, outer_gradient in zip(spans, total.div_(len(payloads)).split(sizes), strict=True):
            if self._velocity is not None:
                nesterov_direction(self._velocity[span], outer_gradient, self._momentum)
            self.shared[span].sub_(outer_gradient, alpha=self._outer_lr)
            self._weights[span].lerp_(self.shared[span], 1 - self._keep_local)

    def common_state(self) -> dict[str, Tensor]:
        state = {} if self._velocity is None else with_prefix("velocity", self._layout.views(self._velocity))
        for phase, feedback in self._feedback.items():
            state |= with_prefix(phase, feedback.common_state())
        return state

    def own_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for phase, feedback in self._feedback.items():
            state |= with_prefix(phase, feedback.own_state())
        return state

    def _spans(self, step: int) -> list[slice]:
        return [self._layout.spans[name] for name in self._names_by_phase.get(step % self._every, ())]


class DilocoMethod(LocalUpdateMethod):
    label = "DiLoCo"

    def make_local_policy(self, replica: Replica, shared: Tensor) -> SyncPolicy:
        return StreamingDiloco(replica, shared, self.settings)

    def weight_copies(self, num_islands: int) -> int:
        velocity = 1 if self.settings.outer_momentum > 0 else 0
        return super().weight_copies(num_islands) + velocity

    def describe(self) -> str:
        return super().describe() if self.settings.fragments == 1 else f"Streaming {super().describe()}"


SYNC_METHODS = {"streaming": DilocoMethod}
