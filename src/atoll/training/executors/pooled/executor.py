"""The executor of one island of a pool. Which stage it holds changes from one generation to the next."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device import release_memory
from atoll.core.errors import UserError
from atoll.models.meta_model import MetaModel
from atoll.models.routing import Routing
from atoll.models.token_loss import TokenLoss, extras_on
from atoll.sync.base import Replica
from atoll.training.balance_loss import uses_balance_loss
from atoll.training.batch import Batch, concatenate
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats, UpdateStats
from atoll.training.executors.pooled.ring import PoolMicroBatch, StageRing
from atoll.training.executors.pooled.stage import PassKind, StageRunner
from atoll.training.executors.pooled.units import StateTensors, model_units
from atoll.training.executors.pooled.weights import StageTiers, StageWeights
from atoll.training.job import Job
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer
from atoll.training.optim.flat import norm
from atoll.training.optim.matrices import make_unsharded_optimizer, update_bytes


class PooledParams(ParamStore):
    """Its `replica` has the trained weights of this island's stage alone, and is replaced when the stage changes."""

    def __init__(self, executor: "PooledExecutor") -> None:
        self.executor = executor
        self.pool_norm = math.nan
        """The norm of the scaled gradient over all stages. Set it before each `step`."""

    def attach(self, job: Job, meta_model: MetaModel, weights: StageWeights) -> None:
        backend = meta_model.backend
        self._optimizer, self.state_layouts = make_unsharded_optimizer(
            job.optimizer,
            meta_model.model,
            weights.layout,
            weights.trained,
            weights.gradients,
            backend,
            make_state=lambda count, dtype: weights.zeros(count, weights.tiers.optimizer, dtype),
        )
        self.replica = Replica(weights.layout, weights.trained, weights.gradients, self._optimizer.state)

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        if not mapped.is_mapped(self.replica.weights):
            self._optimizer.step(lr, scale, self.pool_norm / scale)
        elif math.isfinite(self.pool_norm):
            update = self._optimizer.plan(lr, scale, self.pool_norm)
            layout = self.replica.layout
            for name, span in layout.spans.items():
                self._optimizer.apply(update, span, decays=len(layout.shapes[name]) > 1)
            self._optimizer.count_update()
        return UpdateStats(self.pool_norm)


class _StartingParams(ParamStore):
    """Stands for the starting weights, which each stage reads from the base model."""

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        raise AssertionError("the reference model is never trained")


