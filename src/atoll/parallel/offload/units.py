"""A model's parameters as units that take turns in memory, and the arena of slots that they take them in."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atoll.core.flat_index import FlatIndex
from atoll.models.flat_params import in_order
from atoll.models.transforms import blocks, ends_of

TILE_ROWS = 2048
"""Of the embedding and the head, which are often larger than any block."""
_CACHE_LINE_VALUES = 16


@dataclass(frozen=True)
class ParamSpan:
    """A run of one tensor's values."""

    name: str
    start: int
    stop: int
    trained: bool

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class OffloadUnit:
    spans: tuple[ParamSpan, ...]
    turn: int | None
    """Units whose turns follow each other get different slots. With None, it has a slot of its own."""
    rows: range = range(0)
    """Of the vocabulary, if it is a tile."""

    def size(self, trained_only: bool = False) -> int:
        return sum(len(span) for span in self.spans if span.trained or not trained_only)


class OffloadUnits:
    """Of a skeleton that is fused, so that what is multiplied together lies together."""

    def __init__(self, model: Any) -> None:
        # Without peft's frozen copy of an end that it trains.
        self.parameters = {name: p for name, p in in_order(model).items() if ".original_module." not in name}
        self.layout = FlatIndex({name: tuple(p.shape) for name, p in self.parameters.items() if p.requires_grad})
        left = {parameter: name for name, parameter in self.parameters.items()}
        layers = blocks(model)
        uses = Counter(parameter for block in layers for parameter in block.parameters())

        def take(parameters: Iterable[nn.Parameter], turn: int | None) -> OffloadUnit:
            wanted = set(parameters)
            return OffloadUnit(
                tuple(ParamSpan(left.pop(p), 0, p.numel(), p.requires_grad) for p in list(left) if p in wanted), turn
            )

        def tiles(weight: nn.Parameter) -> list[OffloadUnit]:
            (count, width), name = weight.shape, left.pop(weight)
            runs = [range(count)[start : start + TILE_ROWS] for start in range(0, count, TILE_ROWS)]
            return [
                OffloadUnit((ParamSpan(name, rows.start * width, rows.stop * width, weight.requires_grad),), turn, rows)
                for turn, rows in enumerate(runs, len(layers))
            ]

        self.blocks = [take((p for p in block.parameters() if uses[p] == 1), i) for i, block in enumerate(layers)]
        embedding, head = (end.weight for end in ends_of(model))
        self.embedding = tiles(embedding)
        self.head = self.embedding if head is embedding else tiles(head)
        self.rest = take(left, None)
        """Such as the last norm, and learned positions."""
        self.all = list(dict.fromkeys([self.rest, *self.embedding, *self.blocks, *self.head]))

    def slot_size(self, trained_only: bool) -> int:
        size = max(unit.size(trained_only) for unit in self.all if unit is not self.rest)
        return size + -size % _CACHE_LINE_VALUES

    def arena_bytes(self, count: int, trained_only: bool = False) -> int:
        return 4 * (count * self.slot_size(trained_only) + self.rest.size(trained_only))


class WeightSlots:
    """One allocation, which never grows (MemAscend). A unit always gets the same slot, so views of it stay true."""

    def __init__(self, units: OffloadUnits, count: int, device: torch.device, trained_only: bool = False) -> None:
        self.count = count
        self._size = units.slot_size(trained_only)
        self._trained_only = trained_only
        self.arena = torch.zeros(units.arena_bytes(count, trained_only) // 4, device=device)

    def index(self, unit: OffloadUnit) -> int:
        return self.count if unit.turn is None else unit.turn % self.count

    def of(self, unit: OffloadUnit) -> Tensor:
        return self.arena.narrow(0, self.index(unit) * self._size, unit.size(self._trained_only))

    def parts(self, unit: OffloadUnit) -> dict[ParamSpan, Tensor]:
        spans = [span for span in unit.spans if span.trained or not self._trained_only]
        return dict(zip(spans, self.of(unit).split([*map(len, spans)]), strict=True)) if spans else {}
