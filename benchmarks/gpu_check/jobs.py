"""Runs each measurement in a process of its own, so that a crash, a hang or a full card ends only that one."""

import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from gpu_check.findings import Kernels

_MAX_JOB_S = 120.0
_MIN_JOB_S = 10.0


class JobFailed(Exception):
    pass


class OutOfTime(Exception):
    pass


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
        os.killpg(pid, signal.SIGKILL)


class Jobs:
    def __init__(self, logs: Path, deadline: float, kernels: Kernels) -> None:
        self._logs = logs
        self._deadline = deadline
        self._kernels = kernels
        self.forks = sys.platform == "linux"
        """Whether jobs fork from a process that has imported torch, which saves seconds. Metal forbids it."""
        multiprocessing.set_forkserver_preload(["gpu_check.measure", "peers.gpu_sft"])

    def run(self, name: str, function: str, *arguments: Any) -> dict[str, Any]:
        """`function` is MODULE:NAME, so that this process need not import torch."""
        left_s = self._deadline - time.monotonic()
        if left_s < _MIN_JOB_S:
            raise OutOfTime
        timeout_s = min(left_s, _MAX_JOB_S)
        print(time.strftime("%H:%M:%S"), name, file=sys.stderr, flush=True)
        log = self._logs / f"{'-'.join(name.replace(',', '').split())}.log"
        log.write_text("")
        outcome = log.with_suffix(".json")
        outcome.unlink(missing_ok=True)
        context: Any = multiprocessing.get_context("forkserver" if self.forks else "spawn")
        process = context.Process(target=_run, args=(function, arguments, log, outcome, timeout_s))
        try:
            process.start()
        except (OSError, EOFError) as error:
            raise JobFailed(f"its process did not start: {error!r}") from None
        try:
            process.join(timeout_s)
            exit_code = process.exitcode
        finally:
            kill_group(process.pid)
            process.kill()
        self._kernels.read(log.read_text(errors="replace"))
        if exit_code is None and timeout_s < _MAX_JOB_S:
            raise OutOfTime
        if not outcome.exists():
            how = f"it ran past {timeout_s:.0f} s" if exit_code is None else f"it exited with {exit_code}"
            raise JobFailed(f"{how}. See {log.name}")
        result = json.loads(outcome.read_text())
        if "error" in result:
            raise JobFailed(f"{result['error']} See {log.name}")
        self._kernels.passed.update(result.get("kernels", ()))
        return result


def _run(function: str, arguments: tuple[Any, ...], log: Path, outcome: Path, timeout_s: float) -> NoReturn:
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * timeout_s)
    try:
        module, _, name = function.partition(":")
        result = getattr(importlib.import_module(module), name)(*arguments)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        result = {"error": f"{type(error).__name__}: {first_line.rstrip('.')}."}
    outcome.write_text(json.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # A timed run is still going on, and would now save the model.
