"""The executor of one island of a pool. Which stage it holds changes from one generation to the next."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device import release_memory
from atoll.core.errors import UserError
from atoll.models.loss_model import buffers_of
from atoll.models.meta_model import MetaModel
from atoll.models.routing import Routing
from atoll.models.token_loss import TokenLoss, extras_on
from atoll.training.balance_loss import uses_balance_loss
from atoll.training.batch import Batch, concatenate
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats, UpdateStats
from atoll.training.executors.pooled.base import HeldStage, PassKind, StageTiers
from atoll.training.executors.pooled.local_stage import LocalStage
from atoll.training.executors.pooled.ring import PoolMicroBatch, StageRing
from atoll.training.executors.pooled.sharded_stage import ShardedStage
from atoll.training.executors.pooled.units import StateTensors, model_units
from atoll.training.executors.pooled.whole import WholeParams
from atoll.training.executors.sharded.build import plan_shards
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer
from atoll.training.optim.flat import norm
from atoll.training.optim.matrices import update_bytes


class PooledParams(ParamStore):
    """The trained weights of whichever stage this island holds."""

    def __init__(self, executor: "PooledExecutor") -> None:
        self.executor = executor
        self.num_steps = 0
        self.pool_norm = math.nan
        """The norm of the scaled gradient over all stages. Set it before each `step`."""
        self.follow_stage()

    def follow_stage(self) -> None:
        self.replica = self.executor.stage.params.replica
        self.state_layouts = self.executor.stage.params.state_layouts

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        self.num_steps += 1
        if math.isfinite(self.pool_norm):
            self.executor.stage.update(lr, scale, self.pool_norm)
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

    def __init__(self, job: Job, meta_model: MetaModel, scratch: Path, world: World | None) -> None:
        """Raises `NotImplementedError` if the model cannot be cut into stages."""
        self._job = job
        self.meta_model = meta_model
        self.micro_tokens = 1
        """Each generation sets it."""
        self.update_bytes = update_bytes(job.optimizer, meta_model.model, meta_model.backend.device.type == "cpu")
        self._scratch = scratch
        self.units = model_units(meta_model.model, job.optimizer)
        self.stage: HeldStage = LocalStage(job.optimizer, meta_model, self.units, scratch)
        if world:
            self.stage = ShardedStage(job, world, plan_shards(job, world), self.units, self.stage.params, scratch)
        self._buffers = buffers_of(meta_model.model)
        self._routing = Routing.of(meta_model.model, uses_balance_loss(job.config), meta_model.backend.device)
        self.params = PooledParams(self)
        self._whole = WholeParams(self.units, self._buffers, scratch)
        self.ring: StageRing | None = None
        """Of the current generation."""
        self._has_given_params = False
        self._uses_starting = False
        self.needs_starting = False
        """Whether the objective computes with the starting weights."""

    def drop_stage(self) -> None:
        self.stage.drop()
        self.params.follow_stage()

    def hold(self, held: range, tiers: StageTiers, state: StateTensors | None) -> None:
        """After `drop_stage`: hold these units, with their `state`, or without one as they are at step 0."""
        release_memory()
        meta_model = self.meta_model
        with meta_model.origin.values(meta_model.model, meta_model.adapters, self._scratch) as base:
            self.stage.hold(held, tiers, base, self.needs_starting)
            self.params.follow_stage()
            _load(self._buffers, base)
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
        traits = self.meta_model.traits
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
        self.stage.zero_gradient()
        self._start_routing(batch, request)
        tokens_before = ring.trained_tokens
        stats = self._run("train", batch, request.objective, request.factor, request.check)
        ring.finish(request.check)
        self.stage.finish_gradient()
        stats.num_tokens = ring.trained_tokens - tokens_before
        if self._routing:
            self._routing.start(totals=self._routing.settle() if self._routing.factor else self._routing_totals())
            stats.routing = self._routing
        if request.loss_scale:
            gradients = self.params.replica.gradients
            for (chunk,) in mapped.chunks(gradients):
                chunk.div_(request.loss_scale)
            norms = ring.link.all_gather(torch.tensor([norm(gradients)])).wait()
            stats.has_finite_gradient = bool(torch.cat(norms).isfinite().all())
        return stats

    def buffers(self) -> dict[str, Tensor]:
        names = [name for index in self.stage.held for name in self.units[index].buffers]
        return {name: self._buffers[name] for name in names}

    def whole_params(self, params: ParamStore) -> ParamStore:
        return self._whole

    def gather_weights(self, ranks: Sequence[int], check: Callable[[], None]) -> None:
        assert self.ring
        if self.ring.gathered_at != self.params.num_steps:
            self.params.replica.refresh(False)
            self._whole.gather(self.ring, self.params.replica.weights, ranks, check)
            self.ring.gathered_at = self.params.num_steps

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
        traits = self.meta_model.traits
        dropout_key = batch.dropout_key if traits.random and kind in ("train", "count") else None
        # Dropout is keyed by sample, so that it does not depend on which island or micro-batch takes the sample.
        packs = traits.packed and not (traits.random and kind in ("train", "count"))
        micro_batches = []
        for indices in batch.micro_batches(self.micro_tokens if packs else None):
            extras = extras_on(self.meta_model.backend.device, batch.extras_of(indices))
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
