"""Takes lines to every island in reach, with the heartbeats, and times the round trips on the way."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection

from atoll.net.membership.connections import PeerConnections
from atoll.net.messages import TelemetryMessage

_MAX_LINES = 4096


class TelemetrySender:
    def __init__(self, mesh: PeerConnections) -> None:
        self.on_lines: Callable[[list[bytes]], None] = lambda _: None
        """Called on the threads of connections. A line may come twice."""
        self._mesh = mesh
        self._outbox: deque[bytes] = deque(maxlen=_MAX_LINES)
        self._passing: deque[tuple[list[bytes], set[str]]] = deque(maxlen=_MAX_LINES)
        self._stamps: dict[str, tuple[float, float]] = {}
        """Each peer's last, and when it arrived here."""
        self._round_trips_s: dict[str, float] = {}

    def post(self, line: bytes) -> None:
        self._outbox.append(line)

    def send(self, peers: Collection[str]) -> None:
        own = [self._outbox.popleft() for _ in range(len(self._outbox))]
        passing = [self._passing.popleft() for _ in range(len(self._passing))]
        for peer in peers:
            if lines := own + [line for others, targets in passing if peer in targets for line in others]:
                now = time.monotonic()
                last = self._stamps.get(peer)
                self._mesh.tell(TelemetryMessage(lines, now, last and last[0] + now - last[1]), [peer])

    def receive(self, peer: str, bulletin: TelemetryMessage, unread_s: float, pass_to: Collection[str]) -> None:
        """The time for which it lay `unread_s` in the kernel is this island's doing, and not the link's."""
        arrived = time.monotonic() - (unread_s if math.isfinite(unread_s) else 0.0)
        self._stamps[peer] = bulletin.stamp, arrived
        if bulletin.echo is not None and math.isfinite(bulletin.echo):
            self._round_trips_s[peer] = min(max(arrived - bulletin.echo, 0.0), self._round_trips_s.get(peer, math.inf))
        if targets := {*pass_to} - {peer}:
            self._passing.append((bulletin.lines, targets))
        self.on_lines(bulletin.lines)

    def take_round_trips(self) -> dict[str, float]:
        """The shortest to each peer, of those timed since the last call."""
        taken = self._round_trips_s
        self._round_trips_s = {}
        return taken

    def forget(self, peer: str) -> None:
        self._stamps.pop(peer, None)
