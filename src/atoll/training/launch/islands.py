"""`--islands`: each island is a child process, which is restarted if it crashes.

This process only supervises, so that no island is special. `island_process.py` is the children's program.
"""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from atoll.config.train import TrainConfig
from atoll.core import python_objects
from atoll.core.errors import AtollError, Stopped, UserError
from atoll.runtime.oom import FOR_MEMORY, require_memory_for
from atoll.runtime.parent_pipe import Message, decode_error
from atoll.runtime.restarts import MAX_RESTARTS, CrashHistory
from atoll.runtime.supervisor import ChildExit, ChildMessage, Supervisor
from atoll.training.callbacks import Callbacks
from atoll.training.launch.launcher import Launcher
from atoll.training.result import TrainResult

_ISLAND_MODULE = "atoll.training.launch.island_process"
_STOP_TIMEOUT_S = 120.0
"""How long the islands have to save after a stop signal."""
_FINISH_TIMEOUT_S = 3.0
"""How long the other islands have to exit once the first has the result."""


@dataclass(frozen=True)
class IslandProgram:
    """What each island runs: `run_island(options, launcher)` of `module`. The first island's gives the result."""

    module: str
    options: dict[str, Any]
    count_flag: str
    """The flag that says how many islands there are, for messages."""


def launch(config: TrainConfig, callbacks: Callbacks) -> TrainResult:
    program = IslandProgram("atoll.training.run", asdict(config), "--islands")
    return TrainResult(**launch_program(config, program, callbacks))


def launch_program(config: TrainConfig, program: IslandProgram, callbacks: Callbacks) -> dict[str, Any]:
    require_memory_for(config.islands, f"{program.count_flag} {config.islands}")
    return _LocalRun(config, program, callbacks).run()


@dataclass
class _Island:
    next_start: float = 0.0
    """When to start it if it is not running. Infinity means never."""
    training_since: float = math.inf
    crashes: CrashHistory = field(default_factory=CrashHistory)


