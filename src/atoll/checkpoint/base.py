"""A snapshot of a run's state at one step, and the interface of a store that keeps snapshots."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

from msgspec import Meta
from torch import Tensor

from atoll.core.errors import UserError

Index = tuple[Annotated[int, Meta(ge=0)], ...]
FileChunk = tuple[str, memoryview]
"""A file's name, and its next bytes. They may be overwritten as soon as the next chunk is asked for."""


class DamagedCheckpoint(UserError):
    """A checkpoint is not whole."""


@dataclass(frozen=True)
class TensorSlice:
    """Where a block lies in a whole tensor."""

    shape: Index
    start: Index


@dataclass(frozen=True)
class Snapshot:
    step: int
    metadata: dict[str, Any]
    """The metadata: anything that JSON can hold."""
    tensors: Mapping[str, Mapping[str, Tensor]]
    """Tensors by group and name. The names are the stock model's, so they do not depend on the parallel layout."""
    slices: Mapping[str, Mapping[str, TensorSlice]] = field(default_factory=dict)
    """For those tensors that are only a block of the whole. Other parts of the checkpoint hold the rest."""


class Store(Protocol):
    def write(self, step: int, chunks: Iterable[FileChunk]) -> str:
        """Stores a checkpoint's files, and returns where they are.

        After a crash or an error, readers see this whole step or the one before it.
        """
        ...

    def latest(self) -> Snapshot | None:
        """The newest snapshot that is whole."""
        ...
