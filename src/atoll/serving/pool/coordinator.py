"""The server's view of a pool: it splits the model whenever a machine comes or goes, and starts the pipelines.

A change has two phases. First the machines download the weights of their new stages, while the old pipelines go on
serving. Then the old pipelines stop, the machines load, and the router hands the waiting requests to the new engines.
"""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from atoll.serving.messages import EngineMessage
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
from atoll.serving.pool.split import ServingMachine, Split, Splitter, pipeline_link
from atoll.serving.pool.weights import describe_blocks
from atoll.serving.router import RoutedReplica, Router

Send = Callable[[EngineMessage], None]
"""It must neither block nor call the coordinator."""


@dataclass(frozen=True)
class _Member:
    machine: ServingMachine
    name: str
    send: Send


@dataclass
class _Pipeline:
    number: int
    split: Split
    fetched: set[int] = field(default_factory=set)
    is_launched: bool = False
    """Whether its machines have been told to load."""
    max_blocks: dict[int, int] = field(default_factory=dict)
    """By machine, once that has loaded."""
    replica: RoutedReplica | None = None

    def place_of(self, machine_id: int) -> StagePlace:
        return StagePlace(list(self.split.sizes), self.split.machines.index(machine_id))


class PoolCoordinator:
    """Any thread may call it."""

    def __init__(self, splitter: Splitter, router: Router, wanted_blocks: int, say: Callable[[str], None]) -> None:
        """`wanted_blocks` is the most that a KV cache gets."""
        self._splitter = splitter
        self._router = router
        self._wanted_blocks = wanted_blocks
        self._say = say
        self._lock = threading.Lock()
        self._members: dict[int, _Member] = {}
        self._numbers = itertools.count(1)
        self._pipelines: dict[int, _Pipeline] = {}
        self._splits: list[Split] = []
        """Those that the machines present should form."""
        self._is_closed = False

    def add_machine(self, machine: ServingMachine, name: str, send: Send) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._members[machine.id] = _Member(machine, name, send)
            self._split_again()
            if self._pipelines and not any(machine.id in split.machines for split in self._splits):
                self._say(f"The pool is no faster with a stage on {name}, or that has no room for one. It is a spare.")

    def remove_machine(self, machine_id: int, reason: str) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._say(reason)
            del self._members[machine_id]
            self._router.expect_replica()
            for pipeline in list(self._pipelines.values()):
                if machine_id in pipeline.split.machines:
                    self._stop(pipeline, reason)
            self._split_again()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def on_message(self, machine_id: int, message: Any) -> None:
        with self._lock:
            pipeline = self._pipelines.get(getattr(message, "pipeline", 0))
            if pipeline and machine_id in pipeline.split.machines and not self._is_closed:
                self._handle(pipeline, machine_id, message)

    def _handle(self, pipeline: _Pipeline, machine_id: int, message: Any) -> None:
        machines = pipeline.split.machines
        match message:
            case PipelineStep() | PipelineAdapter():
                following = machines[(machines.index(machine_id) + 1) % len(machines)]
                self._members[following].send(message)
            case DropSteps():
                for later in machines[1:]:
                    self._members[later].send(message)
            case FromEngine() if pipeline.replica:
                self._router.on_report(pipeline.replica, message.report)
            case StageFetched():
                pipeline.fetched.add(machine_id)
                self._launch_fetched()
            case StageLoaded():
                pipeline.max_blocks[machine_id] = message.max_blocks
                if len(pipeline.max_blocks) == len(machines):
                    self._start(pipeline)
            case EngineStarted() if not pipeline.replica:
                self._add_replica(pipeline, message.context)
            case StageFailed():
                reason = f"The stage on {self._members[machine_id].name} has failed. {message.reason}"
                self._say(reason)
                self._router.expect_replica()
                self._stop(pipeline, reason)
                self._split_again()

    def _split_again(self) -> None:
        machines = [member.machine for member in self._members.values()]
        splits = self._splitter.split(machines, self._splits)
        for pipeline in list(self._pipelines.values()):
            if pipeline.split not in splits and not pipeline.is_launched:
                self._stop(pipeline)
        if not splits:
            reason = self._describe_wait(machines)
            self._say(reason)
            self._router.expect_no_replica(reason)
            return

        self._splits = splits
        self._router.expect_replica()
        existing = [pipeline.split for pipeline in self._pipelines.values()]
        for split in splits:
            if split not in existing:
                pipeline = _Pipeline(next(self._numbers), split)
                self._pipelines[pipeline.number] = pipeline
                self._say(f"Splitting the model: {self._describe(pipeline)}.")
                for machine_id in split.machines:
                    self._members[machine_id].send(FetchStage(pipeline.number, pipeline.place_of(machine_id)))
        self._launch_fetched()

    def _launch_fetched(self) -> None:
        for pipeline in list(self._pipelines.values()):
            machines = set(pipeline.split.machines)
            if pipeline.is_launched or pipeline.fetched != machines:
                continue
            for other in list(self._pipelines.values()):
                if other.is_launched and not machines.isdisjoint(other.split.machines):
                    self._stop(other)
            pipeline.is_launched = True
            for machine_id in pipeline.split.machines:
                self._members[machine_id].send(LoadStage(pipeline.number, pipeline.place_of(machine_id)))

    def _start(self, pipeline: _Pipeline) -> None:
        members = [self._members[machine_id] for machine_id in pipeline.split.machines]
        num_blocks = min(self._wanted_blocks, *pipeline.max_blocks.values())
        command = StartPipeline(pipeline.number, num_blocks, pipeline_link([member.machine for member in members]))
        for member in members:
            member.send(command)

    def _add_replica(self, pipeline: _Pipeline, context: int) -> None:
        first = self._members[pipeline.split.machines[0]]
        pipeline.replica = RoutedReplica(lambda *commands: first.send(ToEngine(pipeline.number, [*commands])), context)
        self._router.add_replica(pipeline.replica)
        num_stages = len(pipeline.split.machines)
        stages = "1 stage" if num_stages == 1 else f"{num_stages} stages"
        self._say(f"A pipeline of {stages} is ready, with a context of {context:,} tokens.")

    def _stop(self, pipeline: _Pipeline, failure: str | None = None) -> None:
        del self._pipelines[pipeline.number]
        for machine_id in pipeline.split.machines:
            if member := self._members.get(machine_id):
                member.send(StopPipeline(pipeline.number))
        if pipeline.replica:
            self._router.withdraw_replica(pipeline.replica, failure)

    def _describe(self, pipeline: _Pipeline) -> str:
        return "; ".join(
            f"{describe_blocks(pipeline.place_of(machine_id).blocks)} on {self._members[machine_id].name}"
            for machine_id in pipeline.split.machines
        )

    def _describe_wait(self, machines: list[ServingMachine]) -> str:
        needed_mb = math.ceil(self._splitter.needed_bytes / 1e6)
        missing_mb = math.ceil(self._splitter.missing_bytes(machines) / 1e6)
        present = "this machine lacks" if len(machines) == 1 else f"the {len(machines)} machines present lack"
        return (
            f"Waiting for machines to --join: the model and its KV cache take {needed_mb:,} MB, "
            f"and {present} room for {missing_mb:,} MB of that."
        )
