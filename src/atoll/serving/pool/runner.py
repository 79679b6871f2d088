"""The runner of a pipeline in a pool. It computes the first stage, and sends each forward pass around the others."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor

from atoll.core.errors import PeerLost
from atoll.serving.lookahead import passes_in_flight
from atoll.serving.messages import EngineMessage, Lora, SetAdapter
from atoll.serving.pool.link_codec import FormatChooser, pack, unpack
from atoll.serving.pool.messages import DropSteps, PipelineAdapter, PipelineStep
from atoll.serving.runner.base import PagedRunner
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.stage import SingleRank, Stage
from atoll.serving.scheduler.sequence import ScheduledChunk

_SMOOTHING = 0.25


@dataclass
class _StepInFlight:
    chunks: list[ScheduledChunk]
    first_stage_s: float
    sent_time: float
    num_bytes: int
    is_alone: bool
    """Whether the pipeline was empty when it began. Only then is its time free of queueing."""
    result: Future[PipelineStep] = field(default_factory=Future)


class PoolRunner(PagedRunner):
    """`on_result` and `abort` may be called on any thread."""

    def __init__(
        self,
        stage: Stage,
        pipeline: int,
        num_stages: int,
        formats: FormatChooser,
        send: Callable[[EngineMessage], None],
    ) -> None:
        super().__init__(stage)
        self.depth = num_stages
        self._pipeline = pipeline
        self._formats = formats
        self._send = send
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._steps: dict[int, _StepInFlight] = {}
        """Those whose results the engine has not taken yet, oldest first."""
        self._is_aborted = False
        self._chunks: list[ScheduledChunk] = []
        """Of the forward pass that is being started."""
        self._first_stage_s = 0.0
        self._round_trip_s = 0.0

    def start(self, chunks: list[ScheduledChunk]) -> Callable[[], Tensor | None]:
        self._chunks = chunks
        return super().start(chunks)

    def set_adapter(self, adapter: int, lora: Lora | None) -> None:
        super().set_adapter(adapter, lora)
        self._send(PipelineAdapter(self._pipeline, SetAdapter(adapter, lora)))

    def has_room(self) -> bool:
        with self._lock:
            steps = list(self._steps.values())
        if any(step.result.done() for step in steps):
            return False
        return len(steps) < passes_in_flight(self._round_trip_s, self._first_stage_s)

    def drop(self, chunks: list[ScheduledChunk]) -> None:
        dropped = set(map(id, chunks))
        with self._lock:
            numbers = [number for number, step in self._steps.items() if id(step.chunks[0]) in dropped]
            for number in numbers:
                del self._steps[number]
        self._send(DropSteps(self._pipeline, numbers))

    def on_result(self, result: PipelineStep) -> None:
        with self._lock:
            step = self._steps.get(result.step)
            if step and not step.result.done():
                if step.is_alone:
                    self._record_times(step, result)
                step.result.set_result(result)

    def abort(self) -> None:
        """The engine gets `PeerLost` from its next wait for a result."""
        with self._lock:
            self._is_aborted = True
            for step in self._steps.values():
                if not step.result.done():
                    step.result.set_exception(PeerLost("The pipeline has stopped."))

    def _blocks(self, spans: list[SequenceSpan], hidden: Tensor) -> Callable[[], Tensor]:
        chunks = self._chunks
        began = time.perf_counter()
        output = self.stage.run(spans, hidden, SingleRank())[0].cpu()
        first_stage_s = time.perf_counter() - began
        with self._lock:
            activation_format = self._formats.choose(output.numel(), first_stage_s, _has_prefill(chunks))
        payload = pack(output, activation_format)

        number = next(self._numbers)
        with self._lock:
            if self._is_aborted:
                raise PeerLost("The pipeline has stopped.")
            step = _StepInFlight(chunks, first_stage_s, time.perf_counter(), len(payload), not self._steps)
            self._steps[number] = step
        rows = _logit_rows(chunks)
        num_tokens, width = output.shape
        self._send(PipelineStep(self._pipeline, number, spans, rows, activation_format, (num_tokens, width), payload))

        def wait_for_output() -> Tensor:
            returned = unpack(step.result.result())
            with self._lock:
                del self._steps[number]
            whole = returned.new_zeros(1, num_tokens, returned.shape[1])
            whole[0, rows] = returned
            return whole.to(self.stage.cache.device)

        return wait_for_output

    def _record_times(self, step: _StepInFlight, result: PipelineStep) -> None:
        round_trip_s = time.perf_counter() - step.sent_time
        self._formats.record_transfer(
            (self.depth - 1) * step.num_bytes + len(result.payload), round_trip_s - result.stage_s
        )
        if not _has_prefill(step.chunks):
            weight = _SMOOTHING if self._first_stage_s else 1.0
            self._first_stage_s += weight * (step.first_stage_s - self._first_stage_s)
            self._round_trip_s += weight * (round_trip_s - self._round_trip_s)


def _has_prefill(chunks: list[ScheduledChunk]) -> bool:
    return any(len(chunk.tokens) > 1 or not chunk.sequence.num_output for chunk in chunks)


def _logit_rows(chunks: list[ScheduledChunk]) -> list[int]:
    rows: list[int] = []
    stop = 0
    for chunk in chunks:
        stop += len(chunk.tokens) + len(chunk.draft_tokens)
        rows += range(stop - chunk.num_logits - len(chunk.draft_tokens), stop)
    return rows
