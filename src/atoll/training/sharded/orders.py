"""What an island's first process tells the others, and what they answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from atoll.models.packing import Row
from atoll.models.transforms import AddLora
from atoll.parallel.arrangement import Arrangement
from atoll.parallel.context.packing import Shared
from atoll.parallel.pieces import Piece
from atoll.parallel.pipeline.executor import Rows
from atoll.training.sizing import Room
from atoll.training.zo.direction import Move

INITIAL = "initial"
"""As a kind of state: all weights, the frozen ones too."""


class Survey(Struct, tag=True):
    times: bool


class Means(Struct):
    """The answer to a `Survey`."""

    free_bytes: int
    room: Room
    speed: float
    """In products of two numbers a second, if the survey `times`."""


class Setup(Struct, tag=True):
    model_config: str
    tied: bool
    frozen: list[str]
    lora: AddLora | None
    arrangement: Arrangement
    dtype: str
    optimizer: str
    weight_decay: float
    clip: float
    moments_on_disk: bool


class Holdings(Struct):
    """The answer to a `Setup`."""

    pieces: list[Piece]
    state_bytes: int


_Rows = list[tuple[bytes, bytes]]


class Batch(Struct):
    """`Rows` on the wire."""

    halves: list[_Rows]
    masks: int | None
    counts: bool
    shared: list[tuple[tuple[int, ...], _Rows]]

    @classmethod
    def of(cls, rows: Rows) -> "Batch":
        def coded(some: Sequence[Row]) -> _Rows:
            return [(ids.astype("<u4").tobytes(), scored.tobytes()) for ids, scored in some]

        shared = [(each.members, coded(each.rows)) for each in rows.shared]
        return cls([*map(coded, rows.halves)], rows.masks, rows.counts, shared)

    @property
    def rows(self) -> Rows:
        def decoded(some: _Rows) -> list[Row]:
            return [(np.frombuffer(ids, "<u4"), np.frombuffer(scored, bool)) for ids, scored in some]

        shared = [Shared(members, decoded(some)) for members, some in self.shared]
        return Rows([*map(decoded, self.halves)], self.masks, self.counts, shared)


class Routes(Struct):
    """What a mixture of experts needs besides its rows. With no factor, they make the order a survey."""

    hot: dict[int, list[int]]
    """By block, the experts to copy."""
    weight: float = 0.0
    totals: list[list[float]] | None = None
    """Both as `Routing.start` takes them."""
    keeps_copies: bool = False
    """For the next order, which has the same weights."""


class Compute(Struct, tag=True):
    batches: list[Batch]
    factor: float | None
    move: Move | None = None
    """Of the weights, for these rows alone."""
    routes: Routes | None = None
    compiles: bool = False


class Outcome(Struct):
    """The answer to a `Compute`. The first two add up over the island."""

    loss: float
    squares: float
    seconds: float
    waited_s: float
    peak: int
    bytes_within: int
    bytes_between: int
    is_dropped: bool = False
    """A stop has ended the pass early, so the rest means nothing."""


class Update(Struct, tag=True):
    lr: float
    scale: float
    norm: float


class Moves(Struct, tag=True):
    moves: list[Move]


class Take(Struct, tag=True):
    """The values of each piece follow."""

    kind: str


class Give(Struct, tag=True):
    kind: str


class End(Struct, tag=True):
    result: dict[str, Any] | None = None
    error: str = ""
    exit_code: int = 1


Order = Survey | Setup | Compute | Update | Moves | Take | Give | End
