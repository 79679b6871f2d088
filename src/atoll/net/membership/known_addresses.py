"""The addresses at which islands have been, and when to try each again. No I/O and no clock."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

MAX_ADDRESSES = 512
RETRY_S = 0.3
_KEEN_S = 600.0
_SLOWEST_S = 2.0
_STRANGER_S = 30.0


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
            entry.last_seen, entry.seed = when, entry.seed or seed
        while len(self._entries) > MAX_ADDRESSES:
            del self._entries[min(self._entries, key=lambda a: (self._entries[a].seed, self._entries[a].last_seen))]

    def note(self, address: str, peer: str, now: float, is_path: bool = False) -> None:
        self.add([address], now)
        if entry := self._entries.get(address):
            entry.peer, entry.is_path = peer, is_path or entry.seed or (entry.is_path and entry.peer == peer)

    def due(self, now: float, connected: Collection[str], own: str = "") -> list[str]:
        """The addresses to try now. Each waits for its `tried` before it is given again."""
        due = []
        num_paths = Counter(entry.peer for entry in self._entries.values() if entry.is_path)
        for address, entry in self._entries.items():
            # One connection to an island is enough, unless it has several paths.
            is_wanted = entry.is_path and num_paths[entry.peer] > 1
            if entry.peer == own or (entry.peer in connected and not is_wanted):
                entry.last_seen = now
            elif entry.next_try <= now:
                entry.next_try = math.inf
                due.append(address)
        return due

    def tried(self, address: str, now: float, stranger: bool) -> None:
        """`stranger` says that something answered which is no part of this run."""
        if entry := self._entries.get(address):
            absent_s = now - entry.last_seen
            wait_s = RETRY_S if entry.seed else min(RETRY_S + absent_s / 10, _SLOWEST_S * (1 + absent_s // _KEEN_S))
            entry.next_try = now + (_STRANGER_S if stranger else min(wait_s, _STRANGER_S))
