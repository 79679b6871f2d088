"""Serves joiners: any island gives them a name, the run's settings and files, and the other islands' addresses."""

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
    def __init__(
        self, settings: dict[str, Any], files: Mapping[str, Path], timeout_s: float, on_event: OnEvent
    ) -> None:
        """The files are hashed when somebody asks, and must stay as they are."""
        self._settings = settings
        self._file_server = FileServer(files)
        self._timeout_s = timeout_s
        self._on_event = on_event
        self._reserved_names: Roster[str] = Roster()
        """The names given to joiners that are not yet connected as peers."""

    def serve(
        self, connection: Channel, request: m.IslandMessage, in_use: Callable[[], set[str]], addresses: list[str]
    ) -> None:
        if not isinstance(request, m.JoinQuery):
            return self._file_server.serve(connection, request)
        try:
            name = self._reserve_name(request, in_use)
            connection.post(m.FileOffer(name, self._settings, self._file_server.catalog(), addresses))
        except (OSError, AtollError) as error:
            reason = str(error) if isinstance(error, AtollError) else f"The run cannot read its files: {error}."
            self._on_event("refused", f"Refused a joiner: {describe(error)}.", island=request.name)
            connection.post(m.Rejection(reason))
            return connection.close()
        # The joiner hangs up when it is connected under that name, or has given up.
        connection.wait_closed()
        self._reserved_names.remove(name)

    def _reserve_name(self, query: m.JoinQuery, in_use: Callable[[], set[str]]) -> str:
        name = m.check_island_name(query.name)
        # The holder may be the joiner's own former process, which is about to be missed.
        wait_s = 0.0 if query.may_rename else 1.2 * self._timeout_s
        deadline = time.monotonic() + wait_s
        while name in in_use() and time.monotonic() < deadline:
            time.sleep(0.05)
        if not query.may_rename:
            self._reserved_names.remove(name)
        return self._reserved_names.admit(name, str, query.may_rename, in_use())
