"""The part of a tensor that one process of a tensor or vocabulary split holds."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorCut:
    dim: int
    ranges: tuple[tuple[int, int], ...]
    """Starts and stops, laid end to end. A fused weight, such as query, key and value in one, has several."""

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.dim], sum(stop - start for start, stop in self.ranges), *whole[self.dim + 1 :])

    def take(self, whole: Tensor) -> Tensor:
        """A view, if there is one range."""
        views = self._views(whole)
        return views[0] if len(views) == 1 else torch.cat(views, self.dim)

    def put(self, whole: Tensor, part: Tensor) -> None:
        views = self._views(whole)
        for view, piece in zip(views, part.split([view.shape[self.dim] for view in views], self.dim), strict=True):
            view.copy_(piece)

    def _views(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.dim, start, stop - start) for start, stop in self.ranges]


def spans(total: int, count: int) -> list[slice]:
    """`count` runs of nearly equal length."""
    return [slice(total * index // count, total * (index + 1) // count) for index in range(count)]
