"""Where the values that one process keeps lie in the whole model's tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from atoll.core import mapped
from atoll.parallel.fsdp.unit import FsdpUnit, HeldParameter
from atoll.parallel.tensor_cut import TensorCut

# It bounds the memory that moving one takes, and the rounding of a sum of squares.
_MAX_VALUES = 2**20


@dataclass(frozen=True)
class ShardPiece:
    """A run of a tensor's values, or of those within its `cut`."""

    name: str
    start: int
    stop: int
    cut: TensorCut | None
    trained: bool
    counted: bool
    """Of the processes that keep the same values, it is true on one."""

    def read(self, whole: Tensor) -> Tensor:
        rows, run = self._rows(whole)
        values = (self.cut.take(rows) if self.cut else rows).flatten()[run].float().clone()
        mapped.release(rows)
        return values

    def made(self, shape: tuple[int, ...], make: Callable[[int, int], Tensor]) -> Tensor:
        """As `read`, of a tensor that does not exist, but any run of whose values can be made."""
        if not self.cut:
            return make(self.start, self.stop)
        width = math.prod(self.cut.shape(shape)[1:])
        whole_width = math.prod(shape[1:])
        first = self.start // width
        last = -(-self.stop // width)
        rows = make(first * whole_width, last * whole_width).view(-1, *shape[1:])
        return self.cut.take(rows).flatten()[self.start - first * width : self.stop - first * width]

    def write(self, whole: Tensor, values: Tensor) -> None:
        rows, run = self._rows(whole)
        mapped.reserve(rows)
        if self.cut:
            part = self.cut.take(rows).contiguous()
            part.view(-1)[run] = values
            self.cut.put(rows, part)
        else:
            rows.view(-1)[run] = values
        mapped.release(rows)

    def _rows(self, whole: Tensor) -> tuple[Tensor, slice]:
        whole = whole if whole.ndim else whole[None]
        width = math.prod((self.cut.shape(tuple(whole.shape)) if self.cut else whole.shape)[1:])
        first = self.start // width
        return whole[first : -(-self.stop // width)], slice(self.start - first * width, self.stop - first * width)


def pieces_of(unit: FsdpUnit, counted: set[str]) -> Iterator[tuple[ShardPiece, slice]]:
    """In order, each with its place in the unit's `home`."""
    for name, held in unit.held.items():
        at = unit.layout.spans[name].start
        for start, stop, cut in _runs(held):
            shift = start - at
            low = max(at, unit.span.start)
            high = min(at + stop - start, unit.span.stop)
            for first in range(low, high, _MAX_VALUES):
                last = min(first + _MAX_VALUES, high)
                piece = ShardPiece(name, first + shift, last + shift, cut, unit.trained, name in counted)
                yield piece, slice(first - unit.span.start, last - unit.span.start)
            at += stop - start


def _runs(held: HeldParameter) -> list[tuple[int, int, TensorCut | None]]:
    """Whole rows lie together in the tensor itself, and need no cut."""
    if held.experts:
        width = math.prod(held.parameter.shape[1:])
        return [(held.experts.start * width, held.experts.stop * width, held.cut)]
    if held.cut and held.cut.dim == 0:
        width = math.prod(held.whole[1:])
        return [(start * width, stop * width, None) for start, stop in held.cut.ranges]
    return [(0, held.parameter.numel(), held.cut)]
