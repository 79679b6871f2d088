"""`SyncPolicy`, the interface of synchronization algorithms, and `Replica`, the tensors that they work on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from atoll.core.flat_index import FlatIndex

NOT_OURS = -1
"""Stands for the index of this island's payload in a message to which it has contributed none."""


@dataclass(frozen=True)
class Replica:
    """One island's copy of the trainable state. The tensors are live, and `weights` and `gradients` are flat."""

    layout: FlatIndex
    weights: Tensor
    gradients: Tensor
    """Once a step is committed, a policy may use this tensor as scratch space."""
    optimizer: dict[str, Tensor]
    renew_gradients: Callable[[], None] = lambda: None
    """Gives `gradients` new memory, and leaves the old to any collective that may still write there."""
    refresh: Callable[[bool], None] = lambda _: None
    """Gathers the weights from their shards, and with True the optimizer state too. Call it after a commit, before
    reading them."""
    custom_gradient_layout: FlatIndex | None = None
    """The layout of `gradients`, if it differs from the weights'. Only synchronous policies support that."""

    @property
    def gradient_layout(self) -> FlatIndex:
        return self.custom_gradient_layout or self.layout


class SyncPolicy:
    """Decides what to send when, and how to merge it. It does no I/O and reads no clock.

    A local-update policy has `shared` weights, and islands take optimizer steps of their own. After committing step t,
    every island first merges what was sent at step t - `delay`, then sends. With no delay it merges at once. Merges
    happen at those steps whenever the bytes arrive, so a run is reproducible.

    Any other policy is synchronous: the islands commit the same gradient, and stay equal. It sends before the commit,
    and its merge sets the gradient. If it sends nothing, as this base class does, the gradients are all-reduced.
    """

    delay = 0
    shared: Tensor | None = None
    """The weights that all islands agree on, where their own differ."""
    sums = False
    """Whether payloads are fp32 values that can be all-reduced."""
    pairs = False
    """Whether a payload reaches only the `partners`."""

    def begin_generation(self, rank: int, world_size: int, same_members: bool) -> None:
        """`same_members` says that the members hold the local states of the previous generation's members."""

    def partners(self, step: int) -> Sequence[int]:
        """With `pairs`: the ranks that exchange with this island, including its own."""
        raise NotImplementedError

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        """This island's payload, of equal size on all. `unmerged` holds its earlier ones that are still in flight."""
        return None

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        """Apply what the islands sent at `step`. `own_index` locates this island's payload, or is `NOT_OURS`."""
        raise NotImplementedError

    def common_state(self) -> dict[str, Tensor]:
        """The live tensors, besides `shared`, that are equal on every island. A joining island receives them."""
        return {}

    def own_state(self) -> dict[str, Tensor]:
        """The other live tensors that a checkpoint must hold."""
        return {}

    def weights_for_joiner(self) -> Tensor | None:
        """The weights that a joining island starts from, where the islands' own differ."""
        return self.shared

    def weights_for_final_average(self, weights: Tensor) -> Tensor:
        """What this island contributes to the average that ends a run. Nothing is in flight by then."""
        return weights

    def after_final_average(self) -> None:
        """Called when both the island's weights and the shared ones have become that average."""


def with_prefix(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, named `prefix/name`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
