"""Activations that are cheaper to compute again during backward than to keep."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Recipe = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def rematerializable(x: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Tags `x` as equal to `function(*inputs)`, and returns it. That pays if backward keeps the inputs anyway."""
    tagged: Any = x
    tagged.atoll_recipe = function, tuple(tensor.detach() for tensor in inputs)
    return x


def recipe_of(x: Tensor) -> Recipe | None:
    return getattr(x, "atoll_recipe", None)
