"""The part of a tensor that one rank holds under tensor or vocabulary parallelism."""

from dataclasses import dataclass

import torch
from torch import Tensor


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

    def _views(self, full: Tensor) -> list[Tensor]:
        return [full.narrow(self.dim, start, stop - start) for start, stop in self.ranges]


def spans(total: int, count: int) -> list[slice]:
    """Divide `range(total)` into `count` slices of nearly equal length."""
    return [slice(total * index // count, total * (index + 1) // count) for index in range(count)]
