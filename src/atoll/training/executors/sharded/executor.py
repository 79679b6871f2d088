"""The executor for `--layout`. It runs on rank 0, and sends commands to all ranks, itself included."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from atoll.config.layout import Degrees
from atoll.config.parts import PartSpec
from atoll.core import mapped
from atoll.core.errors import StopOverdue
from atoll.parallel.mesh import data_rank
from atoll.training.batch import Batch, concatenate
from atoll.training.executors.base import Executor, GradientRequest, ParamStore, PassStats
from atoll.training.executors.perturbation import Perturbation
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.params import ShardAccess, ShardedParams
from atoll.training.executors.sharded.sharder import ExpertReplicator, MicroBatchSharder
from atoll.training.executors.sharded.world import World
from atoll.training.objectives.base import Objective
from atoll.training.objectives.sft import CrossEntropy
from atoll.training.optim.base import Optimizer

_MicroBatchesByRank = list[list[commands.EncodedMicroBatch]]
"""The micro-batches of each data rank."""


class ShardedExecutor(Executor):
    """A `check` is called only between commands, since ranks that have dropped one cannot compute again."""

    def __init__(
        self,
        world: World,
        degrees: Degrees,
        shards: ShardAccess,
        sharder: MicroBatchSharder,
        replicator: ExpertReplicator,
    ) -> None:
        self._world = world
        self._degrees = degrees
        self._shards = shards
        self._sharder = sharder
        self._replicator = replicator
        self._params: ShardedParams | None = None
        self._compiles_next = False
        self.routing = shards.worker.routing

    def new_params(self, optimizer: Optimizer, is_exchanged: bool = True) -> ParamStore:
        params = ShardedParams(self._shards, optimizer, is_exchanged)
        self._params = self._params or params
        return params

    def use(self, params: ParamStore) -> None:
        assert isinstance(params, ShardedParams)
        self._params = params

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return self._sharder.keeps_rows_whole(samples_per_row)

    def keep_starting_weights(self, scratch: Path) -> None:
        """Each rank has a scratch folder of its own."""
        self._shards.on_all_ranks(commands.KeepStartingWeights())

    @contextmanager
    def starting_weights(self) -> Iterator[None]:
        assert self._params
        self._params.activate()
        self._shards.on_all_ranks(commands.UseStartingWeights(True))
        try:
            yield
        finally:
            if self._world.is_idle:  # Otherwise a rank has failed, and the island ends.
                self._shards.on_all_ranks(commands.UseStartingWeights(False))

    def forward(self, batch: Batch, objective: Objective, check: Callable[[], None]) -> PassStats:
        check()
        return _total(batch, self._compute(self._shard_batch(batch, trains=False), objective))

    def perturbed_losses(
        self, trials: Sequence[tuple[Batch, Perturbation]], objective: Objective, check: Callable[[], None]
    ) -> list[float]:
        """The summed loss of each batch, with the weights perturbed for that batch alone."""
        check()
        losses = []
        for batch, perturbation in trials:
            results = self._compute(self._shard_batch(batch, trains=False), objective, perturbation=perturbation)
            losses.append(_total(batch, results).loss)
        return losses

    def forward_backward(self, batches: Iterable[Batch], request: GradientRequest) -> PassStats:
        # A pipeline idles less the more micro-batches it is given at once.
        batch = concatenate(batches)
        request.check()
        if not batch:
            return self._clear_gradients(request.router_totals)
        start = time.perf_counter()
        by_rank = self._shard_batch(batch, trains=True)
        router_inputs = self._router_inputs(batch, len(by_rank[0]), request)
        results = self._compute(
            by_rank, request.objective, request.factor, router_inputs=router_inputs, loss_scale=request.loss_scale
        )
        self._shards.grad_norm = math.sqrt(sum(result.grad_norm_squared for result in results))
        stats = _total(batch, results)
        stats.has_finite_gradient = math.isfinite(self._shards.grad_norm)
        busy_s = fmean(result.seconds - result.waited_s for result in results)
        stats.metrics = {
            "idle_share": round(1 - busy_s / (time.perf_counter() - start), 4),
            "peak_activations": max(result.peak_activations for result in results),
            "bytes_within_machines": sum(result.bytes_within_machine for result in results),
            "bytes_between_machines": sum(result.bytes_between_machines for result in results),
        }
        if self.routing and router_inputs:
            stats.routing = self.routing
            self._replicator.forecast.add(self.routing.loads, self.routing.num_tokens)
            if self._degrees.ep > 1:
                stats.metrics["copied_experts"] = sum(map(len, router_inputs.hot_experts.values()))
        assert self._params
        if self._params.is_exchanged:
            request.check()
            self._shards.gather("gradients", self._shards.layout.views(self._shards.gradients))
        return stats

    def count_router_load(self, batches: Iterable[Batch], check: Callable[[], None]) -> Tensor:
        batch = concatenate(batches)
        check()
        return self._count_router_load(batch, commands.RouterInputs(self._replicator.hot_experts(sum(batch.lengths))))

    def buffers(self) -> dict[str, Tensor]:
        return self._shards.worker.buffers

    def compile(self) -> None:
        self._compiles_next = True

    def _clear_gradients(self, router_totals: Tensor | None) -> PassStats:
        shards = self._shards
        assert self._params
        if self._params.is_exchanged:
            mapped.copy(shards.gradients, shards.gradients.new_zeros(()))
        else:
            shards.on_all_ranks(commands.ClearGradients())
            shards.grad_norm = 0.0
        if not self.routing or router_totals is None:
            return PassStats()
        self.routing.start(totals=router_totals)
        return PassStats(routing=self.routing)

    def _router_inputs(
        self, batch: Batch, num_micro_batches: int, request: GradientRequest
    ) -> commands.RouterInputs | None:
        if not self.routing:
            return None
        hot_experts = self._replicator.hot_experts(sum(batch.lengths))
        totals = request.router_totals
        if totals is None and self.has_balance_loss and self._degrees.pp * num_micro_batches > 1:
            totals = self._count_router_load(batch, commands.RouterInputs(hot_experts, keeps_replicas=True))
        return commands.RouterInputs(
            hot_experts, request.balance_weight(batch), None if totals is None else totals.tolist()
        )

    def _count_router_load(self, batch: Batch, router_inputs: commands.RouterInputs) -> Tensor:
        assert self.routing
        if not batch:
            return torch.zeros_like(self.routing.settle())
        self._compute(self._shard_batch(batch, trains=True), CrossEntropy(), router_inputs=router_inputs)
        return self.routing.settle()

    def _shard_batch(self, batch: Batch, trains: bool) -> _MicroBatchesByRank:
        by_rank = self._sharder.shard(batch, trains)
        return [
            [commands.EncodedMicroBatch.of(micro_batch) for micro_batch in micro_batches] for micro_batches in by_rank
        ]

    def _compute(
        self,
        by_rank: _MicroBatchesByRank,
        objective: Objective,
        factor: float | None = None,
        perturbation: Perturbation | None = None,
        router_inputs: commands.RouterInputs | None = None,
        loss_scale: float | None = None,
    ) -> list[commands.ComputeResult]:
        """Run each data rank's micro-batches, and return every rank's result."""
        world = self._world
        spec = PartSpec.of(objective)
        by_data_rank = [
            commands.Compute(micro_batches, spec, factor, perturbation, router_inputs, self._compiles_next, loss_scale)
            for micro_batches in by_rank
        ]
        self._compiles_next = False
        assert self._params
        self._params.activate()
        with world.running_command():
            for rank in world.others:
                world.send_message(rank, by_data_rank[data_rank(self._degrees, rank)])
            results = [self._shards.worker.compute(by_data_rank[0])]
            results += [world.receive_message(rank, commands.ComputeResult) for rank in world.others]
        if results[0].is_dropped:
            raise StopOverdue
        return results


def _total(batch: Batch, results: Sequence[commands.ComputeResult]) -> PassStats:
    stats = PassStats(sum(result.loss for result in results), sum(batch.lengths))
    for result in results:
        result.tokens.add_to(stats.tokens)
    return stats
