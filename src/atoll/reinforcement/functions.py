"""A user's functions, in processes of their own, so that one which hangs or crashes can be ended."""

import asyncio
import json
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, TypeVar

import psutil

from atoll.core import python_objects
from atoll.core.errors import AtollError, UserError
from atoll.runtime.child_program import OWN_SESSION

T = TypeVar("T")
_PROGRAM = [sys.executable, "-P", "-m", "atoll.reinforcement.function_process"]
_SPAWN_AFTER_S = 0.1
_LOAD_TIMEOUT_S = 600.0
_MAX_REPLY_BYTES = 1 << 24


class CallFailed(AtollError):
    """The message is a clause, of which the function is the subject."""


async def gather_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but all of them have ended before the error of one is raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


class FunctionPool:
    """The processes that run a user's functions, and the thread on which a trainer's coroutines run."""

    def __init__(self, timeout_s: float, max_processes: int) -> None:
        self.loop = asyncio.new_event_loop()
        self._timeout_s = timeout_s
        self._max_processes = max_processes
        self._paths: list[str] = []
        self._objects = python_objects.for_child()
        self._processes: set[Process] = set()
        self._idle: asyncio.Queue[Process] = asyncio.Queue()
        self._acquire_lock = asyncio.Lock()
        self._spawn_lock = asyncio.Lock()
        """Closing waits for it: asyncio hangs if its own task is cancelled while it connects a process's pipes."""
        self._is_starting = False
        self._thread = Thread(target=self.loop.run_forever, name="atoll-rollouts", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        """Run it on the pool's loop. Call this from any other thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def load(self, operation: str, path: str, *arguments: Any) -> Any:
        """A blocking `call` at start-up. Every process that starts later imports that file too."""
        try:
            result = self.submit(self.call(operation, path, *arguments, timeout_s=_LOAD_TIMEOUT_S)).result()
        except CallFailed as error:
            subject = "The Python function" if path == python_objects.SOURCE else path
            raise UserError(f"{subject} {error}.") from None
        self._paths.append(path)
        return result

    async def call(self, operation: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """`operation` is a function of `function_process.py`. The time that it waits for a process does not count."""
        process = await self._acquire()
        try:
            return await self._request(process, operation, arguments, timeout_s or self._timeout_s)
        finally:
            if process in self._processes:
                self._idle.put_nowait(process)

    def close(self) -> None:
        self.submit(self._close()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _acquire(self) -> Process:
        """A call that has waited for a while starts another process. Those behind it do not wait for that."""
        async with self._acquire_lock:
            while self._processes or self._is_starting:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SPAWN_AFTER_S):
                        return await self._idle.get()
                if not self._is_starting and len(self._processes) < self._max_processes:
                    break
            self._is_starting = True
        try:
            return await self._spawn()
        finally:
            self._is_starting = False

    async def _spawn(self) -> Process:
        # In a session of its own, it hears no Ctrl-C, and can be ended with all that it has started.
        async with self._spawn_lock:
            process = await asyncio.create_subprocess_exec(
                *_PROGRAM, stdin=PIPE, stdout=PIPE, limit=_MAX_REPLY_BYTES, **OWN_SESSION
            )
            self._processes.add(process)
        try:
            await self._request(process, "load", [self._paths, self._objects], _LOAD_TIMEOUT_S)
        except CallFailed:
            await self._kill(process)
            raise
        return process

    async def _request(self, process: Process, operation: str, arguments: Any, timeout_s: float) -> Any:
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(timeout_s):
                process.stdin.write(pickle.dumps((operation, arguments, timeout_s)))
                reply = json.loads(await process.stdout.readline())
        except TimeoutError:
            await self._kill(process)
            raise CallFailed(f"timed out after {timeout_s:g} s (--call-timeout)") from None
        except (OSError, ValueError):
            await self._kill(process)
            raise CallFailed("ended its process") from None
        if "error" in reply:
            raise CallFailed(reply["error"])
        return reply["result"]

    async def _kill(self, process: Process) -> None:
        if process in self._processes:
            self._processes.remove(process)
            _kill_with_descendants(process)
            await process.wait()

    async def _close(self) -> None:
        async with self._spawn_lock:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for process in list(self._processes):
            await self._kill(process)


def _kill_with_descendants(process: Process) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    elif process.returncode is None:  # Or its id may be another process's by now.
        with suppress(psutil.Error):
            first = psutil.Process(process.pid)
            for each in [first, *first.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
