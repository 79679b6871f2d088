"""The messages between a pool's server and its machines. A change here raises the handshake's `VERSION`.

Every pipeline has a new number, and its messages carry that, so none counts for a later pipeline.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from atoll.codecs.activations import ActivationFormat
from atoll.config.pool import PoolCodec
from atoll.serving.messages import Cancel, EngineMessage, EngineReport, Request, SetAdapter
from atoll.serving.runner.batch import SequenceSpan

_Count = Annotated[int, Meta(ge=0)]
_Rate = Annotated[float, Meta(gt=0, lt=1e30)]


class PoolOffer(Struct, frozen=True):
    """What a joiner learns of the pool, beside the server's options."""

    codec: PoolCodec
    weights_key: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    """A hash that names the model's weights."""
    weight_files: list[str]
    """Those of the offered files that a joiner does not download."""
    stored_dtype: str | None
    """The type of the blocks' matrices in the files, or None if they are quantized."""
    num_block_weights: _Count


class MeasuredLink(Struct, frozen=True):
    round_trip_s: float
    bytes_per_s: float


class MachineReport(EngineMessage, frozen=True):
    """A machine's first message."""

    memory_bytes: int
    """What it has for weights, activations and the KV cache."""
    bytes_per_weight: _Rate
    """What its kernels take for each weight of a matrix. Only the ratio between machines counts."""
    weights_per_s: _Rate
    """Its speed in a decode step's matmuls."""


class Echo(EngineMessage, frozen=True):
    """A joiner sends it back, so that the server can time the link."""

    payload: bytes


class StagePlace(Struct, frozen=True):
    sizes: list[_Count]
    """The number of blocks in each stage of the pipeline."""
    rank: _Count

    @property
    def blocks(self) -> range:
        start = sum(self.sizes[: self.rank])
        return range(start, start + self.sizes[self.rank])


class FetchStage(EngineMessage, frozen=True):
    """Download this stage's weights, while any present stage goes on running."""

    pipeline: int
    place: StagePlace


class StageFetched(EngineMessage, frozen=True):
    pipeline: int


class LoadStage(EngineMessage, frozen=True):
    pipeline: int
    place: StagePlace


class StageLoaded(EngineMessage, frozen=True):
    pipeline: int
    max_blocks: _Count
    """How many blocks of KV cache the stage has room for."""


class StartPipeline(EngineMessage, frozen=True):
    pipeline: int
    num_blocks: _Count
    link: MeasuredLink
    """The latency of all hops around the pipeline, and the bandwidth of the slowest."""


class EngineStarted(EngineMessage, frozen=True):
    pipeline: int
    context: _Count


class StopPipeline(EngineMessage, frozen=True):
    """The machine keeps its weights loaded, in case it gets the same blocks again."""

    pipeline: int


class StageFailed(EngineMessage, frozen=True):
    pipeline: int
    reason: str


class ToEngine(EngineMessage, frozen=True):
    pipeline: int
    commands: list[Request | Cancel | SetAdapter]


class FromEngine(EngineMessage, frozen=True):
    pipeline: int
    report: EngineReport


class PipelineStep(EngineMessage, frozen=True):
    """One forward pass on its way around the pipeline. The server hands it from each stage to the next."""

    pipeline: int
    step: int
    spans: list[SequenceSpan]
    logit_rows: list[_Count]
    """The tokens that need logits. The last stage returns only their hidden states."""
    format: ActivationFormat
    size: tuple[_Count, _Count]
    payload: bytes
    """The hidden states, of `size` tokens by channels."""
    stage_s: float = 0.0
    """The time that it has spent on the later stages' machines."""


class PipelineAdapter(EngineMessage, frozen=True):
    """It goes around like a step, so that every stage changes its adapters between the same two steps."""

    pipeline: int
    command: SetAdapter


class DropSteps(EngineMessage, frozen=True):
    """These steps hold only rejected draft tokens. It overtakes them, and the stages skip them."""

    pipeline: int
    steps: list[int]


_SETUP = MachineReport | Echo | FetchStage | StageFetched | LoadStage | StageLoaded | StartPipeline | EngineStarted
_RUNNING = StopPipeline | StageFailed | ToEngine | FromEngine | PipelineStep | PipelineAdapter | DropSteps
DECODER = msgspec.msgpack.Decoder(_SETUP | _RUNNING)
