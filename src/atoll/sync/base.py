"""The interface of sync policies, and what they work on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from atoll.core.flat_index import FlatIndex

NOT_OURS = -1


@dataclass(frozen=True)
class Replica:
    """One island's copy of what is trained. The tensors are live, and the first two are flat."""

    layout: FlatIndex
    weights: Tensor
    gradients: Tensor
    """Once a step is committed, a policy may use it as scratch space."""
    optimizer: dict[str, Tensor]
    renew_gradients: Callable[[], None] = lambda: None
    """Gives `gradients` new memory, and leaves the old to whatever may still write there."""
    refresh: Callable[[bool], None] = lambda _: None
    """After a commit, call it before using the weights, or with True the optimiser too: they may lie in shards."""
    update_layout: FlatIndex | None = None
    """Of `gradients`, where they are not one for each weight. Only policies that commit one gradient can take that."""

    @property
    def gradient_layout(self) -> FlatIndex:
        return self.update_layout or self.layout


class SyncPolicy:
    """Decides what to send when, and how to merge it. It does no I/O and reads no clock.

    A policy with `shared` weights lets islands step on their own. After committing step t, every island first merges
    what was sent at step t - `delay`, then sends. With no delay it merges at once. Merges happen at those steps
    whenever the bytes arrive, so a run can be repeated.

    Under any other policy the islands commit one gradient, and stay equal. It sends before the commit, and its merge
    sets the gradient. If it sends nothing, the gradients are summed as they are.
    """

    delay = 0
    shared: Tensor | None = None
    """The weights that all islands agree on, where their own differ."""
    sums = False
    """Whether payloads are fp32 values that may be summed on their way."""
    pairs = False
    """Whether a payload reaches only the `partners`."""

    def seat(self, rank: int, size: int, same: bool) -> None:
        """An epoch begins. `same` says that its members hold the own states of the last one's."""

    def partners(self, step: int) -> Sequence[int]:
        """With `pairs`: the ranks that exchange with this island, its own among them."""
        raise NotImplementedError

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        """This island's payload, of equal size on all. `unmerged` holds its earlier ones that are still under way."""
        return None

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        """Apply what the islands sent at `step`. `own` is the index of this island's payload, or `NOT_OURS`."""
        raise NotImplementedError

    def common_state(self) -> dict[str, Tensor]:
        """The live tensors that every island holds alike, `shared` apart. A joiner is sent them."""
        return {}

    def own_state(self) -> dict[str, Tensor]:
        """The other live tensors that a checkpoint must hold."""
        return {}

    def for_joiner(self) -> Tensor | None:
        """The weights that a joiner starts from, where the islands' own differ."""
        return self.shared

    def landing(self, weights: Tensor) -> Tensor:
        """With nothing in flight: what this island brings to the islands' last mean."""
        return weights

    def landed(self) -> None:
        """The island's weights and the shared ones have become that mean."""


def under(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
