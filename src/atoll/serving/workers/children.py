"""The serving workers that a command starts on its own machine."""

import threading
from collections.abc import Callable

from atoll.core.errors import AtollError, UserError
from atoll.core.progress import ProgressDisplay
from atoll.runtime.parent_pipe import Message
from atoll.runtime.supervisor import ChildExit, Supervisor

_WORKER_MODULE = "atoll.serving.workers.child"


class LocalWorkers:
    """A worker that dies after it has been ready is restarted at once. One that cannot load is a failure."""

    def __init__(self, on_failure: Callable[[AtollError], None]) -> None:
        """`on_failure` is called on another thread."""
        self._on_failure = on_failure
        self._supervisor = Supervisor[int]()
        self._start_messages: dict[int, Message] = {}

    def start(self, number: int, start_message: Message) -> None:
        if not self._start_messages:
            threading.Thread(target=self._watch, name="atoll-workers", daemon=True).start()
        self._start_messages[number] = start_message
        self._spawn(number)

    def kill(self, number: int) -> None:
        self._supervisor.kill(number)

    def close(self) -> None:
        self._supervisor.close()

    def _spawn(self, number: int) -> None:
        self._supervisor.start(number, _WORKER_MODULE, self._start_messages[number])

    def _watch(self) -> None:
        while not self._supervisor.is_closed:
            event = self._supervisor.poll()
            if isinstance(event, ChildExit):
                self._handle_exit(event)

    def _handle_exit(self, child_exit: ChildExit[int]) -> None:
        what_happened = f"Worker {child_exit.key} {child_exit.description}"
        if child_exit.error:
            self._on_failure(child_exit.error)
        elif child_exit.reported.get("ready"):
            ProgressDisplay().say(f"{what_happened}. Starting it again.")
            self._spawn(child_exit.key)
        elif child_exit.is_oom_kill:
            self._on_failure(UserError(f"{what_happened} as it loaded. Start fewer processes, or allow more memory."))
        else:
            self._on_failure(AtollError(f"{what_happened} as it loaded."))
