"""The commands that rank 0 of a sharded island sends to the other ranks, and their replies."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from msgspec import Struct, field

from atoll.config.parts import PartSpec
from atoll.models.packing import MaskedSample
from atoll.models.token_loss import TokenTotals
from atoll.models.transforms import AddLora
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.pipeline.micro_batch import MicroBatch
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.shard_index import ShardSlice
from atoll.training.executors.perturbation import Perturbation
from atoll.training.executors.pooled.base import PassKind
from atoll.training.memory.sizing import MemoryBudget

INITIAL = "initial"
"""The kind of state that is sent at the start: all weights, the frozen ones too."""


class Inspect(Struct, tag=True):
    measures_speed: bool


class RankResources(Struct):
    """The reply to `Inspect`."""

    free_bytes: int
    budget: MemoryBudget
    speed: float
    """In multiplications a second."""


class BuildShard(Struct, tag=True):
    config_json: str
    ties_embeddings: bool
    frozen_names: list[str]
    block_types: dict[str, str]
    """Of the quantized weights, by name."""
    lora: AddLora | None
    plan: ParallelPlan
    dtype: str
    optimizer_state_on_disk: bool


class ShardContents(Struct):
    """The reply to `BuildShard`."""

    slices: list[ShardSlice]
    state_bytes: int
    """Of the weights and the gradients."""
    num_trained: int
    """How many weights the rank updates."""


class EncodedArray(Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.str, array.shape, array.tobytes())

    def decode(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


EncodedSamples = list[tuple[bytes, bytes]]


class EncodedMicroBatch(Struct):
    halves: list[EncodedSamples]
    dropout_key: int | None
    split_samples: list[tuple[tuple[int, ...], EncodedSamples]]
    extras: dict[str, EncodedArray]
    is_filler: bool
    lora_dropout_seed: int | None

    @classmethod
    def of(cls, micro_batch: MicroBatch) -> Self:
        halves = [encode_samples(half) for half in micro_batch.halves]
        split_samples = [(each.ranks, encode_samples(each.samples)) for each in micro_batch.split_samples]
        extras = {name: EncodedArray.of(values) for name, values in micro_batch.extras.items()}
        return cls(
            halves, micro_batch.dropout_key, split_samples, extras, micro_batch.is_filler, micro_batch.lora_dropout_seed
        )

    def decode(self) -> MicroBatch:
        halves = [decode_samples(half) for half in self.halves]
        split_samples = [SplitSamples(ranks, decode_samples(samples)) for ranks, samples in self.split_samples]
        extras = {name: values.decode() for name, values in self.extras.items()}
        return MicroBatch(halves, self.dropout_key, split_samples, extras, self.is_filler, self.lora_dropout_seed)


def encode_samples(samples: Sequence[MaskedSample]) -> EncodedSamples:
    return [(ids.astype("<u4").tobytes(), loss_mask.tobytes()) for ids, loss_mask in samples]


def decode_samples(samples: EncodedSamples) -> list[MaskedSample]:
    return [(np.frombuffer(ids, "<u4"), np.frombuffer(loss_mask, bool)) for ids, loss_mask in samples]


class RouterInputs(Struct):
    """What a mixture of experts needs besides its samples. With no factor, only the routers' load is counted."""

    hot_experts: dict[int, list[int]]
    """By block, the experts to replicate."""
    balance_weight: float = 0.0
    totals: list[list[float]] | None = None
    """Both as `Routing.start` takes them."""
    keeps_replicas: bool = False
    """For the next command, which has the same weights."""


class Compute(Struct, tag=True):
    micro_batches: list[EncodedMicroBatch]
    objective: PartSpec
    factor: float | None
    """Of the loss. With none there is no backward pass."""
    perturbation: Perturbation | None = None
    """Of the weights, for these samples alone."""
    router_inputs: RouterInputs | None = None
    compiles: bool = False
    loss_scale: float | None = None
    """As in `GradientRequest`."""


