"""The executor for a model that does not fit: layer-wise offloading (ZeRO-Infinity).

The optimizer step runs beside compute. Usually each span of the weights is updated just before its next use, which
keeps global clipping exact. With no clipping and no other island, the step runs during backward (Fuyou), into second
files that the commit swaps in.
"""

import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.core.staging import Staging
from atoll.kernels.select import select_training_backend
from atoll.models.routing import Routing
from atoll.parallel.activation_offload import ActivationOffload
from atoll.parallel.offload.backward import LayerwiseBackward
from atoll.parallel.offload.prefetcher import GradientSink, Prefetcher
from atoll.parallel.offload.units import ParamSpan, WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights
from atoll.sync.base import Replica
from atoll.training.balance_loss import uses_balance_loss
from atoll.training.batch import Batch, concatenate
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats, UpdateStats
from atoll.training.executors.layerwise import LayerwiseModel, Round
from atoll.training.job import Job
from atoll.training.memory.planner import OffloadPlan
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import MatrixOptimizer, Optimizer, PlannedUpdate
from atoll.training.optim.flat import FlatOptimizer, norm
from atoll.training.optim.matrices import make_unsharded_optimizer
from atoll.training.sync_options import may_exchange


@dataclass
class _Gradient:
    flat: Tensor
    renew: Callable[[], None]
    is_exchanged: bool
    """Whether other islands may change it after backward."""
    norm_squared: float = 0.0
    """As backward left it. Of an exchanged gradient it is measured only under loss scaling."""


@dataclass(frozen=True)
class _StoreSettings:
    """What one backward pass does with each span's gradient."""

    early_update: PlannedUpdate | None
    loss_scale: float | None
    sums_norm: bool


class OffloadedParams(ParamStore):
    def __init__(
        self,
        stored: OffloadedWeights,
        optimizer: FlatOptimizer,
        state_layouts: Mapping[str, FlatIndex],
        gradient: _Gradient,
    ) -> None:
        self.optimizer = optimizer
        self.state_layouts = state_layouts
        self._stored = stored
        self._gradient = gradient
        self.updated_early: list[Tensor] = []
        """If the update runs during backward: the weights and the optimizer state after it."""
        self.replica = Replica(
            stored.layout,
            optimizer.weights,
            gradient.flat,
            optimizer.state,
            gradient.renew,
            lambda _: self.apply_deferred(),
        )

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        gradient = self._gradient
        grad_norm = scale * (norm(gradient.flat) if gradient.is_exchanged else math.sqrt(gradient.norm_squared))
        if not math.isfinite(grad_norm):
            return UpdateStats(grad_norm)
        update = self.optimizer.plan(lr, scale, grad_norm)
        self.optimizer.count_update()
        for flat, updated in zip(self.optimizer.updated_tensors, self.updated_early, strict=False):
            flat.data, updated.data = updated.data, flat.data
        if not self.updated_early:
            self._stored.defer(partial(self._update_span, update))
        if gradient.is_exchanged:
            self.apply_deferred()  # An exchange may overwrite the gradients at any time.
        return UpdateStats(grad_norm)

    def apply_deferred(self) -> None:
        self._stored.apply_deferred()

    def _update_span(self, update: PlannedUpdate, span: ParamSpan) -> None:
        self.optimizer.apply(update, self._stored.flat_slice(span), self._stored.decays(span))


