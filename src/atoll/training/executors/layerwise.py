"""What the executors that offload layer by layer have in common: loading the model, and planning its rounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.models.loss_model import buffers_of
from atoll.models.packing import Packing, pack
from atoll.models.token_loss import TokenLoss, extras_on
from atoll.parallel.offload import forward
from atoll.parallel.offload.units import WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights, Tier, zeros
from atoll.parallel.offload.window import WindowedModel
from atoll.parallel.weight_storage import storage_of
from atoll.training.batch import Batch
from atoll.training.executors.base import PassStats, ignore
from atoll.training.memory.planner import OffloadPlan
from atoll.training.objectives.base import Objective

Round = list[list[int]]
"""The samples of the micro-batches for which each layer is loaded once."""

_TIER_NAMES = {"device": "in memory", "host": "in the host's memory", "disk": "on disk"}


class LayerwiseModel:
    def __init__(
        self, plan: OffloadPlan, scratch: Path, slots: WeightSlots, gradients: WeightSlots | None = None
    ) -> None:
        """The model's parameters become views of `slots`. Its temporary files are in `scratch`."""
        meta_model = plan.meta_model
        units = plan.units
        self.tiers = plan.tiers
        self.traits = meta_model.traits
        self.backend = meta_model.backend
        self.device = meta_model.backend.device
        self._scratch = scratch
        self._has_given_weights = False
        weights = self.zeros(units.layout.size, self.tiers.weights)
        self.window = WindowedModel(meta_model, units, slots, gradients)
        self.buffers = buffers_of(meta_model.model)
        frozen = {}
        with meta_model.origin.values(meta_model.model, meta_model.adapters, scratch) as values:
            for name, tensor in (units.layout.views(weights) | self.buffers).items():
                mapped.copy(tensor, values[name])
            for name in units.parameters.keys() - units.layout.shapes.keys():
                frozen[name] = self._frozen(storage_of(values[name]))
        self.stored = OffloadedWeights(units, weights, frozen)
        self._starting_weights = weights

    def zeros(self, count: int, tier: Tier, dtype: torch.dtype = torch.float32) -> Tensor:
        return zeros(count, tier, self.device, self._scratch, dtype)

    def new_weights(self) -> Tensor:
        """The trained weights themselves at first, and then copies, which lie with the optimizer state."""
        if not self._has_given_weights:
            self._has_given_weights = True
            return self.stored.weights
        copy = self.zeros(len(self.stored.weights), self.tiers.optimizer)
        mapped.copy(copy, self.stored.weights)
        return copy

    def keep_starting_weights(self) -> None:
        self._starting_weights = self.zeros(len(self.stored.weights), "disk")
        mapped.copy(self._starting_weights, self.stored.weights)

    @contextmanager
    def starting_weights(self) -> Iterator[None]:
        """No load or store may be under way at either end."""
        in_use = self.stored.weights
        self.stored.use(self._starting_weights)
        try:
            yield
        finally:
            self.stored.use(in_use)

    def runs_whole_rows(self, samples_per_row: int) -> bool:
        return samples_per_row == 1 or (self.traits.packed and not self.traits.random)

    def rounds(self, batch: Batch, one_at_a_time: bool = False) -> Iterator[Round]:
        packs = self.traits.packed and not one_at_a_time
        micro_batches: Round = []
        num_tokens = 0
        for indices in batch.micro_batches(self.tiers.micro_tokens if packs else None):
            size = sum(batch.lengths[index] for index in indices)
            if micro_batches and num_tokens + size > self.tiers.round_tokens:
                yield micro_batches
                micro_batches = []
                num_tokens = 0
            micro_batches.append(indices)
            num_tokens += size
        if micro_batches:
            yield micro_batches

    def pack_round(self, batch: Batch, micro_batches: Round) -> list[Packing]:
        seed = batch.lora_dropout_seed
        return [pack(batch.samples(indices), self.device, lora_dropout_seed=seed) for indices in micro_batches]

    def prepare_round(
        self, batch: Batch, micro_batches: Round, objective: Objective, stats: PassStats
    ) -> tuple[list[Packing], TokenLoss]:
        """The packed micro-batches, and their loss. Their tokens are added to `stats`."""
        packings = self.pack_round(batch, micro_batches)
        stats.num_tokens += sum(len(packing.ids) for packing in packings)
        samples = [index for indices in micro_batches for index in indices]
        extras = extras_on(self.device, batch.extras_of(samples))
        return packings, TokenLoss(objective, extras, stats.tokens, batch.counts_of(samples))

    def forward(
        self, visit: forward.Visit, batch: Batch, objective: Objective, check: Callable[[], None] = ignore
    ) -> PassStats:
        stats = PassStats()
        for micro_batches in self.rounds(batch):
            packings, token_loss = self.prepare_round(batch, micro_batches, objective, stats)
            stats.loss += forward.losses(self.window, visit, [packings], [token_loss], check)[0]
        return stats

    def describe(self, has_optimizer_state: bool = False, has_activations: bool = False) -> str:
        tiers = self.tiers
        units = self.window.units
        has_frozen = len(units.layout.shapes) < len(units.parameters)
        by_tier: dict[str, list[str]] = {}
        for name, tier, exists in (
            ("frozen weights", tiers.frozen, has_frozen),
            ("adapters" if has_frozen else "weights", tiers.weights, units.layout.size),
            ("optimizer state", tiers.optimizer, has_optimizer_state),
        ):
            if exists:
                by_tier.setdefault(tier, []).append(name)
        parts = [f"{_listed(names)} {_TIER_NAMES[tier]}" for tier, names in by_tier.items()]
        if has_activations:
            parts.append(
                "activations swapped to disk" if tiers.activations == "swapped" else f"activations {tiers.activations}"
            )
        slots = "one slot" if tiers.slots == 1 else "two slots"
        how = f"It uses layer-wise offloading through {slots}, {tiers.round_tokens:,} tokens at a time"
        return f"{how}: {', '.join(parts)}."

    def _frozen(self, values: Tensor) -> Tensor:
        if self.tiers.frozen == "disk" and values.is_contiguous():
            return values.view(-1)
        flat = self.zeros(values.numel(), self.tiers.frozen, values.dtype)
        mapped.copy(flat.view(values.shape), values)
        return flat


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
