"""One machine of a pool, be it the server's or a joiner's. It loads the stage that it is given, and runs it."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from atoll.config.pool import PoolCodec
from atoll.core import mapped
from atoll.core.device import synchronize
from atoll.core.errors import PeerLost, describe_failure
from atoll.net.waiting import start
from atoll.serving.engine import Engine
from atoll.serving.messages import EngineMessage
from atoll.serving.pool.link_codec import FormatChooser, pack, unpack
from atoll.serving.pool.messages import (
    DropSteps,
    EngineStarted,
    FetchStage,
    FromEngine,
    LoadStage,
    PipelineAdapter,
    PipelineStep,
    StageFailed,
    StageFetched,
    StageLoaded,
    StagePlace,
    StartPipeline,
    StopPipeline,
    ToEngine,
)
from atoll.serving.pool.runner import PoolRunner
from atoll.serving.pool.weights import BlockWeightSource
from atoll.serving.replica import ServingReplica
from atoll.serving.runner.stage import SingleRank

_POLL_S = 0.25


class PoolMember:
    """One thread calls `run`, which does all the computing. Any thread may call `deliver` and `stop`."""

    def __init__(
        self,
        replica: ServingReplica,
        weights: BlockWeightSource,
        codec: PoolCodec,
        send: Callable[[EngineMessage], None],
    ) -> None:
        self._replica = replica
        self._weights = weights
        self._codec = codec
        self._send = send
        self._inbox: queue.SimpleQueue[tuple[Any, float]] = queue.SimpleQueue()
        """Messages for the computing thread, each with the time of its arrival."""
        self._lock = threading.Lock()
        self._pipeline: int | None = None
        """The one that this machine belongs to. It changes at once, so that what is left in the inbox is skipped."""
        self._fetching: int | None = None
        self._dropped_steps: set[int] = set()
        self._engine: Engine | None = None
        self._runner: PoolRunner | None = None
        self._place = StagePlace([0], 0)
        self._opened: Mapping[str, Tensor] = {}
        self._is_stopped = False
        self._failure: BaseException | None = None

    def deliver(self, message: Any) -> None:
        """It does not block."""
        with self._lock:
            match message:
                case FetchStage():
                    self._fetching = message.pipeline
                    start(lambda: self._fetch(message))
                case LoadStage():
                    self._leave_pipeline()
                    self._pipeline = message.pipeline
                    self._inbox.put((message, 0.0))
                case StopPipeline() if message.pipeline == self._fetching != self._pipeline:
                    self._fetching = None
                case _ if getattr(message, "pipeline", 0) != self._pipeline:
                    pass
                case StopPipeline():
                    self._leave_pipeline()
                case ToEngine() if self._engine:
                    self._engine.send(*message.commands)
                case PipelineStep() if self._runner:
                    self._runner.on_result(message)
                case PipelineAdapter() if self._runner:
                    pass  # It has been around.
                case DropSteps():
                    self._dropped_steps.update(message.steps)
                case _:
                    self._inbox.put((message, time.perf_counter()))

    def stop(self, failure: BaseException | None = None) -> None:
        """`run` returns, or raises the `failure`."""
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._failure = failure
            self._fetching = None
            self._leave_pipeline()
        self._inbox.put((None, 0.0))

    @torch.no_grad()
    def run(self) -> None:
        while not self._is_stopped:
            try:
                message, arrival_time = self._inbox.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if message is not None and message.pipeline == self._pipeline:
                self._handle(message, arrival_time)
        if self._failure:
            raise self._failure

    def _leave_pipeline(self) -> None:
        self._pipeline = None
        self._dropped_steps = set()
        if self._runner:
            self._runner.abort()
        if self._engine:
            self._engine.stop()
        self._engine = None
        self._runner = None

    def _fetch(self, command: FetchStage) -> None:
        def is_wanted() -> bool:
            return self._fetching == command.pipeline

        try:
            self._weights.fetch(command.place, is_wanted)
        except Exception as error:
            self.stop(error)
        if is_wanted():
            self._send(StageFetched(command.pipeline))

    def _load(self, command: LoadStage) -> None:
        replica = self._replica
        assert replica.plan
        place = command.place
        if not replica.stage or replica.stage.loaded.blocks != place.blocks:
            replica.unload_stage()
            for tensor in self._opened.values():
                mapped.release(tensor)  # Quantized weights are used where they lie, in the mapped file.
            self._opened = self._weights.open(place)
            replica.load_pool_stage(replace(replica.plan, stages=place.sizes), place.rank, self._opened)
        self._place = place
        self._send(StageLoaded(command.pipeline, replica.max_kv_blocks()))

    @contextmanager
    def _reporting_failure(self, pipeline: int) -> Iterator[None]:
        """After a failed forward pass the server starts the pipeline afresh, unless it has stopped that itself."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, PeerLost) else f"{describe_failure(error)}."
            self._send(StageFailed(pipeline, reason))
            synchronize(self._replica.device)  # After an illegal access this raises, and the machine leaves the pool.

    def _handle(self, message: Any, arrival_time: float) -> None:
        if isinstance(message, LoadStage):
            self._load(message)
            return
        stage = self._replica.stage
        assert stage
        match message:
            case StartPipeline() if self._place.rank == 0:
                self._run_engine(message)
            case StartPipeline():
                stage.open(message.num_blocks)
            case PipelineAdapter():
                stage.loaded.adapters.set(message.command.id, message.command.lora)
                self._send(message)
            case PipelineStep() if message.step in self._dropped_steps:
                pass
            case PipelineStep():
                with self._lock:
                    self._dropped_steps = {step for step in self._dropped_steps if step > message.step}
                with self._reporting_failure(message.pipeline):
                    hidden = stage.run(message.spans, unpack(message)[None].to(stage.cache.device), SingleRank())
                    self._pass_on(message, hidden[0], arrival_time)

    def _pass_on(self, step: PipelineStep, hidden: Tensor, arrival_time: float) -> None:
        if self._place.rank == len(self._place.sizes) - 1:
            hidden = hidden[step.logit_rows]
        payload = pack(hidden, step.format)
        stage_s = step.stage_s + time.perf_counter() - arrival_time
        self._send(msgspec.structs.replace(step, size=tuple(hidden.shape), payload=payload, stage_s=stage_s))

    def _run_engine(self, command: StartPipeline) -> None:
        """Returns once the pipeline has stopped."""
        replica = self._replica
        assert replica.stage
        pipeline = command.pipeline
        num_stages = len(self._place.sizes)
        runner = None
        if num_stages > 1:
            formats = FormatChooser(self._codec, command.link)
            runner = PoolRunner(replica.stage, pipeline, num_stages, formats, self._send)
        engine = replica.engine(command.num_blocks, runner, pipeline=runner)
        with self._lock:
            if self._pipeline != pipeline:
                return
            self._engine = engine
            self._runner = runner
        self._send(EngineStarted(pipeline, engine.context))
        with self._reporting_failure(pipeline):
            engine.run(lambda report: self._send(FromEngine(pipeline, report)))
