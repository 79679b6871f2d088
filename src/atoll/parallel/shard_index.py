"""Maps the values that one rank keeps to their places in the full model's tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.parallel.fsdp.unit import FsdpUnit, LocalParameter
from atoll.parallel.tensor_cut import TensorCut
from atoll.parallel.weight_storage import storage_of

# It bounds the memory that moving one slice takes, and the rounding error of its sum of squares.
_MAX_SLICE_VALUES = 2**20


@dataclass(frozen=True)
class ShardSlice:
    """A contiguous range of the flattened tensor `name`, or of its flattened `cut` if it has one."""

    name: str
    start: int
    stop: int
    cut: TensorCut | None
    trained: bool
    is_primary: bool
    """True on exactly one of the ranks that keep the same values."""
    is_packed: bool = False
    """Whether the range and the cut are of a quantized tensor's packed bytes."""

    @property
    def dtype(self) -> torch.dtype:
        """Of what `read` gives."""
        return torch.uint8 if self.is_packed else torch.float32

    def read(self, full: Tensor) -> Tensor:
        rows, span = self._covering_rows(storage_of(full) if self.is_packed else full)
        local = self.cut.take(rows) if self.cut else rows
        values = dequantized(local).flatten()[span].to(self.dtype, copy=True)
        mapped.release(rows)
        return values

    def generate(self, full_shape: tuple[int, ...], values_between: Callable[[int, int], Tensor]) -> Tensor:
        """As `read`, from a tensor that is not stored. `values_between` makes any range of its flattened values."""
        if not self.cut:
            return values_between(self.start, self.stop)
        rows, span = self._locate(full_shape)
        full_width = math.prod(full_shape[1:])
        full_rows = values_between(rows.start * full_width, rows.stop * full_width).view(-1, *full_shape[1:])
        return self.cut.take(full_rows).flatten()[span]

    def write(self, full: Tensor, values: Tensor) -> None:
        rows, span = self._covering_rows(full)
        mapped.reserve(rows)
        if self.cut:
            local = self.cut.take(rows).contiguous()
            local.view(-1)[span] = values
            self.cut.put(rows, local)
        else:
            rows.view(-1)[span] = values
        mapped.release(rows)

    def _covering_rows(self, full: Tensor) -> tuple[Tensor, slice]:
        if full.ndim == 0:
            full = full[None]
        rows, span = self._locate(tuple(full.shape))
        return full[rows], span

    def _locate(self, full_shape: tuple[int, ...]) -> tuple[slice, slice]:
        """The rows that cover this slice, and its span within them once they are cut and flattened."""
        shape = self.cut.shape(full_shape) if self.cut else full_shape
        width = math.prod(shape[1:])
        rows = slice(self.start // width, -(-self.stop // width))
        offset = rows.start * width
        return rows, slice(self.start - offset, self.stop - offset)


def slices_of(unit: FsdpUnit, primary_names: set[str]) -> Iterator[tuple[ShardSlice, slice]]:
    """The slices that make up the unit's `local_shard`, in order, each with its span there."""
    for name, param in unit.params.items():
        offset = unit.layout.spans[name].start  # In the unit's flat tensor, as are `low` and `high`.
        for start, stop, cut in _ranges(param):
            shift = start - offset
            low = max(offset, unit.span.start)
            high = min(offset + stop - start, unit.span.stop)
            for first in range(low, high, _MAX_SLICE_VALUES):
                last = min(first + _MAX_SLICE_VALUES, high)
                shard_slice = ShardSlice(
                    name, first + shift, last + shift, cut, unit.trained, name in primary_names, unit.is_packed
                )
                yield shard_slice, slice(first - unit.span.start, last - unit.span.start)
            offset += stop - start


def _ranges(param: LocalParameter) -> list[tuple[int, int, TensorCut | None]]:
    """The start, stop and cut of the parameter's ranges. Whole rows are contiguous as they are, and need no cut."""
    parameter = param.parameter
    storage = storage_of(parameter)
    width = math.prod(storage.shape[1:])
    cut = param.cut
    if cut and isinstance(parameter, QuantizedTensor) and cut.dim == parameter.ndim - 1:
        cut = cut.in_bytes(parameter.block_type)
    if param.experts:
        return [(param.experts.start * width, param.experts.stop * width, cut)]
    if cut and cut.dim == 0:
        return [(start * width, stop * width, None) for start, stop in cut.ranges]
    return [(0, storage.numel(), cut)]
