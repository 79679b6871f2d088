"""A model that is loaded to run block by block, for any learner and for `eval`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.data.corpus import Corpus
from atoll.models.loss_model import buffers_of
from atoll.models.packing import Packing, pack
from atoll.parallel.offload import forward
from atoll.parallel.offload.units import WeightSlots
from atoll.parallel.offload.weights import OffloadedWeights, Tier, zeros
from atoll.parallel.offload.window import WindowedModel
from atoll.training.learner import plan_passes
from atoll.training.memory.planner import OffloadPlan

_WORDS = {"device": "in memory", "host": "in the host's memory", "disk": "on disk"}


class LayerwiseModel:
    def __init__(
        self, plan: OffloadPlan, scratch: Path, slots: WeightSlots, gradients: WeightSlots | None = None
    ) -> None:
        """The model's parameters become views of `slots`. Files that it needs are nameless, in `scratch`."""
        outline, units, self.tiers, self._scratch = plan.outline, plan.units, plan.tiers, scratch
        self.traits, self.device = outline.traits, outline.kernels.device
        weights, frozen = self.zeros(units.layout.size, self.tiers.weights), {}
        self.window = WindowedModel(outline, units, slots, gradients)
        self.buffers = buffers_of(outline.model)
        with outline.origin.values(outline.model, outline.adapters, scratch) as values:
            for name, tensor in (units.layout.views(weights) | self.buffers).items():
                mapped.copy(tensor, values[name])
            for name in units.parameters.keys() - units.layout.shapes.keys():
                frozen[name] = self._frozen(values[name])
        self.stored = OffloadedWeights(units, weights, frozen)

    def zeros(self, count: int, place: Tier, dtype: torch.dtype = torch.float32) -> Tensor:
        return zeros(count, place, self.device, self._scratch, dtype)

    def rounds(self, corpus: Corpus, rows: Sequence[int], singly: bool = False) -> Iterator[list[list[int]]]:
        """The rows of each pass, for each group of passes that shares a visit of the units."""
        tiers, passes, tokens = self.tiers, list[list[int]](), 0
        for batch in plan_passes(corpus, rows, tiers.micro_tokens if self.traits.packed and not singly else None):
            if passes and tokens + int(corpus.lengths[batch].sum()) > tiers.round_tokens:
                yield passes
                passes, tokens = [], 0
            passes, tokens = [*passes, batch], tokens + int(corpus.lengths[batch].sum())
        if passes:
            yield passes

    def pack(self, corpus: Corpus, rows: Sequence[int]) -> Packing:
        return pack([corpus[row] for row in rows], self.device)

    def summed_loss(
        self, visit: forward.Visit, corpus: Corpus, rows: Sequence[int], check: Callable[[], None] = lambda: None
    ) -> float:
        groups = (rows[start : start + 256] for start in range(0, len(rows), 256))
        rounds = (passes for group in groups for passes in self.rounds(corpus, group))
        variants = ([[self.pack(corpus, batch) for batch in passes]] for passes in rounds)
        return sum(forward.losses(self.window, visit, variant, check)[0] for variant in variants)

    def describe(self, has_optimizer: bool = False, has_activations: bool = False) -> str:
        tiers, units = self.tiers, self.window.units
        places: dict[str, list[str]] = {}
        has_frozen = len(units.layout.shapes) < len(units.parameters)
        for part, place, is_there in (
            ("frozen weights", tiers.frozen, has_frozen),
            ("adapters" if has_frozen else "weights", tiers.weights, units.layout.size),
            ("optimiser state", tiers.optimizer, has_optimizer),
        ):
            if is_there:
                places.setdefault(place, []).append(part)
        parts = [
            f"{' and '.join(names).replace(' and', ',', max(len(names) - 2, 0))} {_WORDS[place]}"
            for place, names in places.items()
        ]
        parts += [f"activations {tiers.activations}{' to disk' * (tiers.activations == 'swapped')}"] * has_activations
        slots = "one slot" if tiers.slots == 1 else "two slots"
        return f"It runs block by block through {slots}, {tiers.round_tokens:,} tokens at a time: {', '.join(parts)}."

    def _frozen(self, values: Tensor) -> Tensor:
        if self.tiers.frozen == "disk" and values.is_contiguous():
            return values.view(-1)
        flat = self.zeros(values.numel(), self.tiers.frozen, values.dtype)
        mapped.copy(flat.view(values.shape), values)
        return flat
