"""What any island gives to a newcomer: a name, the run's settings and files, and where the others are."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from atoll.core.errors import AtollError, UserError
from atoll.net import messages as m
from atoll.net.gate import OnEvent
from atoll.net.library import Library
from atoll.net.wire import Connection, describe


class Desk:
    def __init__(self, settings: dict[str, Any], files: Mapping[str, Path], timeout_s: float, report: OnEvent) -> None:
        """The files are hashed when somebody asks, and must stay as they are."""
        self._settings, self._library, self._timeout_s, self._report = settings, Library(files), timeout_s, report
        self._lock = threading.Lock()
        self._given: set[str] = set()

    def serve(
        self, connection: Connection, purpose: m.Message, in_use: Callable[[], set[str]], addresses: list[str]
    ) -> None:
        if not isinstance(purpose, m.Enquiry):
            return self._library.serve(connection, purpose)
        try:
            name = self._name(purpose, in_use)
            connection.tell(m.Offer(name, self._settings, self._library.catalogue(), addresses))
        except (OSError, AtollError) as error:
            reason = str(error) if isinstance(error, AtollError) else f"The run cannot read its files: {error}."
            self._report("refused", f"Refused a joiner: {describe(error)}.", island=purpose.name)
            connection.tell(m.Refusal(reason))
            return connection.close()
        # The joiner hangs up when it is in touch under that name, or has given up.
        connection.wait_closed()
        with self._lock:
            self._given.discard(name)

    def _name(self, enquiry: m.Enquiry, in_use: Callable[[], set[str]]) -> str:
        name = m.check_island_name(enquiry.name)
        # The holder may be the joiner's own former process, which is about to be missed.
        deadline = time.monotonic() + 1.2 * self._timeout_s * (not enquiry.may_rename)
        while name in in_use() and time.monotonic() < deadline:
            time.sleep(0.05)
        with self._lock:
            taken = in_use() | (self._given if enquiry.may_rename else set())
            if name in taken and not enquiry.may_rename:
                raise UserError(f"The run already has an island named {name!r}. Choose another with --name.")
            numbered = (f"{name}-{number}" for number in itertools.count(2))
            name = next(free for free in itertools.chain([name], numbered) if free not in taken)
            self._given.add(name)
        return name
