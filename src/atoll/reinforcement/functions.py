"""A user's functions, in processes of their own, so that one which hangs or crashes can be ended."""

import asyncio
import json
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from atoll.core.errors import AtollError, UserError

T = TypeVar("T")
_PROGRAM = [sys.executable, "-P", "-m", "atoll.reinforcement.function_process"]
_PATIENCE_S = 0.1
_LOADING_S = 600.0
_LONGEST_LINE = 1 << 24


class CallFailed(AtollError):
    """The message is a clause, of which the function is the subject."""


def locate(given: str, flag: str) -> tuple[str, list[str]]:
    """The file and the names of FILE.py:NAME,NAME."""
    file, _, names = (given, "", "") if given.endswith(".py") else given.rpartition(":")
    if not (file.endswith(".py") and (path := Path(os.path.expanduser(file))).is_file()):  # noqa: PTH111
        raise UserError(f"{flag} {given}: there is no Python file {file or given!r}. Write it as FILE.py:FUNCTION.")
    return str(path.resolve()), [name.strip() for name in names.split(",") if name.strip()]


class FunctionPool:
    """It has the thread on which a run's coroutines run."""

    def __init__(self, timeout_s: float, max_processes: int) -> None:
        self.loop = asyncio.new_event_loop()
        self._timeout_s = timeout_s
        self._max_processes = max_processes
        self._paths: list[str] = []
        self._all: set[Process] = set()
        self._idle: asyncio.Queue[Process] = asyncio.Queue()
        self._taking = asyncio.Lock()
        self._is_starting = False
        self._thread = Thread(target=self.loop.run_forever, name="atoll-rollouts", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        """From any other thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def open(self, verb: str, path: str, *arguments: Any) -> Any:
        """As `call`, at start-up, for a file that every process will need."""
        try:
            result = self.start(self.call(verb, path, *arguments, timeout_s=_LOADING_S)).result()
        except CallFailed as error:
            raise UserError(f"{path} {error}.") from None
        self._paths.append(path)
        return result

    async def call(self, verb: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """`verb` is a function of `caller.py`. The time that it waits for a process does not count."""
        process = await self._take()
        try:
            return await self._ask(process, verb, arguments, timeout_s or self._timeout_s)
        finally:
            if process in self._all:
                self._idle.put_nowait(process)

    def close(self) -> None:
        self.start(self._close()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _take(self) -> Process:
        """A call that has waited for a while starts another process. Those behind it do not wait for that."""
        async with self._taking:
            while self._all or self._is_starting:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_S):
                        return await self._idle.get()
                if not self._is_starting and len(self._all) < self._max_processes:
                    break
            self._is_starting = True
        try:
            return await self._spawn()
        finally:
            self._is_starting = False

    async def _spawn(self) -> Process:
        # In a session of its own, it hears no Ctrl-C, and can be ended with all that it has started.
        process = await asyncio.create_subprocess_exec(
            *_PROGRAM, stdin=PIPE, stdout=PIPE, limit=_LONGEST_LINE, start_new_session=True
        )
        self._all.add(process)
        try:
            await self._ask(process, "load", [self._paths], _LOADING_S)
        except CallFailed:
            await self._end(process)
            raise
        return process

    async def _ask(self, process: Process, verb: str, arguments: Any, timeout_s: float) -> Any:
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(timeout_s):
                process.stdin.write(pickle.dumps((verb, arguments, timeout_s)))
                answer = json.loads(await process.stdout.readline())
        except TimeoutError:
            await self._end(process)
            raise CallFailed(f"timed out after {timeout_s:g} s (--call-timeout)") from None
        except (OSError, ValueError):
            await self._end(process)
            raise CallFailed("ended its process") from None
        if "error" in answer:
            raise CallFailed(answer["error"])
        return answer["result"]

    async def _end(self, process: Process) -> None:
        if process in self._all:
            self._all.remove(process)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    async def _close(self) -> None:
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for process in list(self._all):
            await self._end(process)
