"""Where connections and values wait that arrive before anybody has asked for them."""

import threading
import time
from typing import Any

from atoll.net.waiting import POLL_S, Check
from atoll.net.wire import Connection

CONNECT_S = 60.0


class Mailbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: dict[object, tuple[float, Connection | bytes]] = {}

    def put(self, key: object, item: Connection | bytes) -> None:
        self.discard(older_than_s=CONNECT_S)
        with self._changed:
            self._items[key] = time.monotonic(), item
            self._changed.notify_all()

    def take(self, key: object, check: Check) -> Any:
        """Raises `TimeoutError` if it does not come in time."""
        deadline = time.monotonic() + CONNECT_S
        while time.monotonic() < deadline:
            with self._changed:
                if self._changed.wait_for(lambda: key in self._items, POLL_S):
                    return self._items.pop(key)[1]
            check()
        raise TimeoutError(f"no connection within {CONNECT_S:g} s")

    def discard(self, older_than_s: float = 0.0) -> None:
        with self._changed:
            for key in [key for key, (when, _) in self._items.items() if time.monotonic() - when >= older_than_s]:
                if isinstance(item := self._items.pop(key)[1], Connection):
                    item.close()
