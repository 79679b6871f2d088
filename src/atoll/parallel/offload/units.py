"""Divides a model's parameters into units that are loaded together, and provides the slots that hold them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from atoll.core.flat_index import FlatIndex
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.experts import stacked_parameters
from atoll.models.flat_params import parameters_in_storage_order
from atoll.models.transforms import blocks, ends_of
from atoll.parallel.weight_storage import storage_of

TILE_ROWS = 2048
"""The embedding and the head are often larger than any block, so they are loaded in tiles of so many rows."""
_CACHE_LINE_VALUES = 16


@dataclass(frozen=True)
class ParamSpan:
    """A contiguous range of one flattened parameter: of its values, or of its bytes if it `is_packed`."""

    name: str
    start: int
    stop: int
    trained: bool
    is_packed: bool = False

    @classmethod
    def of_rows(cls, name: str, parameter: Tensor, rows: range | None = None) -> "ParamSpan":
        """By default, all of the parameter."""
        storage = storage_of(parameter)
        start = 0 if rows is None else rows.start * storage.shape[1]
        stop = storage.numel() if rows is None else rows.stop * storage.shape[1]
        return cls(name, start, stop, parameter.requires_grad, isinstance(parameter, QuantizedTensor))

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def slot_size(self) -> int:
        """How many of a slot's fp32 values it takes up."""
        return -(-len(self) // 4) if self.is_packed else len(self)


@dataclass(frozen=True, eq=False)
class OffloadUnit:
    spans: tuple[ParamSpan, ...]
    position: int | None
    """Its place in the order of use. Consecutive units get different slots. With None, it has a slot of its own."""
    rows: range = range(0)
    """Its rows of the vocabulary, if it is a tile of the embedding or the head."""

    def size(self, trained_only: bool = False) -> int:
        """How many of a slot's fp32 values it takes up."""
        return sum(span.slot_size for span in self.spans if span.trained or not trained_only)


class OffloadUnits:
    """The units of a meta model. It must be fused already, so that the weights of one matmul lie together."""

    def __init__(self, model: Any) -> None:
        # Without peft's frozen copy of an embedding or a head that it trains.
        self.parameters = {
            name: p for name, p in parameters_in_storage_order(model).items() if ".original_module." not in name
        }
        self.layout = FlatIndex({name: tuple(p.shape) for name, p in self.parameters.items() if p.requires_grad})
        untaken = {parameter: name for name, parameter in self.parameters.items()}
        block_modules = blocks(model)
        num_uses = Counter(parameter for block in block_modules for parameter in block.parameters())

        def take(parameters: Iterable[nn.Parameter], position: int | None) -> OffloadUnit:
            wanted = set(parameters)
            taken = [parameter for parameter in untaken if parameter in wanted]
            spans = [ParamSpan.of_rows(untaken.pop(each), each) for each in taken]
            return OffloadUnit(tuple(spans), position)

        def tiles(weight: nn.Parameter) -> list[OffloadUnit]:
            name = untaken.pop(weight)
            num_rows = len(weight)
            units = []
            for position, start in enumerate(range(0, num_rows, TILE_ROWS), len(block_modules)):
                rows = range(start, min(start + TILE_ROWS, num_rows))
                units.append(OffloadUnit((ParamSpan.of_rows(name, weight, rows),), position, rows))
            return units

        self.blocks = [
            take((parameter for parameter in block.parameters() if num_uses[parameter] == 1), position)
            for position, block in enumerate(block_modules)
        ]
        embedding, head = (module.weight for module in ends_of(model))
        self.embedding = tiles(embedding)
        self.head = self.embedding if head is embedding else tiles(head)
        self.rest = take(untaken, None)
        """All other parameters, such as the last norm and learned position embeddings."""
        self.all = list(dict.fromkeys([self.rest, *self.embedding, *self.blocks, *self.head]))
        operands = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
        operands |= {stack for stack in stacked_parameters(model) if stack.ndim > 2}
        self.matmul_operands = {name for name, p in self.parameters.items() if p in operands and p is not embedding}
        """The parameters that only matmuls read, which round them to the compute type in any case."""

    def shape_of(self, unit: OffloadUnit, span: ParamSpan) -> tuple[int, ...]:
        """Of the weights that the span stands for."""
        shape = tuple(self.parameters[span.name].shape)
        return (len(unit.rows), *shape[1:]) if unit.rows else shape

    def num_weights(self, unit: OffloadUnit) -> int:
        return sum(math.prod(self.shape_of(unit, span)) for span in unit.spans)

    def slot_size(self, trained_only: bool) -> int:
        size = max(unit.size(trained_only) for unit in self.all if unit is not self.rest)
        return size + -size % _CACHE_LINE_VALUES

    def arena_bytes(self, num_slots: int, trained_only: bool = False) -> int:
        return 4 * (num_slots * self.slot_size(trained_only) + self.rest.size(trained_only))


class WeightSlots:
    """Slots in one allocation that never grows (MemAscend). A unit always gets the same slot, so views stay valid."""

    def __init__(self, units: OffloadUnits, num_slots: int, device: torch.device, trained_only: bool = False) -> None:
        self.num_slots = num_slots
        self._size = units.slot_size(trained_only)
        self._trained_only = trained_only
        self.arena = torch.zeros(units.arena_bytes(num_slots, trained_only) // 4, device=device)

    def index(self, unit: OffloadUnit) -> int:
        return self.num_slots if unit.position is None else unit.position % self.num_slots

    def of(self, unit: OffloadUnit) -> Tensor:
        return self.arena.narrow(0, self.index(unit) * self._size, unit.size(self._trained_only))

    def parts(self, unit: OffloadUnit) -> dict[ParamSpan, Tensor]:
        spans = [span for span in unit.spans if span.trained or not self._trained_only]
        if not spans:
            return {}
        views = self.of(unit).split([span.slot_size for span in spans])
        return {
            span: view.view(torch.uint8)[: len(span)] if span.is_packed else view
            for span, view in zip(spans, views, strict=True)
        }
