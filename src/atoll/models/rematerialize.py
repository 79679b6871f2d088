"""Activations that are cheaper to make again during backward than to keep."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Recipe = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def can_remake(x: Tensor, function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """Note that `function(*parts)` gives the values of `x`. It pays if backward keeps the parts anyway."""
    noted: Any = x
    noted.atoll_recipe = function, tuple(part.detach() for part in parts)
    return x


def recipe_of(x: Tensor) -> Recipe | None:
    return getattr(x, "atoll_recipe", None)
