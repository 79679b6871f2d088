"""`Learner` turns rows into an update. `Backprop` is the usual kind."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from atoll.data.corpus import Corpus
from atoll.data.order import micro_batches
from atoll.models.dropout import OUTSIDE_BLOCKS, draw_masks, masks_key
from atoll.models.flat_params import FlatParams
from atoll.models.loss_model import LossModel, buffers_of
from atoll.models.packing import Row
from atoll.models.routing import Routing
from atoll.models.transforms import blocks
from atoll.sync.base import Replica
from atoll.training.balance_loss import balances, routing_facts, weight_of
from atoll.training.job import Job
from atoll.training.optim.flat import FlatOptimizer

# Compiling takes about a minute and gains a few per cent.
_WORTH_COMPILING_S = 1800
MAX_SKIPS = 5
"""So many steps running with no finite gradient end a run."""


class Learner(Protocol):
    replica: Replica
    facts: dict[str, Any]
    """Of the last step, for the step's line in the log."""

    @property
    def warming_up(self) -> bool:
        """Whether the next step may take far longer than those before it."""

    @property
    def reading_s(self) -> float:
        """The running total of the time that `learn` has spent on fetching rows."""

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        """For a balancing loss, if there is one: its totals over these rows, from a forward pass. Those of a step's
        parts add up.
        """
        ...

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        """Set `replica.gradients` from these rows, and return their loss; both are sums, times `factor`.

        Nothing else changes, so a step can be repeated. `on_ready` may hear of tensors as they are finished.
        `check` is called many times in each pass, which it can end by raising.
        A balancing loss is that of these rows alone, unless the whole step's `totals` are given.
        """
        ...

    def rehearse(self) -> None:
        """Before joining a run that is under way: do now whatever would make a step slow. Gradients may change."""
        ...

    def commit(self, step: int, scale: float) -> float:
        """Update by `scale` times the gradients, and return their norm. If that is not finite, nothing changes."""
        ...

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        """The summed loss, for each of the job's runs. `check` is as in `learn`."""
        ...

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a checkpoint must hold, by group and name."""
        ...


def worth_compiling(job: Job, step: int, step_s: float) -> bool:
    return step > 2 and not job.config.memory and step_s * job.steps > _WORTH_COMPILING_S


def plan_passes(corpus: Corpus, rows: Sequence[int], max_tokens: int | None) -> list[list[int]]:
    """The rows of each forward pass. With no `max_tokens`, rows go one at a time."""
    if max_tokens is None or not rows:
        return [[row] for row in rows]
    return micro_batches(rows, [int(corpus.lengths[row]) for row in rows], max_tokens)


def summed_loss(loss_model: LossModel, corpus: Corpus, rows: Sequence[int], max_tokens: int) -> float:
    total = 0.0
    for start in range(0, len(rows), 256):
        for batch in plan_passes(corpus, rows[start : start + 256], max_tokens if loss_model.packed else None):
            total += loss_model.loss([corpus[row] for row in batch]).item()
    return total


@dataclass
class _Herald:
    """Tells of complete gradients. It holds no tensor: a cycle through autograd's nodes would never be collected."""

    names: dict[int, str]
    listener: Callable[[str], None] | None = None
    check: Callable[[], None] | None = None
    masks: int | None = None

    def enter_block(self, index: int, *_: Any) -> None:
        self.pause()
        draw_masks(self.masks, index)

    def pause(self, *_: Any) -> None:
        if self.check:
            self.check()

    def tell(self, name: str, *_: Any) -> None:
        self.pause()
        if self.listener:
            self.listener(name)

    def tell_of(self, parameter: Tensor) -> None:
        if id(parameter) in self.names:
            self.tell(self.names[id(parameter)])


