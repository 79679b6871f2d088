"""What any island gives to a newcomer: a name, the run's settings and files, and where the others are."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from atoll.core.errors import AtollError, describe
from atoll.net import messages as m
from atoll.net.files.server import FileServer
from atoll.net.transport.channel import Channel
from atoll.net.transport.listener import OnEvent
from atoll.net.transport.roster import Roster


class JoinService:
    def __init__(self, settings: dict[str, Any], files: Mapping[str, Path], timeout_s: float, report: OnEvent) -> None:
        """The files are hashed when somebody asks, and must stay as they are."""
        self._settings = settings
        self._library = FileServer(files)
        self._timeout_s = timeout_s
        self._report = report
        self._arriving: Roster[str] = Roster()
        """The names given to joiners that are not yet in touch."""

    def serve(
        self, connection: Channel, purpose: m.IslandMessage, in_use: Callable[[], set[str]], addresses: list[str]
    ) -> None:
        if not isinstance(purpose, m.JoinQuery):
            return self._library.serve(connection, purpose)
        try:
            name = self._name(purpose, in_use)
            connection.post(m.FileOffer(name, self._settings, self._library.catalogue(), addresses))
        except (OSError, AtollError) as error:
            reason = str(error) if isinstance(error, AtollError) else f"The run cannot read its files: {error}."
            self._report("refused", f"Refused a joiner: {describe(error)}.", island=purpose.name)
            connection.post(m.Refusal(reason))
            return connection.close()
        # The joiner hangs up when it is in touch under that name, or has given up.
        connection.wait_closed()
        self._arriving.remove(name)

    def _name(self, enquiry: m.JoinQuery, in_use: Callable[[], set[str]]) -> str:
        name = m.check_island_name(enquiry.name)
        # The holder may be the joiner's own former process, which is about to be missed.
        deadline = time.monotonic() + 1.2 * self._timeout_s * (not enquiry.may_rename)
        while name in in_use() and time.monotonic() < deadline:
            time.sleep(0.05)
        if not enquiry.may_rename:
            self._arriving.remove(name)
        return self._arriving.admit(name, str, enquiry.may_rename, in_use())
