"""What an island's first process tells the others, and what they answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from atoll.models.packing import Row
from atoll.models.transforms import AddLora
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.pipeline.runner import MicroBatch
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.shard_index import ShardPiece
from atoll.training.executors.perturbation import Perturbation
from atoll.training.memory.sizing import MemoryBudget

INITIAL = "initial"
"""As a kind of state: all weights, the frozen ones too."""


class Inspect(Struct, tag=True):
    times: bool


class RankResources(Struct):
    """The answer to a `Inspect`."""

    free_bytes: int
    room: MemoryBudget
    speed: float
    """In products of two numbers a second, if the survey `times`."""


class BuildShard(Struct, tag=True):
    model_config: str
    tied: bool
    frozen: list[str]
    lora: AddLora | None
    parallel_plan: ParallelPlan
    dtype: str
    optimizer: str
    weight_decay: float
    clip: float
    moments_on_disk: bool


class ShardContents(Struct):
    """The answer to a `BuildShard`."""

    pieces: list[ShardPiece]
    state_bytes: int


_Rows = list[tuple[bytes, bytes]]


class EncodedMicroBatch(Struct):
    """`MicroBatch` on the wire."""

    halves: list[_Rows]
    masks: int | None
    counts: bool
    shared: list[tuple[tuple[int, ...], _Rows]]

    @classmethod
    def of(cls, rows: MicroBatch) -> "EncodedMicroBatch":
        def coded(some: Sequence[Row]) -> _Rows:
            return [(ids.astype("<u4").tobytes(), scored.tobytes()) for ids, scored in some]

        shared = [(each.members, coded(each.rows)) for each in rows.shared]
        return cls([*map(coded, rows.halves)], rows.masks, rows.counts, shared)

    @property
    def rows(self) -> MicroBatch:
        def decoded(some: _Rows) -> list[Row]:
            return [(np.frombuffer(ids, "<u4"), np.frombuffer(scored, bool)) for ids, scored in some]

        shared = [SplitSamples(members, decoded(some)) for members, some in self.shared]
        return MicroBatch([*map(decoded, self.halves)], self.masks, self.counts, shared)


class RouterInputs(Struct):
    """What a mixture of experts needs besides its rows. With no factor, they make the order a survey."""

    hot: dict[int, list[int]]
    """By block, the experts to copy."""
    weight: float = 0.0
    totals: list[list[float]] | None = None
    """Both as `Routing.start` takes them."""
    keeps_copies: bool = False
    """For the next order, which has the same weights."""


class Compute(Struct, tag=True):
    batches: list[EncodedMicroBatch]
    factor: float | None
    move: Perturbation | None = None
    """Of the weights, for these rows alone."""
    routes: RouterInputs | None = None
    compiles: bool = False


class ComputeResult(Struct):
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


class ApplyUpdate(Struct, tag=True):
    lr: float
    scale: float
    norm: float


class Perturb(Struct, tag=True):
    moves: list[Perturbation]


class ReceiveState(Struct, tag=True):
    """The values of each piece follow."""

    kind: str


class SendState(Struct, tag=True):
    kind: str


class Shutdown(Struct, tag=True):
    result: dict[str, Any] | None = None
    error: str = ""
    exit_code: int = 1


Command = Inspect | BuildShard | Compute | ApplyUpdate | Perturb | ReceiveState | SendState | Shutdown
