"""A server in the background of a script or a notebook. `server_process.py` is its program.

It has a process of its own, so it shares no event loop, signal handler or torch setting with the caller, and stopping
it frees all its memory.
"""

import time
from dataclasses import asdict
from typing import Self

from atoll.config.serve import ServeConfig
from atoll.core.errors import AtollError
from atoll.runtime.supervisor import ChildExit, Supervisor

_MODULE = "atoll.api.server_process"
_EXIT_S = 10.0
"""How long the process may take to exit once its requests have ended."""


class Server:
    """A running server, as `atoll.start_server` returns it. As a context manager, it stops at the end of the block."""

    url: str
    """The `base_url` for OpenAI's client. It ends in /v1."""
    model: str
    """The name that requests use."""
    context: int
    """The most tokens of a prompt and its completion."""
    api_key: str
    """A key that it accepts. If it needs none, this is a placeholder, since OpenAI's client insists on a key."""

    def __init__(self, config: ServeConfig) -> None:
        self._stop_timeout_s = config.drain_seconds + _EXIT_S
        # Interrupting a notebook's cell signals the kernel's whole process group.
        self._supervisor = Supervisor[int](new_session=True)
        self._exit: ChildExit[int] | None = None
        try:
            self._supervisor.start(0, _MODULE, {"options": asdict(config)})
            while "ready" not in self._supervisor.reported(0):
                if child_exit := self._poll():
                    raise _failure(child_exit)
        except BaseException:
            self._supervisor.close()
            raise
        ready = self._supervisor.reported(0)["ready"]
        self.url = ready["url"]
        self.model = ready["model"]
        self.context = ready["context"]
        self.api_key = ready["api_key"] or "none"

    @property
    def is_running(self) -> bool:
        return not self._supervisor.is_closed and not self._poll(timeout_s=0)

    def stop(self) -> None:
        """Let running requests finish, and end the server. If it had failed, this raises `AtollError`."""
        if self._supervisor.is_closed:
            return
        try:
            self._supervisor.send(0, {"stop": True})
            deadline = time.monotonic() + self._stop_timeout_s
            while not self._poll() and time.monotonic() < deadline:
                pass
        finally:
            self._supervisor.close()
        if self._exit and self._exit.status:
            raise _failure(self._exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<atoll.Server of {self.model} at {self.url}{'' if self.is_running else ', stopped'}>"

    def _poll(self, timeout_s: float = 0.1) -> ChildExit[int] | None:
        while not self._exit and (event := self._supervisor.poll(timeout_s)):
            if isinstance(event, ChildExit):
                self._exit = event
        return self._exit


def _failure(child_exit: ChildExit[int]) -> AtollError:
    return child_exit.error or AtollError(f"The server {child_exit.description}.")
