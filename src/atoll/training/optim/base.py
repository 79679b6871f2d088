"""The interfaces of optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from atoll.config.parts import OPTIMIZERS
from atoll.config.train import TrainConfig
from atoll.core.memory_model import FP32_BYTES
from atoll.kernels.base import Backend


@dataclass(frozen=True)
class PlannedUpdate:
    """What is the same for all weights in one optimizer step."""

    lr: float
    gradient_scale: float
    """What the gradients must be multiplied by. It includes clipping."""
    num_updates: Tensor
    """How many updates came before this one, as a scalar."""
    backend: Backend
    """The kernels of the device on which the weights are updated."""


@dataclass(frozen=True)
class Optimizer(ABC):
    """An elementwise update rule. It holds only its settings: executors keep its state, beside the weights.

    Gradient clipping and decoupled weight decay are applied around `update`, so a subclass need not.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    """It keeps one value of each name for every weight, starting at zero."""
    state_dtype: ClassVar[torch.dtype] = torch.float32
    """Integers are codes, which atoll copies but never averages or rounds."""
    saves_memory: ClassVar[bool] = False
    """Whether it is chosen for that. The memory planner then trades a little speed for fewer activations too."""

    weight_decay: float = 0.0
    clip: float = 0.0
    """The largest global norm of the gradients, or 0 for no clipping."""

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        return cls(weight_decay=config.weight_decay, clip=config.clip)

    @abstractmethod
    def update(self, weights: Tensor, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> None:
        """Change `weights` and `state` in place, and leave `gradients` as they are.

        All are flat and of one length. They may be any part of the model, such as a rank's shard.
        """

    def warm_up(self, backend: Backend) -> None:  # noqa: B027
        """Compile any kernels that `update` needs, so that no island waits for that in the first step."""

    def state_size(self, hidden_share: float) -> float:
        """In fp32 tensors of the trained weights' size, if that share of them lies in hidden matrices."""
        return len(self.state_names) * self.state_dtype.itemsize / FP32_BYTES


@dataclass(frozen=True)
class MatrixOptimizer(Optimizer):
    """It updates each hidden matrix as a whole. `update` and `state_names` are for the other weights only.

    A matrix loses the learning rate times the `transform` of its `direction`. Only `direction` has state, and it is
    elementwise, so the state is sharded and offloaded as any other, and executors gather nothing but directions.
    """

    matrix_state_names: ClassVar[tuple[str, ...]] = ()
    """As `state_names`, for the hidden matrices. No name may be in both."""

    @abstractmethod
    def direction(self, gradients: Tensor, state: Sequence[Tensor], step: PlannedUpdate) -> Tensor:
        """Change `state` in place. The tensors are as in `update`, but `gradients` is a copy, and may be the result."""

    @abstractmethod
    def transform(self, directions: Tensor, compute_dtype: torch.dtype) -> Tensor:
        """From a batch of whole matrices, which it may overwrite, to their updates. Both are in fp32."""

    @abstractmethod
    def transform_flops(self, rows: int, columns: int) -> int:
        """The floating-point operations that `transform` takes for one matrix. `atoll plan` counts them."""

    def state_size(self, hidden_share: float) -> float:
        num_values = hidden_share * len(self.matrix_state_names) + (1 - hidden_share) * len(self.state_names)
        return num_values * self.state_dtype.itemsize / FP32_BYTES


def make_optimizer(config: TrainConfig) -> Optimizer:
    # Zeroth-order training is SGD on an estimate of the gradient.
    name = "sgd" if config.optimizer == "zo" else config.optimizer
    return OPTIMIZERS.load(name, Optimizer).from_config(config)  # type: ignore[type-abstract]
