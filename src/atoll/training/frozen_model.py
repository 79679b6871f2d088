"""A model that only runs forward, as in `eval` or as a teacher: whole in memory, or with layer-wise offloading."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from atoll.config.train import EvalConfig
from atoll.core.device import free_memory, reuse_buffers
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.core.memory_limit import enforce_memory_limit
from atoll.core.memory_model import TeacherMemory
from atoll.kernels.base import Backend
from atoll.models.adapters.virtual_tokens import load_virtual_tokens
from atoll.models.fused import Fuse
from atoll.models.head import Head
from atoll.models.loading import source
from atoll.models.loading.block_types import quantize_meta_model, stored_block_types
from atoll.models.loss_model import LossModel
from atoll.models.meta_model import MetaModel, prepare_meta_model
from atoll.parallel.offload import forward
from atoll.parallel.offload.prefetcher import Prefetcher
from atoll.parallel.offload.units import WeightSlots
from atoll.training.adapter_options import unmerged_adapter
from atoll.training.batch import Batch
from atoll.training.executors.base import PassStats, ignore
from atoll.training.executors.layerwise import LayerwiseModel
from atoll.training.executors.local import forward_in_memory
from atoll.training.job import JobInputs
from atoll.training.memory.planner import (
    OffloadPlan,
    memory_budget,
    offload_demand,
    plan_offloading,
    weight_source_of,
)
from atoll.training.memory.sizing import plan_sizes
from atoll.training.objectives.base import Objective
from atoll.training.resident_model import load_with_adapters


class FrozenModel(Protocol):
    def forward(self, batch: Batch, objective: Objective) -> PassStats: ...

    def head_inputs(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        """Some of the samples at a time: their indices, and the hidden states that predict their loss tokens."""

    def head_slices(self) -> Iterator[Head]:
        """The output layer in order, each slice valid until the next. There are none if it is not one linear layer."""


class _ResidentModel:
    def __init__(self, config: EvalConfig, inputs: JobInputs, backend: Backend, micro_tokens: int) -> None:
        model = load_with_adapters(inputs.folder, unmerged_adapter(inputs.folder), backend.dtype, config)
        load_virtual_tokens(model, inputs.folder)
        self._model = LossModel(model.requires_grad_(False).to(backend.device), backend)
        self._micro_tokens = micro_tokens
        Fuse(backend, self._model.packed)(model)

    def forward(self, batch: Batch, objective: Objective) -> PassStats:
        return forward_in_memory(self._model, batch, objective, self._micro_tokens)

    def head_inputs(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        for indices in batch.micro_batches(self._micro_tokens if self._model.packed else None):
            yield indices, self._model.head_input(batch.samples(indices))

    def head_slices(self) -> Iterator[Head]:
        if self._model.head:
            yield self._model.head


class _OffloadedModel:
    def __init__(self, plan: OffloadPlan, backend: Backend) -> None:
        slots = WeightSlots(plan.units, plan.tiers.slots, backend.device)
        self._model = LayerwiseModel(plan, cache_dir("scratch"), slots)
        self._visit = Prefetcher(self._model.stored, slots, matmul_dtype=backend.dtype).as_one_variant

    def forward(self, batch: Batch, objective: Objective) -> PassStats:
        return self._model.forward(self._visit, batch, objective)

    def head_inputs(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        model = self._model
        for micro_batches in model.rounds(batch):
            packings = model.pack_round(batch, micro_batches)
            (hidden,) = forward.head_inputs(model.window, self._visit, [packings], ignore)
            yield [index for indices in micro_batches for index in indices], hidden

    def head_slices(self) -> Iterator[Head]:
        window = self._model.window
        for unit, _ in self._visit([window.units.rest, *window.units.head]):  # The bias lies with the rest.
            if unit in window.heads:
                yield window.heads[unit]


@contextmanager
def load_frozen(
    config: EvalConfig,
    inputs: JobInputs,
    backend: Backend,
    longest_sample: int,
    num_tokens: int,
    teacher: TeacherMemory | None = None,
) -> Iterator[FrozenModel]:
    """The model in `inputs.folder`, for `num_tokens` in all. `--memory` is enforced for as long as the block lasts."""
    empty = source.empty_model(inputs.model_config, config.trust_remote_code).requires_grad_(False)
    quantize_meta_model(empty, stored_block_types(inputs.folder, config.trust_remote_code))
    # Keeping no activations takes no more memory than recomputing them.
    sizing = plan_sizes(
        empty,
        backend.device,
        backend.dtype,
        free_bytes=free_memory(backend.device),
        longest_sample=1,
        micro_tokens=config.micro_tokens,
        recompute="all",
        teacher=teacher,
    )
    meta_model = _meta_model(config, inputs, backend) if config.memory or not sizing.fits else None
    model: FrozenModel
    ceiling_bytes = None
    if meta_model:
        budget = memory_budget(config, backend.device)
        demand = offload_demand(meta_model, "losses", longest_sample, num_tokens)
        plan, _ = plan_offloading(config, meta_model, replace(demand, teacher=teacher), budget, None)
        model = _OffloadedModel(plan, backend)
        ceiling_bytes = budget.ceiling_bytes
    else:
        model = _ResidentModel(config, inputs, backend, sizing.micro_tokens)
    reuse_buffers()
    with enforce_memory_limit(ceiling_bytes), torch.no_grad():
        yield model


def _meta_model(config: EvalConfig, inputs: JobInputs, backend: Backend) -> MetaModel | None:
    """None if the model does not allow layer-wise offloading, and no `--memory` demands it."""
    try:
        meta_model = prepare_meta_model(weight_source_of(inputs, config), backend, dropout=False)
    except NotImplementedError as error:
        if config.memory:
            raise UserError(f"This model cannot be evaluated under --memory: {error}. Leave it out.") from None
        return None
    meta_model.model.requires_grad_(False)
    return meta_model