class Backprop:
    def __init__(self, job: Job, loss_model: LossModel, micro_tokens: int) -> None:
        self._job, self._loss_model, self._micro_tokens = job, loss_model, micro_tokens
        config, arena = job.config, FlatParams(loss_model.model)
        flats = arena.layout, arena.weights, arena.gradients
        # A sweep's runs bring their own.
        self._optimizer = FlatOptimizer(*flats, "sgd", 0.0, 0.0) if config.sweep else FlatOptimizer.of(config, *flats)
        self.replica = Replica(*flats, self._optimizer.state, arena.renew_gradients)
        self._herald = _Herald({id(parameter): name for name, parameter in arena.parameters.items()})
        # Hooks on these nodes run even where a fused module has added the gradient itself. They die with the nodes.
        self._nodes = [get_gradient_edge(parameter).node for parameter in arena.parameters.values()]
        for node, name in zip(self._nodes, arena.parameters, strict=True):
            node.register_hook(partial(self._herald.tell, name))
        for index, block in enumerate(blocks(loss_model.model)):
            block.register_forward_pre_hook(partial(self._herald.enter_block, index))
        self._routing = Routing.of(loss_model.model, balances(config), loss_model.device)
        self.balances = bool(self._routing and self._routing.factor)
        self.facts: dict[str, Any] = {}
        self.warming_up, self.reading_s = True, 0.0
        self._may_compile = config.compile == "auto"
        if config.compile == "always":
            loss_model.kernels.try_compiling()

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        if not (self._routing and self.balances):
            return None
        self._routing.start()
        try:
            self._herald.check = check
            for batch in self._passes(rows):
                self._loss_model.survey(self._begin(step, batch))
        finally:
            self._herald.check = self._herald.masks = None
        return self._routing.settle()

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        loss_model, passes, start = self._loss_model, self._passes(rows), time.perf_counter()
        self.replica.gradients.zero_()
        total, routing = self.replica.weights.new_zeros(()), self._routing if rows or totals is not None else None
        if routing:
            weight = weight_of(self._job, rows, factor, totals)
            routing.start(weight, self.survey(step, rows, check) if totals is None and len(passes) > 1 else totals)
        try:
            self._herald.check = check
            for batch in passes:
                self._herald.listener = on_ready if batch is passes[-1] else None
                total += loss_model.loss(self._begin(step, batch), factor, self._herald.tell_of)
        finally:
            self._herald.listener = self._herald.check = self._herald.masks = None
        self.facts.clear()
        self.facts |= routing_facts(self._job, routing, step) if routing else {}
        loss, self.warming_up = factor * total.item(), self.warming_up and not rows
        if self._may_compile and worth_compiling(self._job, step, time.perf_counter() - start):
            self._may_compile, self.warming_up = False, True
            loss_model.kernels.try_compiling()
        return loss

    def rehearse(self) -> None:
        self._may_compile = False  # All would wait for this island's gain.
        if self.warming_up:
            rows = self._job.order.rows(1)
            # Compiled kernels are judged on a whole pass.
            whole = self._job.config.compile == "always"
            rows = plan_passes(self._job.corpus, rows, self._micro_tokens)[0] if whole else rows[:1]
            self.learn(1, rows, 1.0, lambda _: None, lambda: None)

    def commit(self, step: int, scale: float) -> float:
        return self._optimizer.step(self._job.learning_rate(step), scale)

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        try:
            self._herald.check = check
            return [summed_loss(self._loss_model, corpus, rows, self._micro_tokens)]
        finally:
            self._herald.check = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        return self.state_with(self._optimizer)

    def state_with(self, optimizer: FlatOptimizer) -> dict[str, dict[str, Tensor]]:
        """The model's state, with that optimiser and its weights."""
        buffers = buffers_of(self._loss_model.model)
        return {"weights": self.replica.layout.views(optimizer.weights) | buffers, "optimizer": optimizer.named_state()}

    def _passes(self, rows: Sequence[int]) -> list[list[int]]:
        """Dropout is keyed by row, so that it does not depend on which island or pass takes the row."""
        packs = self._loss_model.packed and not self._loss_model.random
        return plan_passes(self._job.corpus, rows, self._micro_tokens if packs else None)

    def _begin(self, step: int, batch: Sequence[int]) -> Sequence[Row]:
        self._herald.masks = masks_key(self._job.config.seed, step, batch[0]) if self._loss_model.random else None
        draw_masks(self._herald.masks, OUTSIDE_BLOCKS)
        asked = time.perf_counter()
        fetched = [self._job.corpus[row] for row in batch]
        self.reading_s += time.perf_counter() - asked
        return fetched
