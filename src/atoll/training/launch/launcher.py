"""The process that started this island, as the island sees it. By default there is none."""

import secrets
from typing import TYPE_CHECKING, Any

from atoll.training.stop import StopSignal

if TYPE_CHECKING:
    from atoll.net.membership.fleet import Fleet
    from atoll.training.elastic.bootstrap import Bootstrap
    from atoll.training.telemetry.logger import RunLogger


class Launcher:
    def __init__(self) -> None:
        self.index = 0
        self.restarted = False
        self.machine = secrets.token_hex(6)
        self.secret = secrets.token_hex(16)
        self.stop = StopSignal()

    def first(self) -> dict[str, Any]:
        """What this machine's first island has prepared."""
        raise NotImplementedError

    def attach(self, post: "Bootstrap", fleet: "Fleet", logger: "RunLogger") -> None:
        """The island has its job and its port."""

    def training(self) -> None:
        """The island is in an epoch."""

    def needs_this(self) -> bool:
        """Whether the island must stay although it has finished."""
        return False
