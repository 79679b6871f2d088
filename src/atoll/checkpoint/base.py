"""A run's state at one step, and the interface of whatever keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Snapshot:
    step: int
    facts: dict[str, Any]
    """Anything that JSON can hold."""
    tensors: Mapping[str, Mapping[str, Tensor]]
    """Whole tensors, by group and name. Nothing in them depends on the number of islands."""


class Store(Protocol):
    def save(self, snapshot: Snapshot) -> None:
        """The tensors may be changed again once this returns.

        After a crash or an error, readers see this whole step or the one before it.
        """
        ...

    def latest(self) -> Snapshot | None:
        """The newest snapshot that is whole."""
        ...
