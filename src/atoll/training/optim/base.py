"""The interface of optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor

from atoll.config.parts import OPTIMIZERS
from atoll.config.sections import OptimizerOptions


@dataclass(frozen=True)
class PlannedUpdate:
    """What is the same for all weights in one optimizer step."""

    lr: float
    gradient_scale: float
    """What the gradients must be multiplied by. It includes clipping."""
    num_updates: Tensor
    """How many updates came before this one, as a scalar."""


@dataclass(frozen=True)
class Optimizer(ABC):
    """An elementwise update rule. It holds only its settings: executors keep its state, beside the weights.

    Gradient clipping and decoupled weight decay are applied around `update`, so a subclass need not.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    """It keeps one fp32 value of each name for every weight, starting at zero."""

    weight_decay: float = 0.0
    clip: float = 0.0
    """The largest global norm of the gradients, or 0 for no clipping."""

    @classmethod
    def from_config(cls, config: OptimizerOptions) -> Self:
        return cls(weight_decay=config.weight_decay, clip=config.clip)

    @abstractmethod
    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        """Change `weights` and `state` in place, and leave `gradients` as they are.

        All are flat and of one length. They may be any part of the model, such as a rank's shard.
        """


def make_optimizer(config: OptimizerOptions) -> Optimizer:
    # Zeroth-order training is SGD on an estimate of the gradient.
    name = "sgd" if config.optimizer == "zo" else config.optimizer
    return OPTIMIZERS.load(name, Optimizer).from_config(config)  # type: ignore[type-abstract]
