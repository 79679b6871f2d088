"""The addresses at which islands have been, and when to try each again. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

MAX_ADDRESSES = 512
RETRY_S = 0.3
_BACKOFF_PERIOD_S = 600.0
_BACKOFF_STEP_S = 2.0
_MAX_RETRY_S = 30.0


@dataclass
class _Entry:
    next_try: float
    last_seen: float
    seed: bool
    peer: str | None = None
    """Who answered there last."""
    is_path: bool = False
    """It has answered us there, or offers it as one of several."""


class KnownAddresses:
    """No address is given up: a split may heal, and an island that has lost its disk can only be found by others."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    @property
    def addresses(self) -> list[str]:
        return list(self._entries)

    def add(self, addresses: Iterable[str], when: float, seed: bool = False) -> None:
        """A `seed` is one that the user gave. It is always tried at the full rate."""
        for address in addresses:
            entry = self._entries.setdefault(address, _Entry(when, when, seed))
            entry.last_seen = when
            entry.seed = entry.seed or seed
        while len(self._entries) > MAX_ADDRESSES:
            stalest = min(self._entries, key=lambda key: (self._entries[key].seed, self._entries[key].last_seen))
            del self._entries[stalest]

    def keep_only(self, addresses: Collection[str], now: float) -> None:
        """For a list that is known to be complete, as a relay's is."""
        self._entries = {address: entry for address, entry in self._entries.items() if address in addresses}
        self.add([address for address in addresses if address not in self._entries], now)

    def note(self, address: str, peer: str, now: float, is_path: bool = False) -> None:
        """Record that `peer` is at this address."""
        self.add([address], now)
        if entry := self._entries.get(address):
            was_path = entry.is_path and entry.peer == peer
            entry.peer = peer
            entry.is_path = is_path or entry.seed or was_path

    def due(self, now: float, connected: Collection[str], own_id: str = "") -> list[str]:
        """The addresses to try now. Each waits for its `tried` before it is given again."""
        due = []
        num_paths = Counter(entry.peer for entry in self._entries.values() if entry.is_path)
        for address, entry in self._entries.items():
            # One connection to an island is enough, unless it has several paths.
            is_wanted = entry.is_path and num_paths[entry.peer] > 1
            if entry.peer == own_id or (entry.peer in connected and not is_wanted):
                entry.last_seen = now
            elif entry.next_try <= now:
                entry.next_try = math.inf
                due.append(address)
        return due

    def tried(self, address: str, now: float, stranger: bool) -> None:
        """`stranger` says that something answered which is no part of this run."""
        if entry := self._entries.get(address):
            if stranger:
                wait_s = _MAX_RETRY_S
            elif entry.seed:
                wait_s = RETRY_S
            else:
                absent_s = now - entry.last_seen
                wait_s = min(RETRY_S + absent_s / 10, _BACKOFF_STEP_S * (1 + absent_s // _BACKOFF_PERIOD_S))
            entry.next_try = now + min(wait_s, _MAX_RETRY_S)