class EncodedTokenTotals(Struct):
    num_tokens: int = 0
    metrics: dict[str, float] = {}
    logprobs: list[tuple[EncodedArray, EncodedArray]] = []
    row_metrics: dict[str, list[float]] = {}

    @classmethod
    def of(cls, totals: TokenTotals) -> Self:
        metrics = {name: total.item() for name, total in totals.metrics.items()}
        logprobs = [(EncodedArray.of(indices), EncodedArray.of(values)) for indices, values in totals.logprobs]
        row_metrics = {name: pair.tolist() for name, pair in totals.row_metrics.items()}
        return cls(totals.num_tokens, metrics, logprobs, row_metrics)

    def add_to(self, totals: TokenTotals) -> None:
        totals.num_tokens += self.num_tokens
        for name, total in self.metrics.items():
            totals.add_metric(name, torch.tensor(total))
        for name, pair in self.row_metrics.items():
            totals.add_row_metric(name, torch.tensor(pair))
        totals.logprobs += [(indices.decode(), values.decode()) for indices, values in self.logprobs]


class ComputeResult(Struct):
    """The reply to `Compute`. The loss, the squared gradient norm and the tokens add up over the ranks."""

    loss: float = 0.0
    grad_norm_squared: float = 0.0
    tokens: EncodedTokenTotals = field(default_factory=EncodedTokenTotals)
    seconds: float = 0.0
    waited_s: float = 0.0
    peak_activations: int = 0
    bytes_within_machine: int = 0
    bytes_between_machines: int = 0
    is_dropped: bool = False
    """A stop signal has ended the command early, so the rest means nothing."""


class BeginPass(Struct, tag=True):
    """A micro-batch has reached this stage of a pool."""

    number: int
    kind: PassKind
    samples: EncodedSamples
    dropout_key: int | None
    lora_dropout_seed: int | None
    in_flight: list[int]
    """The numbers of the earlier passes that are still needed."""


class PassLoss(Struct):
    objective: PartSpec
    extras: dict[str, EncodedArray]
    token_counts: list[int]
    factor: float | None


PassPart = Literal["forward", "head", "backward"]


class ContinuePass(Struct, tag=True):
    """The pass's hidden state, or its gradient, follows."""

    number: int
    part: PassPart
    shape: tuple[int, ...]
    loss: PassLoss | None
    """For the head."""


PassCommand = BeginPass | ContinuePass


class AddParams(Struct, tag=True):
    """Keep another copy of the present weights, with state for this optimizer."""

    optimizer: PartSpec
    whole_matrices: dict[str, tuple[int, ...]]
    """The shapes of the parameters that the optimizer needs as whole matrices."""
    matrix_slices: list[list[ShardSlice]]
    """For each rank, its slices of those parameters."""


class SelectParams(Struct, tag=True):
    """All later commands concern that copy."""

    index: int


class KeepStartingWeights(Struct, tag=True):
    """Write the present weights to a file."""


class UseStartingWeights(Struct, tag=True):
    """While they are in use, the gradients' memory keeps the trained weights."""

    is_on: bool


class ClearGradients(Struct, tag=True):
    pass


class ReduceGradients(Struct, tag=True):
    """Ends the passes of a step, on a stage of a pool."""


class ApplyUpdate(Struct, tag=True):
    lr: float
    scale: float
    grad_norm: float


class Perturb(Struct, tag=True):
    perturbations: list[Perturbation]


class ReceiveState(Struct, tag=True):
    """The values of each of the rank's slices follow."""

    kind: str


class SendState(Struct, tag=True):
    kind: str


class Shutdown(Struct, tag=True):
    result: dict[str, Any] | None = None
    error: str = ""
    exit_code: int = 1


StateCommand = (
    AddParams
    | SelectParams
    | KeepStartingWeights
    | UseStartingWeights
    | ClearGradients
    | ReduceGradients
    | ApplyUpdate
    | Perturb
)
"""These change a rank's weights or gradients, and get no reply."""
Command = Inspect | BuildShard | Compute | PassCommand | StateCommand | ReceiveState | SendState | Shutdown
