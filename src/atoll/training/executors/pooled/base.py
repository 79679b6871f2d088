"""The interfaces of the stage that an island of a pool holds: in one process, or split over the island's ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from atoll.models.packing import MaskedSample, Packing
from atoll.models.token_loss import TokenLoss
from atoll.parallel.block_runner import Activations
from atoll.parallel.offload.weights import Tier
from atoll.training.executors.base import ParamStore

PassKind = Literal["train", "count", "loss", "reference"]
"""Forward and backward; forward as in training, for the routers to count; the loss without dropout; or that loss under
the starting weights."""


@dataclass(frozen=True)
class StageTiers:
    """Where an island keeps its stage."""

    weights: Tier = "device"
    """With the gradient. From the disk, a unit is paged in while it runs, which only a CPU can do."""
    optimizer: Tier = "device"
    recompute: bool = False


@dataclass(eq=False)
class StagePass:
    """A micro-batch that is under way."""

    kind: PassKind
    packing: Packing
    activations: Activations
    first_input: GradientEdge | None = None
    """The first block's input, if anything before it is trained."""

    @property
    def num_tokens(self) -> int:
        return len(self.packing.ids)


class PassRunner(Protocol):
    """Runs a micro-batch through the held units. Each call replaces the pass's `activations.value`."""

    device: torch.device

    def begin(
        self, kind: PassKind, samples: list[MaskedSample], dropout_key: int | None, lora_dropout_seed: int | None
    ) -> StagePass:
        """On the first stage its value is the first block's input. On a later one, the value has only that shape."""

    def forward(self, stage_pass: StagePass, check: Callable[[], None]) -> None: ...

    def head(self, stage_pass: StagePass, token_loss: TokenLoss, factor: float | None) -> Tensor:
        """The summed loss. With a `factor`, the last block's output is replaced with its gradient."""

    def backward(self, stage_pass: StagePass, check: Callable[[], None]) -> None: ...


class HeldStage(ABC):
    """It begins with no units."""

    held = range(0)
    tiers = StageTiers()
    runner: PassRunner
    params: ParamStore
    """The trained weights of the held units. `drop` and `hold` replace it."""
    num_ranks = 1
    can_page = False
    """Whether it can keep its weights on disk."""

    @abstractmethod
    def drop(self) -> None:
        """Free the trained state."""

    @abstractmethod
    def hold(self, held: range, tiers: StageTiers, base: Mapping[str, Tensor], keeps_starting: bool) -> None:
        """After `drop`: hold these units. The caller then writes the trained weights to `params`."""

    @abstractmethod
    def zero_gradient(self) -> None: ...

    def finish_gradient(self) -> None:  # noqa: B027
        """After the step's last backward pass: leave the gradient in `params.replica`."""

    @abstractmethod
    def update(self, lr: float, scale: float, pool_norm: float) -> None:
        """By `scale` times the gradient. `pool_norm` is the norm of that over all stages, and is finite."""
