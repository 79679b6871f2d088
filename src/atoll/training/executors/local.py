"""The executor for a model that fits the memory of one process."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from atoll.core import mapped
from atoll.models.dropout import OUTSIDE_BLOCKS, seed_dropout
from atoll.models.flat_params import FlatParams
from atoll.models.loss_model import LossModel, buffers_of
from atoll.models.packing import MaskedSample
from atoll.models.routing import Routing
from atoll.models.token_loss import TokenLoss, extras_on
from atoll.models.transforms import blocks, stock_name
from atoll.sync.base import Replica
from atoll.training.batch import Batch, concatenate
from atoll.training.executors.base import (
    Executor,
    GradientRequest,
    ParamStore,
    PassStats,
    UpdateStats,
    ignore,
)
from atoll.training.memory.sizing import Sizing
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer
from atoll.training.optim.flat import norm
from atoll.training.optim.matrices import make_unsharded_optimizer


def forward_in_memory(
    model: LossModel, batch: Batch, objective: Objective, micro_tokens: int, group_tokens: int = 0
) -> PassStats:
    stats = PassStats()
    losses = []
    for indices in batch.micro_batches(micro_tokens if model.packed else None, group_tokens):
        extras = extras_on(model.device, batch.extras_of(indices))
        token_loss = TokenLoss(objective, extras, stats.tokens, batch.counts_of(indices))
        samples = batch.samples(indices)
        losses.append(model.loss(samples, token_loss=token_loss, lora_dropout_seed=batch.lora_dropout_seed))
        stats.num_tokens += model.num_tokens
    for loss in losses:  # Only now, since reading one waits for the device.
        stats.loss += loss.item()
    return stats


class LocalParams(ParamStore):
    def __init__(self, model: LossModel, flat: FlatParams, weights: Tensor, optimizer: Optimizer) -> None:
        self._optimizer, self.state_layouts = make_unsharded_optimizer(
            optimizer, model.model, flat.layout, weights, flat.gradients, model.backend
        )
        self.replica = Replica(flat.layout, weights, flat.gradients, self._optimizer.state, flat.renew_gradients)

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        return UpdateStats(self._optimizer.step(lr, scale))


class LocalExecutor(Executor):
    """It works on each batch as it arrives, and reports each gradient as soon as it is final.

    The optimizer, merges, resuming and catching up all write to the master weights without a word. So every call that
    runs the model first expires their working copy.
    """

    def __init__(self, model: LossModel, sizing: Sizing, balances: bool) -> None:
        self.model = model
        self._sizing = sizing
        self._flat = FlatParams(model.model, model.backend.dtype)
        self._has_params = False
        self._starting_weights = self._flat.weights
        self._is_compiled = False
        parameters = self._flat.parameters
        self._hooks = _GradientHooks({id(parameter): name for name, parameter in parameters.items()})
        # Hooks on these nodes run even where a fused module has added the gradient itself. They die with the nodes.
        self._gradient_nodes = [get_gradient_edge(parameter).node for parameter in parameters.values()]
        for node, name in zip(self._gradient_nodes, parameters, strict=True):
            node.register_hook(partial(self._hooks.gradient_ready, name))
        for index, block in enumerate(blocks(model.model)):
            block.register_forward_pre_hook(partial(self._hooks.enter_block, index))
        self.routing = Routing.of(model.model, balances, model.device)

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        weights = self._flat.weights.clone() if self._has_params else self._flat.weights
        self._has_params = True
        return LocalParams(self.model, self._flat, weights, optimizer)

    def use(self, params: ParamStore) -> None:
        self._flat.use(params.replica.weights)

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return samples_per_row == 1 or (self.model.packed and not self.model.random)

    def keep_starting_weights(self, scratch: Path) -> None:
        self._starting_weights = mapped.MmapAllocator(scratch).put(self._flat.weights)

    @contextmanager
    def starting_weights(self) -> Iterator[None]:
        in_use = self._flat.in_use
        mapped.copy(self._flat.gradients, self._starting_weights)
        self._flat.use(self._flat.gradients)
        try:
            yield
        finally:
            self._flat.use(in_use)

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        self._flat.expire_working_copy()
        with self._hooks.checking(check):
            return forward_in_memory(self.model, batch, objective, self._sizing.micro_tokens, self._sizing.row_tokens)

    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        self._flat.expire_working_copy()
        self._flat.gradients.zero_()
        # A load-balancing loss needs all samples before the first backward.
        remaining = iter([concatenate(batches)] if self.has_balance_loss else batches)
        first = next(remaining, Batch.of([]))
        stats = PassStats(routing=self._start_routing(first, request))
        loss = self._flat.weights.new_zeros(())
        for batch in chain([first], remaining):
            micro_batches = self._micro_batches(batch)
            for indices in micro_batches:
                is_last = indices is micro_batches[-1] and not batch.is_partial
                with self._hooks.checking(request.check, request.on_ready if is_last else ignore):
                    extras = extras_on(self.model.device, batch.extras_of(indices))
                    token_loss = TokenLoss(request.objective, extras, stats.tokens, batch.counts_of(indices))
                    samples = self._begin_micro_batch(batch, indices)
                    loss += self.model.loss(
                        samples, request.factor, self._hooks.parameter_ready, token_loss, batch.lora_dropout_seed
                    )
                stats.num_tokens += self.model.num_tokens
                request.after_micro_batch()
        if request.loss_scale:
            stats.has_finite_gradient = math.isfinite(norm(self._flat.gradients.div_(request.loss_scale)))
        stats.loss = loss.item()
        return stats

    def count_router_load(self, batches: Iterable[Batch], check: Callable[[], None]) -> Tensor:
        assert self.routing
        self._flat.expire_working_copy()
        batch = concatenate(batches)
        self.routing.start()
        with self._hooks.checking(check):
            for indices in self._micro_batches(batch):
                self.model.forward_blocks(self._begin_micro_batch(batch, indices), batch.lora_dropout_seed)
        return self.routing.settle()

    def buffers(self) -> dict[str, Tensor]:
        return buffers_of(self.model.model)

    def frozen_weights_on_gpu(self) -> dict[str, Tensor]:
        parameters = self.model.model.named_parameters()
        return {stock_name(name): each for name, each in parameters if not (each.requires_grad or each.is_cpu)}

    def compile(self) -> None:
        self.model.backend.try_compiling()
        self._is_compiled = True

    def warm_up_samples(self, batch: Batch) -> Batch:
        # Compiled kernels are timed on their first input, so that must be a whole micro-batch.
        return batch.select(batch.micro_batches(self._sizing.micro_tokens)[0] if self._is_compiled else batch.rows[0])

    def _start_routing(self, batch: Batch, request: GradientRequest) -> Routing | None:
        totals = request.router_totals
        if not self.routing or (not batch and totals is None):
            return None
        if totals is None and self.has_balance_loss and len(self._micro_batches(batch)) > 1:
            totals = self.count_router_load([batch], request.check)
        self.routing.start(request.balance_weight(batch), totals)
        return self.routing

    def _micro_batches(self, batch: Batch) -> list[list[int]]:
        """Dropout is keyed by sample, so that it does not depend on which island or micro-batch takes the sample."""
        packs = self.model.packed and not self.model.random
        return batch.micro_batches(self._sizing.micro_tokens if packs else None, self._sizing.row_tokens)

    def _begin_micro_batch(self, batch: Batch, indices: Sequence[int]) -> list[MaskedSample]:
        self._hooks.dropout_key = batch.dropout_key(indices[0]) if batch.dropout_key and self.model.random else None
        seed_dropout(self._hooks.dropout_key, OUTSIDE_BLOCKS)
        return batch.samples(indices)


@dataclass
class _GradientHooks:
    """What the model's hooks call. It holds no tensor: a cycle through autograd's nodes would never be collected."""

    names: dict[int, str]
    """Of the trained parameters, by their ids."""
    check: Callable[[], None] = ignore
    on_ready: Callable[[str], None] = ignore
    dropout_key: int | None = None

    @contextmanager
    def checking(self, check: Callable[[], None], on_ready: Callable[[str], None] = ignore) -> Iterator[None]:
        self.check = check
        self.on_ready = on_ready
        try:
            yield
        finally:
            self.check = self.on_ready = ignore
            self.dropout_key = None

    def enter_block(self, index: int, *_: Any) -> None:
        self.check()
        seed_dropout(self.dropout_key, index)

    def gradient_ready(self, name: str, *_: Any) -> None:
        self.check()
        self.on_ready(name)

    def parameter_ready(self, parameter: Tensor) -> None:
        if id(parameter) in self.names:
            self.gradient_ready(self.names[id(parameter)])
