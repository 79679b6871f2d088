"""Holds connections and values that arrive before any thread has asked for them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from atoll.net.collectives.multipath.relay import MultipathRelay
from atoll.net.transport.channel import Channel
from atoll.net.waiting import POLL_S, Check

CONNECT_S = 60.0


class Mailbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: dict[object, tuple[float, Channel | MultipathRelay | bytes]] = {}
        self._relays: WeakValueDictionary[object, MultipathRelay] = WeakValueDictionary()

    def put(self, key: object, item: Channel | MultipathRelay | bytes) -> None:
        self.discard(older_than_s=CONNECT_S)
        with self._changed:
            self._items[key] = time.monotonic(), item
            self._changed.notify_all()

    @contextmanager
    def shared_relay(self, key: object, new_relay: MultipathRelay) -> Iterator[MultipathRelay]:
        """The relay under this key, even if already taken. Without one, `new_relay` is put there after the block."""
        with self._changed:
            relay = self._relays.setdefault(key, new_relay)
            yield relay
            if relay is new_relay:
                self.put(key, new_relay)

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
            expired = [key for key, (put_at, _) in self._items.items() if time.monotonic() - put_at >= older_than_s]
            for key in expired:
                _, item = self._items.pop(key)
                if not isinstance(item, bytes):
                    item.close()
