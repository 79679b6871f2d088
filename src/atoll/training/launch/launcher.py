"""What an island knows of the process that started it."""

import secrets
import signal
from typing import TYPE_CHECKING, Any

from atoll.training.callbacks import CallbackReply, Callbacks
from atoll.training.stop import StopSignal

if TYPE_CHECKING:  # These import torch, which the parent of `--islands` does without.
    from atoll.net.membership.fleet import Fleet
    from atoll.training.elastic.bootstrap import Bootstrap
    from atoll.training.telemetry.logger import RunLogger


class Launcher:
    """The default, for an island that runs in the command's own process. `--islands` has a subclass."""

    def __init__(self, callbacks: Callbacks | None = None) -> None:
        self.callbacks = callbacks or Callbacks()
        self.index = 0
        """The island's number among those of this machine."""
        self.restarted = False
        """Whether the run was already training when this process started."""
        self.machine = secrets.token_hex(6)
        self.secret = secrets.token_hex(16)
        self.stop = StopSignal()

    def wait_for_run_description(self) -> dict[str, Any]:
        """Wait for the description of the run that this machine's first island has prepared."""
        raise NotImplementedError

    def attach(self, bootstrap: "Bootstrap", fleet: "Fleet", logger: "RunLogger") -> None:
        """Called once the island has its job and its port."""

    def on_training(self) -> None:
        """Called whenever the island begins to train in a generation."""

    def on_metrics(self, line: dict[str, Any]) -> CallbackReply:
        """Called with each line of the island's metrics. It acts on the callback's reply."""
        reply = self._call_back(line)
        if reply == "finish":
            self.stop.wants_finish = True
        elif reply == "abort":
            self.stop.request(signal.SIGTERM)
        return reply

    def must_stay(self) -> bool:
        """Whether the island must stay although it has finished."""
        return False

    def _call_back(self, line: dict[str, Any]) -> CallbackReply:
        return self.callbacks.call(line)
