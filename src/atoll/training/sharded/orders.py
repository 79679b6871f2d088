"""What an island's first process tells the others, and what they answer."""

from typing import Any

import numpy as np
from msgspec import Struct

from atoll.models.packing import Row
from atoll.models.transforms import AddLora
from atoll.parallel.arrangement import Arrangement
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


class Setup(Struct, tag=True):
    model_config: str
    tied: bool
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


class Batch(Struct):
    """`Rows` on the wire."""

    halves: list[list[tuple[bytes, bytes]]]
    masks: int | None
    counts: bool

    @classmethod
    def of(cls, rows: Rows) -> "Batch":
        halves = [[(ids.astype("<u4").tobytes(), scored.tobytes()) for ids, scored in half] for half in rows.halves]
        return cls(halves, rows.masks, rows.counts)

    @property
    def rows(self) -> Rows:
        def row(ids: bytes, scored: bytes) -> Row:
            return np.frombuffer(ids, "<u4"), np.frombuffer(scored, bool)

        return Rows([[row(*each) for each in half] for half in self.halves], self.masks, self.counts)


class Compute(Struct, tag=True):
    batches: list[Batch]
    factor: float | None
    compiles: bool
    move: Move | None = None
    """Of the weights, for these rows alone."""


class Outcome(Struct):
    """The answer to a `Compute`. The first two add up over the island."""

    loss: float
    squares: float
    seconds: float
    waited_s: float
    peak: int
    bytes_within: int
    bytes_between: int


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
