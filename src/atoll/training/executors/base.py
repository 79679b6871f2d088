"""The interfaces of executors and of the weights that they train."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.models.routing import Routing
from atoll.models.token_loss import TOKEN_INDEX, TokenTotals
from atoll.sync.base import Replica, with_prefix
from atoll.training.batch import Batch
from atoll.training.objectives.base import Objective
from atoll.training.objectives.sft import CrossEntropy
from atoll.training.optim.base import Optimizer


def ignore(*_: object) -> None:
    pass


@dataclass(frozen=True)
class GradientRequest:
    objective: Objective
    factor: float
    """The gradient is that of `factor` times the summed loss."""
    lr: float = 0.0
    """Of the coming update, which an executor may prepare during backward."""
    router_totals: Tensor | None = None
    """The whole step's, for a load-balancing loss. Without them, that loss is of the given samples alone."""
    check: Callable[[], None] = ignore
    """Called many times in each micro-batch. It may raise to abandon the step."""
    on_ready: Callable[[str], None] = ignore
    """May be told the name of each tensor as its gradient becomes final, so that it can be sent during backward."""
    after_micro_batch: Callable[[], None] = ignore
    loss_scale: float | None = None
    """Under loss scaling, `factor` includes it. The executor divides the gradient by it, and checks for overflow."""

    def balance_weight(self, batch: Batch) -> float:
        """Of the load-balancing loss. Samples that are counted by themselves weigh as they do in the loss."""
        if self.router_totals is not None:
            return self.loss_scale or 1.0
        return self.factor * self.objective.weight(np.array(batch.loss_token_counts))


@dataclass
class PassStats:
    """What running some samples through the model gave."""

    loss: float = 0.0
    """Summed, and without the request's factor."""
    num_tokens: int = 0
    """How many were computed."""
    tokens: TokenTotals = field(default_factory=TokenTotals)
    routing: Routing | None = None
    """The routers' counts, for a mixture of experts."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The executor's own, for `metrics.jsonl`."""
    has_finite_gradient: bool = True
    """It is checked only for a request with a `loss_scale`."""


@dataclass(frozen=True)
class UpdateStats:
    grad_norm: float
    metrics: dict[str, Any] = field(default_factory=dict)


class ParamStore(ABC):
    """One set of the trained weights with its optimizer state, kept in the way of its executor.

    All stores of an executor share one gradient.
    """

    replica: Replica
    """The store as whole flat tensors, which checkpoints and other islands read and write."""
    state_layouts: Mapping[str, FlatIndex] = {}
    """For each flat tensor of `replica.optimizer`, the parameters whose state it holds."""

    @abstractmethod
    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        """Update by `scale` times the gradients. If their norm is not finite, nothing changes."""

    def apply_deferred(self) -> None:  # noqa: B027
        """Finish any update that the store has put off until the weights' next use."""

    def named_weights(self) -> dict[str, Tensor]:
        """Live views of `replica`, by the model's names."""
        self.apply_deferred()
        return self.replica.layout.views(self.replica.weights)

    def named_optimizer_state(self) -> dict[str, Tensor]:
        self.apply_deferred()
        named: dict[str, Tensor] = {}
        for kind, flat in self.replica.optimizer.items():
            named |= with_prefix(kind, self.state_layouts[kind].views(flat)) if flat.ndim else {kind: flat}
        return named


class ForwardExecutor(ABC):
    """Runs a model forward, wherever its weights live."""

    @abstractmethod
    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        """A copy of the starting weights. Make all before the first step. The first is in use at once.

        If it `is_exchanged`, other islands may change `replica.gradients` between backward and the update.
        """

    @abstractmethod
    def use(self, params: ParamStore) -> None:
        """Compute with these weights from now on."""

    @abstractmethod
    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        """The loss, without dropout or gradients."""

    @abstractmethod
    def buffers(self) -> dict[str, Tensor]:
        """The live tensors that are saved with the model, but are no parameters."""

    def whole_params(self, params: ParamStore) -> ParamStore:
        """These weights for the whole model, to generate with. Read them after `gather_weights`."""
        return params

    def gather_weights(self, ranks: Sequence[int], check: Callable[[], None]) -> None:  # noqa: B027
        """All islands call it together. A pool's stages send their weights to these ranks' `whole_params`."""

    def frozen_weights_on_gpu(self) -> dict[str, Tensor]:
        """The base weights that lie whole on this process's GPU, by their stock names, for an engine to read."""
        return {}

    @abstractmethod
    def compile(self) -> None:
        """Compile the kernels, and use those that measure faster."""

    @abstractmethod
    def runs_whole_rows(self, samples_per_row: int) -> bool:
        """Whether the head gets all loss tokens of a row at once, so that row losses take one forward pass."""

    @abstractmethod
    def keep_starting_weights(self, scratch: Path) -> None:
        """Write the trained weights to a nameless file. Call it before anything changes them."""

    @abstractmethod
    def starting_weights(self) -> AbstractContextManager[None]:
        """Within it, `forward` computes with the kept weights. They may take the gradient's memory, and destroy it."""

    def finish_passes(self, check: Callable[[], None]) -> None:  # noqa: B027
        """All islands call it after an evaluation's `forward` calls. A pool's later stages do their part in it."""


Forward = Callable[[Batch, Objective], PassStats]
"""A forward pass without dropout or gradients."""


def logprobs_by(forward: Forward, batch: Batch, temperature: float) -> list[np.ndarray]:
    """For each sample, the log-probabilities of its loss tokens."""
    ends = np.cumsum(batch.loss_token_counts)
    indexed = batch.with_extras(**{TOKEN_INDEX: np.split(np.arange(ends[-1]), ends[:-1])})
    logprobs = np.empty(ends[-1], np.float32)
    for indices, values in forward(indexed, CrossEntropy(temperature)).tokens.logprobs:
        logprobs[indices] = values
    return np.split(logprobs, ends[:-1])


class Executor(ForwardExecutor):
    """Runs a model forward and backward."""

    routing: Routing | None = None
    """Counts the routers' choices, in a mixture of experts."""
    log2_loss_scale: float | None = None
    """The state of dynamic loss scaling, once a step in float16 has found a scale. Checkpoints hold it."""

    @abstractmethod
    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        """Set the gradient to that of these batches, of which there may be none. No weight changes.

        Taking the next batch may call `forward` and `use`, and leaves the same weights in use.
        """

    def count_router_load(self, batches: Iterable[Batch], check: Callable[[], None]) -> Tensor:
        """The totals of `Routing` over these batches, from a forward pass as in training."""
        raise NotImplementedError

    @property
    def has_balance_loss(self) -> bool:
        return bool(self.routing and self.routing.factor)

    def warm_up_samples(self, batch: Batch) -> Batch:
        """As few of a step's samples as `warm_up` needs."""
        return batch.select(batch.rows[0])

    def warm_up(self, batch: Batch, objective: Objective) -> None:
        self.forward_backward([batch], GradientRequest(objective, 1.0))
