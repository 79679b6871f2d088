"""The part of a tensor that one rank holds under tensor or vocabulary parallelism."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor


@dataclass(frozen=True)
class TensorCut:
    dim: int
    ranges: tuple[tuple[int, int], ...]
    """Starts and stops along `dim`, concatenated. A fused weight, such as query, key and value in one, has several."""

    def shape(self, full: tuple[int, ...]) -> tuple[int, ...]:
        return (*full[: self.dim], sum(stop - start for start, stop in self.ranges), *full[self.dim + 1 :])

    def take(self, full: Tensor) -> Tensor:
        """A view, if there is one range."""
        views = self._views(full)
        return views[0] if len(views) == 1 else torch.cat(views, self.dim)

    def put(self, full: Tensor, local: Tensor) -> None:
        views = self._views(full)
        for view, values in zip(views, local.split([view.shape[self.dim] for view in views], self.dim), strict=True):
            view.copy_(values)

    def splits_blocks_of(self, full: Tensor) -> bool:
        """Whether it falls inside a block of a quantized tensor, so that `take` gives plain values."""
        if not isinstance(full, QuantizedTensor) or self.dim != full.ndim - 1:
            return False
        return any(edge % full.block_type.size for edges in self.ranges for edge in edges)

    def in_bytes(self, block_type: BlockType) -> "TensorCut":
        """The same cut of a quantized tensor's last dimension, for its packed bytes."""
        size = block_type.size
        num_bytes = block_type.num_bytes
        ranges = tuple((start // size * num_bytes, stop // size * num_bytes) for start, stop in self.ranges)
        return TensorCut(self.dim, ranges)

    def _views(self, full: Tensor) -> list[Tensor]:
        return [full.narrow(self.dim, start, stop - start) for start, stop in self.ranges]


def spans(total: int, count: int) -> list[slice]:
    """Divide `range(total)` into `count` slices of nearly equal length."""
    return [slice(total * index // count, total * (index + 1) // count) for index in range(count)]
