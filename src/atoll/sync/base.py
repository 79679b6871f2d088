"""The interface of sync policies, and what they work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from atoll.core.layout import Layout


@dataclass(frozen=True)
class Replica:
    """One island's copy of what is trained. The tensors are live, and the first two are flat."""

    layout: Layout
    weights: Tensor
    gradients: Tensor
    """Once a step is committed, `SyncPolicy.send` may use it as scratch space."""
    optimizer: dict[str, Tensor]


class SyncPolicy(Protocol):
    """Decides what to send when, and how to merge it. It does no I/O and reads no clock.

    After committing step t, every island first merges what was sent at step t - `delay`, then sends. With no delay
    it merges at once. Merges happen at those steps whenever the bytes arrive, so a run can be repeated.
    """

    shares_gradients: bool
    """If so, gradients are summed before each commit and the islands stay equal."""
    delay: int
    shared: Tensor | None
    """The weights that all islands agree on, where their own differ."""

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        """This island's payload, of equal size on all. `unmerged` holds its earlier ones that are still under way."""
        ...

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        """Apply what all islands sent at `step`. `own` is the index of this island's payload, or -1."""
        ...

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint must hold."""
        ...
