"""Where connections and values wait that arrive before anybody has asked for them."""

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
        self._shared: WeakValueDictionary[object, MultipathRelay] = WeakValueDictionary()

    def put(self, key: object, item: Channel | MultipathRelay | bytes) -> None:
        self.discard(older_than_s=CONNECT_S)
        with self._changed:
            self._items[key] = time.monotonic(), item
            self._changed.notify_all()

    @contextmanager
    def shared(self, key: object, new: MultipathRelay) -> Iterator[MultipathRelay]:
        """The relay under this key, even if it has been taken. If there is none, `new` is put there after the block."""
        with self._changed:
            yield (relay := self._shared.setdefault(key, new))
            if relay is new:
                self.put(key, new)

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
                if not isinstance(item := self._items.pop(key)[1], bytes):
                    item.close()