class PooledExecutor(Executor):
    """Only the holders of the first stage are given samples. All islands call `forward_backward` together.

    The routers of a mixture of experts lie on all stages, so it takes their load-balancing loss by itself, over the
    whole step.
    """

    def __init__(self, job: Job, meta_model: MetaModel, scratch: Path) -> None:
        """Raises `NotImplementedError` if the model cannot be cut into stages."""
        self._job = job
        self.meta_model = meta_model
        self.micro_tokens = 1
        """Each generation sets it."""
        self.update_bytes = update_bytes(job.optimizer, meta_model.model, meta_model.backend.device.type == "cpu")
        self._scratch = scratch
        self.units = model_units(meta_model.model, job.optimizer)
        self.weights = StageWeights(meta_model, self.units, scratch)
        self.runner = StageRunner(meta_model, self.weights)
        self._routing = Routing.of(meta_model.model, uses_balance_loss(job.config), meta_model.backend.device)
        self.params = PooledParams(self)
        self.params.attach(job, meta_model, self.weights)
        self.ring: StageRing | None = None
        """Of the current generation."""
        self._has_given_params = False
        self._uses_starting = False
        self.needs_starting = False
        """Whether the objective computes with the starting weights."""

    def drop_stage(self) -> None:
        """Free the trained state. Frozen weights stay, in case the next stage has the same units."""
        self.weights.drop_trained()
        self.params.attach(self._job, self.meta_model, self.weights)

    def hold(self, held: range, tiers: StageTiers, state: StateTensors | None) -> None:
        """After `drop_stage`: hold these units, with their `state`, or without one as they are at step 0."""
        release_memory()
        meta_model = self.meta_model
        with meta_model.origin.values(meta_model.model, meta_model.adapters, self._scratch) as base:
            self.weights.hold(held, tiers, base)
            if self.needs_starting:
                self.weights.keep_starting(base)
            self.params.attach(self._job, meta_model, self.weights)
            _load(self.params.named_weights() | self.buffers(), base if state is None else state["weights"])
        if state is not None:
            _load(self.params.named_optimizer_state(), state["optimizer"])

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        if not self._has_given_params:
            self._has_given_params = True
            return self.params
        self.needs_starting = True
        return _StartingParams()

    def use(self, params: ParamStore) -> None:
        self._uses_starting = params is not self.params

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        traits = self.runner.traits
        return samples_per_row == 1 or (traits.packed and not traits.random)

    def keep_starting_weights(self, scratch: Path) -> None:
        self.needs_starting = True

    @contextmanager
    def starting_weights(self) -> Iterator[None]:
        before = self._uses_starting
        self._uses_starting = True
        try:
            yield
        finally:
            self._uses_starting = before

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        return self._run("reference" if self._uses_starting else "loss", batch, objective, None, check)

    def finish_passes(self, check: Callable[[], None]) -> None:
        assert self.ring
        self.ring.finish(check)

    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        assert self.ring
        ring = self.ring
        # A pipeline idles less the more micro-batches it is given at once.
        batch = concatenate(batches)
        gradients = self.weights.gradients
        mapped.copy(gradients, gradients.new_zeros(()))
        self._start_routing(batch, request)
        tokens_before = ring.trained_tokens
        stats = self._run("train", batch, request.objective, request.factor, request.check)
        ring.finish(request.check)
        stats.num_tokens = ring.trained_tokens - tokens_before
        if self._routing:
            self._routing.start(totals=self._routing.settle() if self._routing.factor else self._routing_totals())
            stats.routing = self._routing
        if request.loss_scale:
            for (chunk,) in mapped.chunks(gradients):
                chunk.div_(request.loss_scale)
            norms = ring.link.all_gather(torch.tensor([norm(gradients)])).wait()
            stats.has_finite_gradient = bool(torch.cat(norms).isfinite().all())
        return stats

    def buffers(self) -> dict[str, Tensor]:
        names = [name for index in self.weights.held for name in self.units[index].buffers]
        return {name: self.weights.buffers[name] for name in names}

    def compile(self) -> None:
        self.meta_model.backend.try_compiling()

    def _start_routing(self, batch: Batch, request: GradientRequest) -> None:
        if not self._routing:
            return
        self._routing.start()
        if self._routing.factor:
            self._run("count", batch, request.objective, None, request.check)
            self.finish_passes(request.check)
            self._routing.start(request.loss_scale or 1.0, self._routing_totals())

    def _routing_totals(self) -> Tensor:
        assert self._routing
        assert self.ring
        return self.ring.link.all_reduce(self._routing.settle()).wait()

    def _run(
        self, kind: PassKind, batch: Batch, objective: Objective, factor: float | None, check: Callable[[], None]
    ) -> PassStats:
        assert self.ring
        stats = PassStats(num_tokens=sum(batch.lengths))
        if not batch:
            return stats
        traits = self.runner.traits
        dropout_key = batch.dropout_key if traits.random and kind in ("train", "count") else None
        # Dropout is keyed by sample, so that it does not depend on which island or micro-batch takes the sample.
        packs = traits.packed and not (traits.random and kind in ("train", "count"))
        micro_batches = []
        for indices in batch.micro_batches(self.micro_tokens if packs else None):
            extras = extras_on(self.runner.device, batch.extras_of(indices))
            token_loss = TokenLoss(objective, extras, stats.tokens, batch.counts_of(indices))
            key = dropout_key(indices[0]) if dropout_key else None
            micro_batches.append(PoolMicroBatch(batch.samples(indices), token_loss, key, batch.lora_dropout_seed))
        stats.loss = self.ring.run(kind, micro_batches, factor, check)
        return stats


def _load(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        if sources[name].shape != target.shape:
            raise UserError(
                f"The run's state does not fit this model, at {name}. "
                "Use the same releases of transformers and peft as the run."
            )
        mapped.copy(target, sources[name])
