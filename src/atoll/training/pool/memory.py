"""What a pool's stages cost in memory and compute, and where an island keeps the stage that it is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atoll.core.memory_model import FP32_BYTES, block_input_bytes, logits_chunk_bytes
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.meta_model import MetaModel
from atoll.parallel.offload.weights import Tier
from atoll.parallel.pool.placement import ModelCosts
from atoll.parallel.weight_storage import storage_of
from atoll.training.executors.pooled.base import StageTiers
from atoll.training.executors.pooled.executor import PooledExecutor
from atoll.training.executors.pooled.units import ENDS, ModelUnit
from atoll.training.job import Job
from atoll.training.memory.sizing import MemoryBudget

_MICRO_BATCHES_PER_STAGE = 4
"""The pipeline's bubble is then at most a fifth of a step."""
_MIN_MICRO_TOKENS = 64
_MAX_MICRO_TOKENS = {True: 512, False: 4096}
"""By whether the device is a CPU."""
_LOGITS_BYTES = 12
"""The logits, their softmax and their gradient."""


@dataclass(frozen=True)
class StageMemory:
    job: Job
    executor: PooledExecutor
    num_stages: int

    @property
    def meta_model(self) -> MetaModel:
        return self.executor.meta_model

    @property
    def units(self) -> list[ModelUnit]:
        return self.executor.units

    @property
    def vocabulary_size(self) -> int:
        return len(self.meta_model.model.get_input_embeddings().weight)

    @property
    def is_cpu(self) -> bool:
        return self.meta_model.backend.device.type == "cpu"

    @cached_property
    def step_tokens(self) -> int:
        return int(self.job.corpus.lengths.mean() * self.job.samples_per_step / self.job.objective.samples_per_row)

    @cached_property
    def micro_tokens(self) -> int:
        even_share = self.step_tokens // (_MICRO_BATCHES_PER_STAGE * self.num_stages)
        most = _MAX_MICRO_TOKENS[self.is_cpu]
        return self.job.config.micro_tokens or min(max(even_share, _MIN_MICRO_TOKENS), most)

    @cached_property
    def window_tokens(self) -> int:
        """The most tokens under way: enough to keep every stage busy while as much again is on the links."""
        usual = max(self.micro_tokens, int(np.quantile(self.job.corpus.lengths, 0.75)))
        num_micro_batches = math.ceil(1.5 * self.num_stages) + 1 if self.num_stages > 1 else 1
        return max(num_micro_batches * usual, self.longest)

    @cached_property
    def longest(self) -> int:
        return max(int(corpus.lengths.max()) for corpus in (self.job.corpus, self.job.eval_corpus) if corpus)

    def model_costs(self, recompute: bool) -> ModelCosts:
        tiers = StageTiers(recompute=recompute)
        unit_bytes = [self._unit_bytes(index, tiers) for index in range(len(self.units))]
        costs = [self.token_flops(range(index, index + 1)) for index in range(len(self.units))]
        min_bytes = self.need(range(len(self.units)), StageTiers("disk", "disk", recompute=True)) - self.shared_bytes
        return ModelCosts(unit_bytes[1:], costs[1:], unit_bytes[ENDS], costs[ENDS], offload_min_bytes=min_bytes)

    def token_flops(self, held: range) -> float:
        """Of forward and backward. Only loss tokens reach the head, and looking an embedding up is free."""
        flops = 0.0
        for index in held:
            unit = self.units[index]
            if index == ENDS:
                stats = self.job.corpus.stats
                per_weight = 6 if any(len(p) == self.vocabulary_size for p in unit.trained.values()) else 4
                loss_share = stats.scored_tokens / stats.tokens if stats.scored_tokens else 1.0
                flops += per_weight * self.vocabulary_size * self.width * loss_share
            else:
                flops += 6 * sum(parameter.numel() for parameter in unit.trained.values())
                flops += 4 * sum(parameter.numel() for parameter in unit.frozen.values())
        return flops

    @property
    def width(self) -> int:
        return max(self.meta_model.traits.widths)

    @cached_property
    def shared_bytes(self) -> int:
        """What any stage takes besides its units: one block at work, and the messages under way."""
        at_work = 2 * self.meta_model.footprint.micro_batch_bytes(self.micro_tokens, self.longest)
        return at_work + 4 * block_input_bytes(self.width) * self.window_tokens + self.executor.update_bytes

    def need(self, held: range, tiers: StageTiers) -> int:
        """Bytes on the device."""
        paged_in = max((self._weight_bytes(index) for index in held), default=0) if tiers.weights == "disk" else 0
        return self.shared_bytes + paged_in + sum(self._unit_bytes(index, tiers) for index in held)

    def disk_bytes(self, held: range, tiers: StageTiers) -> int:
        total = sum(map(self._weight_bytes, held)) if tiers.weights == "disk" else 0
        return total + (sum(map(self._optimizer_bytes, held)) if tiers.optimizer == "disk" else 0)

    def tiers(self, held: range, budget: MemoryBudget) -> StageTiers:
        """The fastest that fit, or else the smallest."""
        optimizer_bytes = sum(map(self._optimizer_bytes, held))
        options = list(self._options("disk" if self.is_cpu or optimizer_bytes > budget.host else "host"))
        return next((tiers for tiers in options if self.need(held, tiers) <= budget.device), options[-1])

    def _options(self, optimizer_tier: Tier) -> Iterator[StageTiers]:
        """Streaming the optimizer state once a step costs less than computing every block twice."""
        asked = self.job.config.recompute
        for recompute in {"auto": (False, True), "all": (True,), "none": (False,)}[asked]:
            yield StageTiers(recompute=recompute)
            yield StageTiers(optimizer=optimizer_tier, recompute=recompute)
        if self.executor.stage.can_page:
            if asked == "auto":
                yield StageTiers("disk", "disk", recompute=False)
            yield StageTiers("disk", "disk", recompute=asked != "none")

    def _unit_bytes(self, index: int, tiers: StageTiers) -> int:
        """On each of the island's ranks, which share out the state."""
        total = self._weight_bytes(index) if tiers.weights == "device" else 0
        if tiers.optimizer == "device":
            total += self._optimizer_bytes(index)
        if self.job.objective.needs_reference or self.job.objective.needs_reference_sums:
            total += 0 if self.is_cpu else FP32_BYTES * self._num_trained(index)
        total //= self.executor.stage.num_ranks
        if index == ENDS:
            max_tokens = max(self.micro_tokens, self.longest)
            return total + logits_chunk_bytes(self.vocabulary_size, self.is_cpu, _LOGITS_BYTES, max_tokens)
        footprint = self.meta_model.footprint
        per_token = block_input_bytes(self.width) if tiers.recompute else footprint.per_token_in(self.longest)
        return total + per_token * self.window_tokens

    def _num_trained(self, index: int) -> int:
        return sum(parameter.numel() for parameter in self.units[index].trained.values())

    def _weight_bytes(self, index: int) -> int:
        """With the gradient."""
        itemsize = self.meta_model.backend.dtype.itemsize
        frozen_bytes = sum(
            storage_of(parameter).numel() * (1 if isinstance(parameter, QuantizedTensor) else itemsize)
            for parameter in self.units[index].frozen.values()
        )
        return frozen_bytes + 2 * FP32_BYTES * self._num_trained(index)

    def _optimizer_bytes(self, index: int) -> int:
        return sum(entry.num_bytes for entry in self.units[index].state if entry.group == "optimizer")
