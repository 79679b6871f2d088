"""`--islands`: each island is a child process, which is started again if it crashes.

This process only watches, so that no island is special. A child lives for as long as its pipe from here is open.
"""

import dataclasses
import json
import math
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from atoll.config.train import TrainConfig
from atoll.core.errors import AtollError, Stopped, UserError
from atoll.core.oom import FOR_MEMORY, OomKills, require_memory_for
from atoll.training.launch.launcher import Launcher
from atoll.training.result import TrainResult

FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 60.0
MAX_CRASHES = 5
"""In a row, with no minute of training in between."""
_HEALTHY_S = 60.0
_POLL_S = 0.1
_LAST_SAVE_S = 120.0
_DISMISSAL_S = 3.0


@dataclasses.dataclass
class _Child:
    index: int
    process: "subprocess.Popen[bytes] | None" = None
    start_at: float = 0.0
    num_crashes: int = 0
    num_oom_kills: int = 0
    """Among those crashes."""
    training_since: float = math.inf
    frozen_s: float = 0.0
    said: dict[str, Any] = dataclasses.field(default_factory=dict)

    def tell(self, **order: Any) -> None:
        if self.process and self.process.stdin:
            with suppress(BrokenPipeError):  # Its end is noticed on the other pipe.
                self.process.stdin.write(json.dumps(order).encode() + b"\n")


@dataclasses.dataclass(frozen=True)
class IslandProgram:
    """What each island runs: `run_island(options, launcher)` of `module`. The first island's gives the result."""

    module: str
    options: dict[str, Any]
    count_flag: str
    """The flag that says how many islands there are, for messages."""


def launch(config: TrainConfig) -> TrainResult:
    program = IslandProgram("atoll.training.run", dataclasses.asdict(config), "--islands")
    return TrainResult(**launch_program(config, program))


def launch_program(config: TrainConfig, program: IslandProgram) -> dict[str, Any]:
    require_memory_for(config.islands, f"{program.count_flag} {config.islands}")
    return _Launch(config, program).run()


