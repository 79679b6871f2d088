"""What rank 0 decides for each step: every data rank's micro-batches, and the experts to replicate."""

from dataclasses import replace
from typing import Any

import torch

from atoll.config.train import TrainConfig
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.experts import find_experts, num_experts, without_adapters
from atoll.models.packing import DUMMY_SAMPLE
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.expert.tuning import LoadForecast, hottest
from atoll.parallel.mesh import context_groups
from atoll.parallel.pipeline.micro_batch import MicroBatch
from atoll.parallel.plan import ParallelPlan
from atoll.training.batch import Batch
from atoll.training.executors.sharded.assignment import ContextAssignment, assign, assign_with_context
from atoll.training.executors.sharded.context_placement import ContextPlacer
from atoll.training.executors.sharded.options import max_replicated_experts
from atoll.training.micro_batches import wanted_micro_batches

_FILLER = MicroBatch([[DUMMY_SAMPLE]], is_filler=True)


class MicroBatchSharder:
    def __init__(
        self, config: TrainConfig, plan: ParallelPlan, micro_tokens: int, placer: ContextPlacer | None
    ) -> None:
        """Only a layout with `cp` has a `placer`."""
        self._plan = plan
        self._micro_tokens = micro_tokens
        self._placer = placer
        self._splits_all = config.split_rows == "all"
        self._min_micro_batches = wanted_micro_batches(plan.degrees, config.micro_batches)
        self._cp_rank_of = {
            data_rank: cp_rank for group in context_groups(plan.degrees) for cp_rank, data_rank in enumerate(group)
        }

    def keeps_rows_whole(self, samples_per_row: int) -> bool:
        traits = self._plan.traits
        return not self._placer and (samples_per_row == 1 or (traits.packed and not traits.random))

    def shard(self, batch: Batch, trains: bool) -> list[list[MicroBatch]]:
        """The micro-batches of each data rank."""
        by_rank = self._shard_with_context(batch, self._placer) if self._placer else self._shard_whole(batch, trains)
        return [[replace(each, lora_dropout_seed=batch.lora_dropout_seed) for each in own] for own in by_rank]

    def _shard_whole(self, batch: Batch, trains: bool) -> list[list[MicroBatch]]:
        plan = self._plan
        has_dropout = trains and plan.traits.random
        max_tokens = self._micro_tokens if plan.traits.packed and not has_dropout else None
        if max_tokens is None:
            batch = replace(batch, samples_per_row=1)
        lengths = batch.row_lengths
        by_rank = assign(
            range(len(lengths)),
            lengths,
            plan.degrees.groups,
            max_tokens,
            self._min_micro_batches,
            in_halves=plan.overlap == "halves",
        )
        return [[_read(batch, halves, has_dropout) for halves in own] for own in by_rank]

    def _shard_with_context(self, batch: Batch, placer: ContextPlacer) -> list[list[MicroBatch]]:
        placements = placer.place(batch.lengths, self._splits_all)
        by_rank = assign_with_context(
            placer, range(len(batch)), batch.lengths, placements, self._micro_tokens, self._min_micro_batches
        )
        return [[self._read_with_context(batch, assignment) for assignment in own] for own in by_rank]

    def _read_with_context(self, batch: Batch, assignment: ContextAssignment) -> MicroBatch:
        if not (assignment.split or assignment.whole):
            return _FILLER
        split_samples = [
            SplitSamples(tuple(self._cp_rank_of[rank] for rank in data_ranks), batch.samples(indices))
            for data_ranks, indices in assignment.split
        ]
        split_indices = [index for _, indices in assignment.split for index in indices]
        extras = batch.extras_of([*split_indices, *assignment.whole])
        return MicroBatch([batch.samples(assignment.whole)], split_samples=split_samples, extras=extras)


def _read(batch: Batch, rows_by_half: list[list[int]], has_dropout: bool) -> MicroBatch:
    if not rows_by_half:
        return _FILLER
    halves = [batch.samples_of_rows(rows) for rows in rows_by_half]
    if batch.groups:
        halves = [sorted(half) for half in halves]  # Adjacent samples' common prompt is then computed once.
    dropout_key = batch.dropout_key(halves[0][0]) if has_dropout and batch.dropout_key else None
    extras = batch.extras_of([index for half in halves for index in half])
    return MicroBatch([batch.samples(half) for half in halves], dropout_key, extras=extras)


class ExpertReplicator:
    """Chooses the experts whose replicas would move fewer bytes than their tokens."""

    def __init__(self, config: TrainConfig, plan: ParallelPlan, model: Any, dtype: torch.dtype) -> None:
        self.forecast = LoadForecast()
        self._max_replicas = max_replicated_experts(config, model)
        self._num_data_ranks = plan.degrees.groups
        self._break_even_tokens = _break_even_tokens(plan, model, dtype) if self._max_replicas else {}

    def hot_experts(self, num_tokens: int) -> dict[int, list[int]]:
        """By block, for a step of so many tokens."""
        forecast = self.forecast.loads(num_tokens / self._num_data_ranks)
        return {
            block: hottest(loads, break_even, self._max_replicas)
            for (block, break_even), loads in zip(self._break_even_tokens.items(), forecast, strict=False)
        }


def _break_even_tokens(plan: ParallelPlan, model: Any, dtype: torch.dtype) -> dict[int, float]:
    """By block, how many tokens move as many bytes as one expert's weights and fp32 gradients."""
    # A token is dispatched and combined in forward and in backward, and once more if it is recomputed.
    num_transfers = 6 if plan.recompute else 4
    token_bytes = num_transfers * model.config.get_text_config().hidden_size * dtype.itemsize
    break_even = {}
    for block, module in find_experts(model).items():
        layer_bytes = sum(_replica_bytes(parameter, dtype) for parameter in without_adapters(module).parameters())
        break_even[block] = layer_bytes / num_experts(module) / plan.degrees.tp / token_bytes
    return break_even


def _replica_bytes(parameter: torch.Tensor, dtype: torch.dtype) -> int:
    if isinstance(parameter, QuantizedTensor):
        return parameter.nbytes
    return parameter.numel() * (dtype.itemsize + (4 if parameter.requires_grad else 0))
