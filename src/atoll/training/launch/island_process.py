"""The program of an island that `--islands` starts. `islands.py` is the parent's side."""

import os
import queue
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from atoll.core import python_objects
from atoll.core.errors import AtollError, ProcessLost
from atoll.core.imports import preload
from atoll.runtime.parent_pipe import Message, ParentPipe
from atoll.training.callbacks import CallbackReply
from atoll.training.launch.launcher import Launcher

if TYPE_CHECKING:  # These import torch, which must wait for `preload`.
    from atoll.net.membership.fleet import Fleet
    from atoll.training.elastic.bootstrap import Bootstrap
    from atoll.training.telemetry.logger import RunLogger

_PULSE_S = 0.5


class _ParentLauncher(Launcher):
    """The launcher in the parent process, reached through a pipe."""

    def __init__(self) -> None:
        super().__init__()
        self._run_descriptions: queue.Queue[Message] = queue.Queue()
        self._updates: queue.Queue[Message] = queue.Queue()
        """Addresses of other islands and events to log. They wait here until `attach`."""
        self._callback_replies: queue.Queue[CallbackReply] = queue.Queue()
        self._is_dismissed = False
        self.pipe = ParentPipe(self._handle_message)
        start_message = self.pipe.start_message
        self.module = start_message["module"]
        self.options = start_message["options"]
        python_objects.receive(start_message["objects"])
        self.index = start_message["index"]
        self.restarted = start_message["restarted"]
        self.machine = start_message["machine"]
        self.secret = start_message["secret"]
        self._calls_back = start_message["calls_back"]

    def wait_for_run_description(self) -> dict[str, Any]:
        return self._run_descriptions.get()

    def attach(self, bootstrap: "Bootstrap", fleet: "Fleet", logger: "RunLogger") -> None:
        from atoll.net.address import as_seen_from, join

        assert bootstrap.connections.bound
        self.pipe.send(address=as_seen_from(join(*bootstrap.connections.bound), "localhost"))
        if self.index == 0:
            self.pipe.send(run_description=bootstrap.describe())
        self._fleet = fleet
        fleet.on_stuck = self._exit_for_restart
        threading.Thread(target=self._apply_updates, args=(bootstrap, logger), daemon=True).start()

    def on_training(self) -> None:
        self.pipe.send(training=True)

    def must_stay(self) -> bool:
        # The first island writes the result, and may be on its way back from a crash.
        return self.index > 0 and not self._is_dismissed

    def _call_back(self, line: dict[str, Any]) -> CallbackReply:
        """It waits for the reply, so that the step at which a callback stops the run does not depend on timing."""
        if not self._calls_back:
            return "continue"
        self.pipe.send(metrics=line)
        while True:
            with suppress(queue.Empty):
                return self._callback_replies.get(timeout=_PULSE_S)
            self._fleet.pulse()

    def _handle_message(self, message: Message) -> None:
        match message:
            case {"run_description": description}:
                self._run_descriptions.put(description)
            case {"stop": signal_number}:
                self.stop.pass_on(signal_number)
            case {"callback_reply": reply}:
                self._callback_replies.put(reply)
            case {"dismissed": _}:
                self._is_dismissed = True
            case _:
                self._updates.put(message)

    def _apply_updates(self, bootstrap: "Bootstrap", logger: "RunLogger") -> None:
        while True:
            match self._updates.get():
                case {"address": address}:
                    bootstrap.connections.add_addresses([address])
                case {"event": event}:
                    logger.event(**event)

    def _exit_for_restart(self, problem: str) -> None:
        self.pipe.send(error=f"It {problem}.")
        os._exit(1)


def main() -> None:
    launcher = _ParentLauncher()
    preload(launcher.module)
    try:
        result = import_module(launcher.module).run_island(launcher.options, launcher)
        if launcher.index == 0:
            launcher.pipe.send(result=result)
    except ProcessLost as error:
        launcher.pipe.send(error=str(error))  # With no exit code, the parent takes it for a crash, and restarts.
        sys.exit(error.exit_code)
    except AtollError as error:
        launcher.pipe.send_error(error)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