class _Launch:
    def __init__(self, config: TrainConfig, program: IslandProgram) -> None:
        self._config = config
        self._program = program
        self._own = Launcher()
        self._children = [_Child(index) for index in range(config.islands)]
        self._reports: queue.Queue[tuple[_Child, dict[str, Any] | None]] = queue.Queue()
        self._first: dict[str, Any] | None = None
        self._events: list[dict[str, Any]] = []
        self._begun = False
        self._oom_kills = OomKills()

    def run(self) -> dict[str, Any]:
        first = self._children[0]
        stop = self._own.stop
        try:
            with stop.listening():
                while "result" not in first.said:
                    if stop.signal is not None:
                        self._wind_down(_LAST_SAVE_S, stop=stop.signal)
                        break
                    self._watch()
                else:
                    self._wind_down(_DISMISSAL_S, dismissed=True)
        finally:
            for child in self._children:
                if child.process:
                    child.process.kill()
                    _reap(child.process)
        if "result" not in first.said:
            raise _error(first) or Stopped("Stopped. Run the same command to resume.", stop.signal or 0)
        return first.said["result"]

    def _watch(self) -> None:
        for child in self._children:
            if not child.process and child.start_at <= time.monotonic():
                self._start(child)
        if ended := self._hear():
            self._mourn(*ended)
        first = self._children[0]
        # Until it has an address, the first island has no log, and would lose the events if it crashed.
        while self._events and first.process and "address" in first.said:
            first.tell(event=self._events.pop(0))

    def _start(self, child: _Child) -> None:
        # In a session of its own, so that Ctrl-C reaches this process alone, which stops all at one step.
        # -P keeps the working folder off the import path, as it is for the command itself.
        command = [sys.executable, "-P", "-m", "atoll.training.launch.island_process"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child.process = process = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)
        child.said = {}
        child.training_since = math.inf
        child.frozen_s = 0.0
        threading.Thread(target=self._read, args=(child, process), daemon=True).start()
        own = self._own
        program = {"module": self._program.module, "options": self._program.options}
        child.tell(**program, index=child.index, restarted=self._begun, machine=own.machine, secret=own.secret)
        if self._first:
            child.tell(first=self._first)
        for other in self._children:
            if other.process and "address" in other.said:
                child.tell(address=other.said["address"])

    def _read(self, child: _Child, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with process.stdout, suppress(ValueError):  # A kill may cut the last line short.
            for line in process.stdout:
                self._reports.put((child, json.loads(line)))
        self._reports.put((child, None))

    def _hear(self) -> tuple[_Child, int] | None:
        """Act on the next report. If that is a child's end, return the child and its status."""
        try:
            child, report = self._reports.get(timeout=_POLL_S)
        except queue.Empty:
            self._end_the_frozen()
            return None
        if report is None:
            assert child.process
            status = _reap(child.process)
            child.process = None
            return child, status
        child.said |= report
        self._first = report.get("first", self._first)
        if "training" in report:
            self._begun, child.training_since = True, min(child.training_since, time.monotonic())
        elif report.keys() & {"first", "address"}:
            for other in self._children:
                if other is not child:
                    other.tell(**report)
        return None

    def _end_the_frozen(self) -> None:
        """An island that is stuck ends itself, but one that has been stopped cannot."""
        for child in self._children:
            if child.process:
                frozen = psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
                child.frozen_s = (child.frozen_s + _POLL_S) * frozen
                if child.frozen_s > 10 * self._config.failure_timeout:
                    child.said["error"] = f"It had been frozen for {child.frozen_s:.0f} s."
                    child.process.kill()

    def _mourn(self, child: _Child, status: int) -> None:
        if status == 0:
            child.start_at = math.inf
            return
        error = _error(child)
        vital = child.index == 0 or not self._begun
        if error and vital and not isinstance(error, Stopped):
            raise error
        if time.monotonic() - child.training_since >= _HEALTHY_S:
            child.num_crashes = 0
            child.num_oom_kills = 0
        child.num_crashes += 1
        how = self._oom_kills.describe_exit(status)
        message = f"Local island {child.index} {how}. {child.said.get('error', '')}".strip()
        if FOR_MEMORY in message:  # Of the island's first process, or of one of its other ranks.
            child.num_oom_kills += 1
            # Once training has begun, a single kill may be another program's doing.
            if not self._begun or child.num_oom_kills > 1:
                return self._give_up_for_memory(child, message, vital)
        if child.num_crashes > MAX_CRASHES and vital:
            raise AtollError(f"{message} It has been started again {MAX_CRASHES} times in vain.")
        # One that the run can do without is tried again for ever, but ever more rarely.
        wait_s = min(FIRST_WAIT_S * 2 ** min(child.num_crashes - 1, 20), _LONGEST_WAIT_S)
        child.start_at = time.monotonic() + wait_s
        details = {"island": child.index, "status": status, "wait_s": wait_s}
        self._events.append({"kind": "restart", "message": f"{message} Starting it again in {wait_s:g} s.", **details})

    def _give_up_for_memory(self, child: _Child, message: str, vital: bool) -> None:
        asked = f"{self._program.count_flag} {self._config.islands}"
        advice = f"{asked} does not fit. Start fewer islands, or allow more memory."
        if vital:
            raise UserError(f"{message} {advice}")
        child.start_at = math.inf
        self._events.append({"kind": "warning", "message": f"{message} The run goes on without it: {advice}"})

    def _wind_down(self, timeout_s: float, **order: Any) -> None:
        for child in self._children:
            child.tell(**order)
        deadline = time.monotonic() + timeout_s
        # The first island is never cut short: it may be writing the checkpoint.
        while self._children[0].process or (any(c.process for c in self._children) and time.monotonic() < deadline):
            self._hear()


def _reap(process: "subprocess.Popen[bytes]") -> int:
    assert process.stdin
    status = process.wait()
    process.stdin.close()
    return status


def _error(child: _Child) -> AtollError | None:
    """What the child has raised, unless it crashed."""
    message = child.said.get("error", "")
    code = child.said.get("exit_code")
    if code is None:
        return None
    return Stopped(message, code - 128) if code > 128 else (UserError if code == 2 else AtollError)(message)
