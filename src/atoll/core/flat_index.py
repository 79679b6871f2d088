"""Where named tensors lie in one flat tensor."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class FlatIndex:
    shapes: dict[str, tuple[int, ...]]
    """In the order of the flat tensor."""

    @cached_property
    def spans(self) -> dict[str, slice]:
        spans = {}
        start = 0
        for name, shape in self.shapes.items():
            spans[name] = slice(start, start + math.prod(shape))
            start = spans[name].stop
        return spans

    @cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat[span].view(self.shapes[name]) for name, span in self.spans.items()}
