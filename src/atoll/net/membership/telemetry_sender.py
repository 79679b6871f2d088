"""Sends telemetry lines to every peer over the control connections, and measures round-trip times with them."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection

from atoll.net.membership.connections import PeerConnections
from atoll.net.messages import TelemetryMessage

_MAX_LINES = 4096


class TelemetrySender:
    def __init__(self, connections: PeerConnections) -> None:
        self.on_lines: Callable[[list[bytes]], None] = lambda _: None
        """Called on the threads of connections. A line may come twice."""
        self._connections = connections
        self._outbox: deque[bytes] = deque(maxlen=_MAX_LINES)
        self._to_forward: deque[tuple[list[bytes], set[str]]] = deque(maxlen=_MAX_LINES)
        self._stamps: dict[str, tuple[float, float]] = {}
        """Each peer's last timestamp, and when it arrived here."""
        self._round_trips_s: dict[str, float] = {}

    def post(self, line: bytes) -> None:
        self._outbox.append(line)

    def send(self, peers: Collection[str]) -> None:
        own = [self._outbox.popleft() for _ in range(len(self._outbox))]
        forwarded = [self._to_forward.popleft() for _ in range(len(self._to_forward))]
        for peer in peers:
            lines = own + [line for others, targets in forwarded if peer in targets for line in others]
            if lines:
                now = time.monotonic()
                self._connections.broadcast(TelemetryMessage(lines, now, self._echo(peer, now)), [peer])

    def receive(self, peer: str, message: TelemetryMessage, unread_s: float, forward_to: Collection[str]) -> None:
        """The message lay in the kernel for `unread_s`. That delay is this island's, and not the link's."""
        arrived = time.monotonic() - (unread_s if math.isfinite(unread_s) else 0.0)
        self._stamps[peer] = message.stamp, arrived
        if message.echo is not None and math.isfinite(message.echo):
            self._round_trips_s[peer] = min(max(arrived - message.echo, 0.0), self._round_trips_s.get(peer, math.inf))
        if targets := {*forward_to} - {peer}:
            self._to_forward.append((message.lines, targets))
        self.on_lines(message.lines)

    def take_round_trips(self) -> dict[str, float]:
        """The shortest round trip to each peer since the last call, in seconds."""
        taken = self._round_trips_s
        self._round_trips_s = {}
        return taken

    def forget(self, peer: str) -> None:
        self._stamps.pop(peer, None)

    def _echo(self, peer: str, now: float) -> float | None:
        last = self._stamps.get(peer)
        if last is None:
            return None
        stamp, arrived = last
        return stamp + now - arrived