class OffloadedExecutor(Executor):
    def __init__(self, job: Job, plan: OffloadPlan, scratch: Path) -> None:
        tiers = plan.tiers
        device = plan.meta_model.backend.device
        slots = WeightSlots(plan.units, tiers.slots, device)
        gradient_slots = WeightSlots(plan.units, tiers.slots, device, trained_only=True)
        self._job = job
        self._scratch = scratch
        self._module = plan.meta_model.model
        self._model = LayerwiseModel(plan, scratch, slots, gradient_slots)
        self._stored = self._model.stored
        self._gradient = _Gradient(self._new_gradient(), self._renew_gradient, may_exchange(job.config))
        self._prefetcher = Prefetcher(self._stored, slots, gradient_slots, self._model.backend.dtype)
        self._staging = Staging(self._gradient.flat.device)
        offload = (
            None if tiers.activations == "kept" else ActivationOffload(scratch, plan.activation_file_bytes, slots.arena)
        )
        recompute = tiers.activations == "recomputed"
        self._layerwise = LayerwiseBackward(self._model.window, self._prefetcher, offload, recompute)
        self._params: OffloadedParams | None = None
        self.routing = Routing.of(plan.meta_model.model, uses_balance_loss(job.config), device)

    def describe(self) -> str:
        text = self._model.describe(bool(self._job.optimizer.state_names), has_activations=True)
        return f"{text} The optimizer step runs during backward." if self._can_update_early() else text

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        updates_early = self._can_update_early()
        model = self._model
        weights = model.new_weights()
        backend = model.backend
        if weights.is_cpu and model.device.type != "cpu":
            backend = select_training_backend(weights.device, torch.float32, self._job.config.kernels)
        flat_optimizer, state_layouts = make_unsharded_optimizer(
            optimizer,
            self._module,
            self._stored.layout,
            weights,
            self._gradient.flat,
            backend,
            make_state=lambda count, dtype: model.zeros(count, model.tiers.optimizer, dtype),
            compute_backend=model.backend,
        )
        params = OffloadedParams(self._stored, flat_optimizer, state_layouts, self._gradient)
        if updates_early:
            params.updated_early = [
                model.zeros(len(flat), "disk", flat.dtype) for flat in flat_optimizer.updated_tensors
            ]
        self._params = self._params or params
        return params

    def use(self, params: ParamStore) -> None:
        assert isinstance(params, OffloadedParams)
        self._stored.use(params.replica.weights)
        self._params = params

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return self._model.runs_whole_rows(samples_per_row)

    def keep_starting_weights(self, scratch: Path) -> None:
        self._model.keep_starting_weights()

    def starting_weights(self) -> AbstractContextManager[None]:
        return self._model.starting_weights()

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        try:
            return self._model.forward(self._prefetcher.as_one_variant, batch, objective, check)
        finally:
            self._prefetcher.drain()

    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        # Every round loads all weights, so it should serve as many samples as it can.
        batch = concatenate(batches)
        rounds = self._rounds(batch)
        gradient = self._gradient
        gradient.norm_squared = 0.0
        if not rounds:
            self._stored.apply_deferred()
            mapped.copy(gradient.flat, gradient.flat.new_zeros(()))
        assert self._params
        early_update = self._params.optimizer.plan(request.lr, 1.0, 0.0) if self._params.updated_early else None
        needs_norm = request.loss_scale is not None or not gradient.is_exchanged
        # On a GPU, each span's norm would be a wait for the device.
        settings = _StoreSettings(early_update, request.loss_scale, sums_norm=needs_norm and gradient.flat.is_cpu)
        stats = PassStats(routing=self._start_routing(batch, len(rounds), request))
        try:
            for micro_batches in rounds:
                packings, token_loss = self._model.prepare_round(batch, micro_batches, request.objective, stats)
                dropout_keys = self._dropout_keys(batch, micro_batches)
                make_sink = partial(
                    self._gradient_sink, settings, micro_batches is rounds[0], micro_batches is rounds[-1]
                )
                stats.loss += self._layerwise.forward_backward(
                    packings, dropout_keys, token_loss, request.factor, make_sink, request.check
                )
                request.after_micro_batch()
        finally:
            self._prefetcher.drain()
        if needs_norm and not settings.sums_norm:
            gradient.norm_squared = norm(gradient.flat) ** 2
        stats.has_finite_gradient = math.isfinite(gradient.norm_squared)
        return stats

    def count_router_load(self, batches: Iterable[Batch], check: Callable[[], None]) -> Tensor:
        assert self.routing
        batch = concatenate(batches)
        self.routing.start()
        try:
            for micro_batches in self._rounds(batch):
                packings = self._model.pack_round(batch, micro_batches)
                self._layerwise.forward_for_routing(packings, self._dropout_keys(batch, micro_batches), check)
        finally:
            self._prefetcher.drain()
        return self.routing.settle()

    def buffers(self) -> dict[str, Tensor]:
        return self._model.buffers

    def compile(self) -> None:
        self._model.backend.try_compiling()

    def _can_update_early(self) -> bool:
        """The update must be known before the gradient is whole, and the disk must hold a second copy of the state."""
        job = self._job
        if isinstance(job.optimizer, MatrixOptimizer):
            return False  # It updates only in place.
        is_known = not (self._gradient.is_exchanged or job.optimizer.clip or job.is_online)
        state_bytes = self._stored.weights.nbytes * (1 + job.optimizer.state_size(hidden_share=0))
        has_room = shutil.disk_usage(self._scratch).free > (3 + job.config.keep_checkpoints) * state_bytes
        return is_known and job.num_weight_sets == 1 and self._model.tiers.weights == "disk" and has_room

    def _start_routing(self, batch: Batch, num_rounds: int, request: GradientRequest) -> Routing | None:
        totals = request.router_totals
        if not self.routing or (not batch and totals is None):
            return None
        if totals is None and self.has_balance_loss and num_rounds > 1:
            totals = self.count_router_load([batch], request.check)
        self.routing.start(request.balance_weight(batch), totals)
        return self.routing

    def _rounds(self, batch: Batch) -> list[Round]:
        return list(self._model.rounds(batch, one_at_a_time=self._model.traits.random))

    def _dropout_keys(self, batch: Batch, micro_batches: Round) -> list[int | None]:
        dropout_key = batch.dropout_key if self._model.traits.random else None
        return [dropout_key(indices[0]) if dropout_key else None for indices in micro_batches]

    def _gradient_sink(
        self, settings: _StoreSettings, is_first_round: bool, is_last_round: bool, is_first: bool, is_last: bool
    ) -> GradientSink:
        return partial(self._store_gradient, settings, is_first_round and is_first, is_last_round and is_last)

    def _store_gradient(
        self, settings: _StoreSettings, is_first: bool, is_last: bool, span: ParamSpan, gradient: Tensor
    ) -> None:
        """Called on the prefetcher's thread, for each term of a span's gradient."""
        if settings.loss_scale:
            gradient.div_(settings.loss_scale)
        in_flat = self._stored.flat_slice(span)
        stored_gradient = self._gradient.flat[in_flat]
        if not is_first:
            for start, (earlier,) in self._staging.through([stored_gradient], []):
                gradient[start : start + len(earlier)] += earlier
        if is_last and settings.sums_norm:
            self._gradient.norm_squared += norm(gradient) ** 2
        if is_last and settings.early_update:
            assert self._params
            decays = self._stored.decays(span)
            params = self._params
            params.optimizer.apply_into(settings.early_update, in_flat, decays, gradient, params.updated_early)
        else:
            mapped.copy(stored_gradient, gradient)

    def _new_gradient(self) -> Tensor:
        return self._model.zeros(self._stored.layout.size, self._model.tiers.weights)

    def _renew_gradient(self) -> None:
        self._gradient.flat.data = self._new_gradient()
