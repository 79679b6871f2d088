"""The commands that rank 0 of a sharded island sends to the other ranks, and their replies."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct, field

from atoll.config.parts import PartSpec
from atoll.models.packing import Row
from atoll.models.token_loss import TokenTotals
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
    """Whether the rank also times a matmul."""


class RankResources(Struct):
    """The reply to `Inspect`."""

    free_bytes: int
    room: MemoryBudget
    speed: float
    """In multiplications a second."""


class BuildShard(Struct, tag=True):
    model_config: str
    tied: bool
    frozen: list[str]
    lora: AddLora | None
    parallel_plan: ParallelPlan
    dtype: str
    optimizer_state_on_disk: bool


class ShardContents(Struct):
    """The reply to `BuildShard`."""

    pieces: list[ShardPiece]
    state_bytes: int
    """Of the weights and the gradients."""
    num_trained: int
    """How many weights the rank updates."""


class EncodedArray(Struct, array_like=True):
    dtype: str
    data: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.str, array.tobytes())

    def decode(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype)


_EncodedSamples = list[tuple[bytes, bytes]]


class EncodedMicroBatch(Struct):
    halves: list[_EncodedSamples]
    masks: int | None
    counts: bool
    shared: list[tuple[tuple[int, ...], _EncodedSamples]]
    extras: dict[str, EncodedArray]

    @classmethod
    def of(cls, micro_batch: MicroBatch) -> Self:
        halves = [_encode(half) for half in micro_batch.halves]
        shared = [(each.members, _encode(each.rows)) for each in micro_batch.shared]
        extras = {name: EncodedArray.of(values) for name, values in micro_batch.extras.items()}
        return cls(halves, micro_batch.masks, micro_batch.counts, shared, extras)

    def decode(self) -> MicroBatch:
        halves = [_decode(half) for half in self.halves]
        shared = [SplitSamples(members, _decode(samples)) for members, samples in self.shared]
        extras = {name: values.decode() for name, values in self.extras.items()}
        return MicroBatch(halves, self.masks, self.counts, shared, extras)


def _encode(samples: Sequence[Row]) -> _EncodedSamples:
    return [(ids.astype("<u4").tobytes(), loss_mask.tobytes()) for ids, loss_mask in samples]


def _decode(samples: _EncodedSamples) -> list[Row]:
    return [(np.frombuffer(ids, "<u4"), np.frombuffer(loss_mask, bool)) for ids, loss_mask in samples]


class RouterInputs(Struct):
    """What a mixture of experts needs besides its samples. With no factor, only the routers' load is counted."""

    hot: dict[int, list[int]]
    """By block, the experts to copy."""
    weight: float = 0.0
    totals: list[list[float]] | None = None
    """Both as `Routing.start` takes them."""
    keeps_copies: bool = False
    """For the next command, which has the same weights."""


class Compute(Struct, tag=True):
    micro_batches: list[EncodedMicroBatch]
    objective: PartSpec
    factor: float | None
    """Of the loss. With none there is no backward pass."""
    perturbation: Perturbation | None = None
    """Of the weights, for these samples alone."""
    routes: RouterInputs | None = None
    compiles: bool = False


class EncodedTokenTotals(Struct):
    num_tokens: int = 0
    metrics: dict[str, float] = {}
    logprobs: list[tuple[EncodedArray, EncodedArray]] = []

    @classmethod
    def of(cls, totals: TokenTotals) -> Self:
        metrics = {name: total.item() for name, total in totals.metrics.items()}
        logprobs = [(EncodedArray.of(indices), EncodedArray.of(values)) for indices, values in totals.logprobs]
        return cls(totals.num_tokens, metrics, logprobs)

    def add_to(self, totals: TokenTotals) -> None:
        totals.num_tokens += self.num_tokens
        for name, total in self.metrics.items():
            totals.add_metric(name, torch.tensor(total))
        totals.logprobs += [(indices.decode(), values.decode()) for indices, values in self.logprobs]


class ComputeResult(Struct):
    """The reply to `Compute`. The loss, the gradient's squares and the tokens add up over the ranks."""

    loss: float = 0.0
    squares: float = 0.0
    tokens: EncodedTokenTotals = field(default_factory=EncodedTokenTotals)
    seconds: float = 0.0
    waited_s: float = 0.0
    peak: int = 0
    bytes_within: int = 0
    bytes_between: int = 0
    is_dropped: bool = False
    """A stop signal has ended the command early, so the rest means nothing."""


class AddParams(Struct, tag=True):
    """Keep another copy of the present weights, with state for this optimizer."""

    optimizer: PartSpec


class SelectParams(Struct, tag=True):
    """All later commands concern that copy."""

    index: int


class ClearGradients(Struct, tag=True):
    pass


class ApplyUpdate(Struct, tag=True):
    lr: float
    scale: float
    norm: float


class Perturb(Struct, tag=True):
    perturbations: list[Perturbation]


class ReceiveState(Struct, tag=True):
    """The values of each piece follow."""

    kind: str


class SendState(Struct, tag=True):
    kind: str


class Shutdown(Struct, tag=True):
    result: dict[str, Any] | None = None
    error: str = ""
    exit_code: int = 1


StateCommand = AddParams | SelectParams | ClearGradients | ApplyUpdate | Perturb
"""These change a rank's weights or gradients, and get no reply."""
Command = Inspect | BuildShard | Compute | StateCommand | ReceiveState | SendState | Shutdown
