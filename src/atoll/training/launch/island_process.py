"""The program of an island that `--islands` starts. It talks to the launcher in JSON lines, on its standard streams."""

import json
import os
import queue
import sys
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

from atoll.core.errors import AtollError, ProcessLost
from atoll.core.imports import preload
from atoll.core.output import send_output_to_stderr
from atoll.training.launch.launcher import Launcher

if TYPE_CHECKING:
    from atoll.net.membership.fleet import Fleet
    from atoll.training.elastic.bootstrap import Bootstrap
    from atoll.training.telemetry.logger import RunLogger


class _Parent(Launcher):
    def __init__(self) -> None:
        super().__init__()
        # Unbuffered, since a daemon thread must hold no lock of sys.stdin when the interpreter exits.
        self._orders = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._reports = os.dup(1)
        send_output_to_stderr()
        order = json.loads(self._orders.readline() or sys.exit(1))
        self.module = order["module"]
        self.options = order["options"]
        self.index = order["index"]
        self.restarted = order["restarted"]
        self.machine = order["machine"]
        self.secret = order["secret"]
        self._first: queue.Queue[dict[str, Any]] = queue.Queue()
        self._news: queue.Queue[dict[str, Any]] = queue.Queue()
        self._dismissed = False
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, **report: Any) -> None:
        with open(self._reports, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(report).encode() + b"\n")

    def first(self) -> dict[str, Any]:
        return self._first.get()

    def attach(self, post: "Bootstrap", fleet: "Fleet", logger: "RunLogger") -> None:
        from atoll.net.address import as_seen_from, join

        assert post.mesh.bound
        self.tell(address=as_seen_from(join(*post.mesh.bound), "localhost"))
        if not self.index:
            self.tell(first=post.describe())
        fleet.on_stuck = self._give_way
        threading.Thread(target=self._pass_on_news, args=(post, logger), daemon=True).start()

    def training(self) -> None:
        self.tell(training=True)

    def needs_this(self) -> bool:
        # The first island writes the result, and may be on its way back from a crash.
        return self.index > 0 and not self._dismissed

    def _listen(self) -> None:
        while line := self._orders.readline():
            match json.loads(line):
                case {"first": first}:
                    self._first.put(first)
                case {"stop": number}:
                    self.stop.pass_on(number)
                case {"dismissed": _}:
                    self._dismissed = True
                case news:
                    self._news.put(news)
        os._exit(1)

    def _pass_on_news(self, post: "Bootstrap", logger: "RunLogger") -> None:
        while True:
            match self._news.get():
                case {"address": address}:
                    post.mesh.look_at([address])
                case {"event": event}:
                    logger.event(**event)

    def _give_way(self, trouble: str) -> None:
        self.tell(error=f"It {trouble}.", exit_code=None)
        os._exit(1)


def main() -> None:
    parent = _Parent()
    preload(parent.module)
    try:
        result = import_module(parent.module).run_island(parent.options, parent)
        if not parent.index:
            parent.tell(result=result)
    except AtollError as error:
        parent.tell(error=str(error), exit_code=None if isinstance(error, ProcessLost) else error.exit_code)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