class _LocalRun:
    """Island 0 prepares the run, keeps its log and writes its result, so the command cannot go on without it."""

    def __init__(self, config: TrainConfig, program: IslandProgram, callbacks: Callbacks) -> None:
        self._program = program
        self._objects = python_objects.for_child()
        self._launcher = Launcher(callbacks)
        # Ctrl-C must reach this process alone, which stops all islands at the same step.
        self._supervisor = Supervisor[int](new_session=True, frozen_timeout_s=10 * config.failure_timeout)
        self._islands = [_Island() for _ in range(config.islands)]
        self._first_reported: Message = {}
        """What island 0 has reported since its last start."""
        self._run_description: Message | None = None
        """What island 0 has prepared for the others."""
        self._unlogged_events: list[Message] = []
        self._has_trained = False

    def run(self) -> dict[str, Any]:
        stop = self._launcher.stop
        try:
            with stop.listening():
                while "result" not in self._first_reported and stop.signal is None:
                    self._supervise()
                if "result" in self._first_reported:
                    self._shut_down({"dismissed": True}, _FINISH_TIMEOUT_S)
                else:
                    self._shut_down({"stop": stop.signal}, _STOP_TIMEOUT_S)
        finally:
            self._supervisor.close()
        if "result" in self._first_reported:
            return self._first_reported["result"]
        error = decode_error(self._first_reported)
        raise error or Stopped("Stopped. Run the same command to resume.", stop.signal or 0)

    def _supervise(self) -> None:
        supervisor = self._supervisor
        for index, island in enumerate(self._islands):
            if index not in supervisor.running and island.next_start <= time.monotonic():
                self._start(index)
        if child_exit := self._poll():
            self._handle_exit(child_exit)
        # Until it has an address, the first island has no log, and would lose the events if it crashed.
        while self._unlogged_events and "address" in supervisor.reported(0):
            supervisor.send(0, {"event": self._unlogged_events.pop(0)})

    def _start(self, index: int) -> None:
        supervisor = self._supervisor
        self._islands[index].training_since = math.inf
        if index == 0:
            self._first_reported = {}
        start_message = {
            "module": self._program.module,
            "options": self._program.options,
            "objects": self._objects,
            "index": index,
            "calls_back": index == 0 and self._launcher.callbacks.are_given,
            "restarted": self._has_trained,
            "machine": self._launcher.machine,
            "secret": self._launcher.secret,
        }
        supervisor.start(index, _ISLAND_MODULE, start_message)
        if self._run_description:
            supervisor.send(index, {"run_description": self._run_description})
        for other in supervisor.running:
            if address := supervisor.reported(other).get("address"):
                supervisor.send(index, {"address": address})

    def _poll(self) -> ChildExit[int] | None:
        """Handle the next event if it is a message, and return it if it is an exit."""
        event = self._supervisor.poll()
        if isinstance(event, ChildMessage):
            self._handle_message(event.key, event.message)
            return None
        return event

    def _handle_message(self, index: int, message: Message) -> None:
        if index == 0:
            self._first_reported |= message
        if "metrics" in message:
            # A reply to abort stops this process too, which then stops the other islands.
            self._supervisor.send(index, {"callback_reply": self._launcher.on_metrics(message["metrics"])})
        if "training" in message:
            self._has_trained = True
            island = self._islands[index]
            island.training_since = min(island.training_since, time.monotonic())
        if "run_description" in message:
            self._run_description = message["run_description"]
        if "run_description" in message or "address" in message:
            for other in self._supervisor.running:
                if other != index:
                    self._supervisor.send(other, message)

    def _handle_exit(self, child_exit: ChildExit[int]) -> None:
        """End the command, go on without the island, or schedule its restart."""
        index = child_exit.key
        island = self._islands[index]
        island.next_start = math.inf
        if child_exit.status == 0:
            return
        is_required = index == 0 or not self._has_trained
        error = child_exit.error
        if error and is_required and not isinstance(error, Stopped):
            raise error

        message = _describe_crash(child_exit)
        is_oom_kill = FOR_MEMORY in message  # Of the island's rank 0, or of another rank that it reported.
        crashes = island.crashes
        crashes.record(time.monotonic() - island.training_since, is_oom_kill)
        # Once training has begun, a single kill may be another program's doing.
        if is_oom_kill and (not self._has_trained or crashes.num_oom_kills > 1):
            option = f"{self._program.count_flag} {len(self._islands)}"
            advice = f"{option} does not fit. Start fewer islands, or allow more memory."
            if is_required:
                raise UserError(f"{message} {advice}")
            self._log("warning", f"{message} The run goes on without it: {advice}")
            return
        # An island that the run can do without is restarted forever, but ever more rarely.
        if crashes.is_over_limit and is_required:
            raise AtollError(f"{message} It has been started again {MAX_RESTARTS} times in vain.")
        delay_s = crashes.restart_delay_s
        island.next_start = time.monotonic() + delay_s
        message += f" Starting it again in {delay_s:g} s."
        self._log("restart", message, island=index, status=child_exit.status, wait_s=delay_s)

    def _log(self, kind: str, message: str, **details: object) -> None:
        self._unlogged_events.append({"kind": kind, "message": message, **details})

    def _shut_down(self, request: Message, timeout_s: float) -> None:
        supervisor = self._supervisor
        for index in supervisor.running:
            supervisor.send(index, request)
        deadline = time.monotonic() + timeout_s
        # The first island has no deadline: it may be writing the checkpoint.
        while 0 in supervisor.running or (supervisor.running and time.monotonic() < deadline):
            self._poll()


def _describe_crash(child_exit: ChildExit[int]) -> str:
    cause = child_exit.reported.get("error", "")
    if child_exit.frozen_s is not None:
        cause = f"It had been frozen for {child_exit.frozen_s:.0f} s."
    return f"Local island {child_exit.key} {child_exit.description}. {cause}".strip()
