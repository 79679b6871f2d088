"""The parent's side of a group of child processes. `parent_pipe.py` is the child's side.

Parent and child exchange JSON objects, one on each line, over the child's standard input and output. The first line is
the start message. Options and secrets go there, because any user of the machine can read a command line. A child exits
when its input closes, so it never outlives the parent, however the parent ends.

The supervisor reports what happens. Whether to restart a child is its caller's decision.
"""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Generic, NoReturn, TypeVar
from weakref import WeakSet

import psutil

from atoll.core.errors import AtollError
from atoll.runtime.oom import FOR_MEMORY, OomKills
from atoll.runtime.parent_pipe import Message, decode_error, read_messages, watch_parent, write_message

Key = TypeVar("Key")
"""What the caller knows a child by, such as its rank."""

POLL_S = 0.1

_pipes_to_children: WeakSet[IO[bytes]] = WeakSet()


def _close_inherited_pipes() -> None:
    """A fork that held a child's input open would keep that child alive after the parent's death."""
    for pipe in list(_pipes_to_children):
        pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_pipes)


@dataclass(frozen=True)
class ChildMessage(Generic[Key]):
    key: Key
    message: Message


@dataclass(frozen=True)
class ChildExit(Generic[Key]):
    """A child has ended. This event comes after all its messages."""

    key: Key
    status: int
    """The exit code, or the negated number of the signal that killed it."""
    description: str
    """A clause such as "exited with status 1" or "was killed by SIGKILL for lack of memory"."""
    reported: Message
    """All of the child's messages, merged in order."""
    frozen_s: float | None
    """How long it had been stopped, if the supervisor killed it for that."""

    @property
    def is_oom_kill(self) -> bool:
        return self.description.endswith(FOR_MEMORY)

    @property
    def error(self) -> AtollError | None:
        """What the child passed to `ParentPipe.send_error`, if anything."""
        return decode_error(self.reported)


class _Child:
    def __init__(self, process: "subprocess.Popen[bytes] | psutil.Process", pipe: IO[bytes]) -> None:
        self.process = process
        self.pipe = pipe
        self.reported: Message = {}
        self.stopped_s = 0.0
        self.is_frozen = False
        _pipes_to_children.add(pipe)

    def send(self, message: Message) -> None:
        with suppress(BrokenPipeError):  # It has exited, which an event is about to say.
            write_message(self.pipe.fileno(), message)

    def is_stopped(self) -> bool:
        try:
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()

    def wait(self) -> int:
        return int(self.process.wait() or 0)


class Supervisor(Generic[Key]):
    """Starts child processes, and turns their messages and exits into one stream of events.

    One thread calls `poll`, `send` and `reported`. Any thread may start or kill a child, and close the supervisor.
    """

    def __init__(self, new_session: bool = False, frozen_timeout_s: float | None = None) -> None:
        """With `new_session`, Ctrl-C in the terminal reaches the parent alone.

        A child that stays stopped, as by SIGSTOP, for longer than `frozen_timeout_s` is killed.
        """
        self._new_session = new_session
        self._frozen_timeout_s = frozen_timeout_s
        self._children: dict[Key, _Child] = {}
        self._events: queue.Queue[ChildMessage[Key] | ChildExit[Key]] = queue.Queue()
        self._oom_kills = OomKills()
        self._lock = threading.Lock()
        self.is_closed = False

    @property
    def running(self) -> list[Key]:
        """The children that have been started, and whose exit `poll` has not yet returned."""
        with self._lock:
            return list(self._children)

    def start(self, key: Key, module: str, start_message: Message) -> None:
        """Run `module`, which opens a `ParentPipe`, as a program. After `close`, this does nothing."""
        # -P keeps the working directory off the import path, as it is for the atoll command itself.
        command = [sys.executable, "-P", "-m", module]
        with self._lock:
            if self.is_closed:
                return
            process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=self._new_session
            )
            assert process.stdin
            child = _Child(process, process.stdin)
            self._add(key, child, process.stdout)
            child.send(start_message)

    def fork(self, key: Key, main: Callable[[], Any]) -> None:
        """Run `main` in a copy of this process, which starts at once and shares the memory of its libraries.

        The copy stays in this session and exchanges no messages. Fork before torch has computed or used a device.
        """
        read_end, write_end = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.close(write_end)
            _run_forked(main, read_end)
        os.close(read_end)
        pipe = os.fdopen(write_end, "wb", buffering=0)
        with self._lock:
            self._add(key, _Child(psutil.Process(pid), pipe), output=None)

    def send(self, key: Key, message: Message) -> None:
        """A message for a child that is not running is dropped."""
        if child := self._children.get(key):
            child.send(message)

    def reported(self, key: Key) -> Message:
        """The messages that `poll` has returned from a running child, merged in order."""
        child = self._children.get(key)
        return child.reported if child else {}

    def poll(self, timeout_s: float = POLL_S) -> ChildMessage[Key] | ChildExit[Key] | None:
        """The next event, or None if none comes in time. There are none after `close`."""
        try:
            event = self._events.get(timeout=timeout_s)
        except queue.Empty:
            self._kill_frozen_children(timeout_s)
            return None
        with self._lock:
            if self.is_closed:
                return None
            if isinstance(event, ChildMessage):
                self._children[event.key].reported.update(event.message)
            else:
                self._children.pop(event.key).pipe.close()
        return event

    def kill(self, key: Key) -> None:
        if child := self._children.get(key):
            child.kill()

    def close(self) -> None:
        """Kill all children, and wait until they have gone."""
        with self._lock:
            self.is_closed = True
            for child in self._children.values():
                child.kill()
            for child in self._children.values():
                child.wait()
                child.pipe.close()
            self._children.clear()

    def _add(self, key: Key, child: _Child, output: IO[bytes] | None) -> None:
        assert key not in self._children
        self._children[key] = child
        threading.Thread(target=self._watch, args=(key, child, output), name="atoll-child", daemon=True).start()

    def _watch(self, key: Key, child: _Child, output: IO[bytes] | None) -> None:
        if output:
            with output:
                for message in read_messages(output):
                    self._events.put(ChildMessage(key, message))
        status = child.wait()
        frozen_s = child.stopped_s if child.is_frozen else None
        self._events.put(ChildExit(key, status, self._oom_kills.describe_exit(status), child.reported, frozen_s))

    def _kill_frozen_children(self, waited_s: float) -> None:
        """Time is counted in polls, not by the clock, so that a pause of the whole job kills nobody."""
        if self._frozen_timeout_s is None:
            return
        with self._lock:
            for child in self._children.values():
                if child.is_frozen:
                    continue
                child.stopped_s = child.stopped_s + waited_s if child.is_stopped() else 0.0
                if child.stopped_s > self._frozen_timeout_s:
                    child.is_frozen = True
                    child.kill()


def _run_forked(main: Callable[[], Any], parent_descriptor: int) -> NoReturn:
    """It never returns, since the caller's stack and exit handlers belong to the parent."""
    status = 1
    try:
        watch_parent(read_messages(os.fdopen(parent_descriptor, "rb", buffering=0)))
        main()
        status = 0
    finally:
        os._exit(status)
