"""What the mesh holds of one island: the paths to it, and the connections on each."""

import math
import socket
from collections import deque
from typing import NamedTuple
from weakref import WeakKeyDictionary

from atoll.net import messages as m
from atoll.net.address import is_loopback, split
from atoll.net.transport.channel import Channel
from atoll.net.transport.sockets import backoff_s, hang_up, seconds_since_data

DEAD_PATH_S = 5.0
"""How long a path may be silent while another is not. TCP would go on trying for minutes, ever more rarely."""
_MAX_UNSENT_BYTES = 64 << 20
_REMEMBERED = 1024
_LINK_IS_UP_S = 0.5


class PeerPath(NamedTuple):
    address: str
    """As it was resolved, so that two names for one address are one path."""
    is_ours: bool
    """Whether this island dials it, or the other."""


class ControlConnection(NamedTuple):
    """A control connection."""

    connection: Channel
    path: PeerPath

    def post(self, message: m.IslandMessage) -> None:
        """Send without waiting. A connection that falls far behind is ended."""
        if self.connection.stream.unsent_bytes > _MAX_UNSENT_BYTES:
            hang_up(self.connection.socket)
        else:
            self.connection.post(message)


class Peer:
    """The mesh's lock guards it."""

    def __init__(self, member: m.Member, addresses: list[str]) -> None:
        self.member = member
        self.addresses = addresses
        self.controls: list[ControlConnection] = []
        """One for each path, and another if both called at once."""
        self.routes: dict[PeerPath, str] = {}
        """Every path on which it has been met, and what we dial for it."""
        self.sockets: WeakKeyDictionary[socket.socket, PeerPath | None] = WeakKeyDictionary()
        self._serial = 0
        self._heard: deque[float | str] = deque(maxlen=_REMEMBERED)

    def add(self, control: ControlConnection, route: str | None) -> None:
        self.controls.append(control)
        self.sockets[control.connection.socket] = control.path
        if control.path in self.routes or len(self._side(control.path.is_ours)) < m.MAX_PATHS:
            self.routes[control.path] = route or ""

    def remove(self, control: ControlConnection) -> bool:
        """Whether the island is still in touch. Whatever else took that path is ended, since it may never notice."""
        self.controls.remove(control)
        if not self.is_up(control.path):
            self._cut(control.path)
        return self.has_several and bool(self.controls)

    @property
    def paths(self) -> list[PeerPath]:
        """Those of the end that dials more of them: the other's may be the same wires, from the other side."""
        side = max(self._side(True), self._side(False), key=lambda paths: (any(map(self.is_up, paths)), len(paths)))
        return sorted(side)

    @property
    def has_several(self) -> bool:
        return max(len(self._side(True)), len(self._side(False))) > 1

    @property
    def sending_controls(self) -> list[ControlConnection]:
        """A message goes on every path, and once if there is only one."""
        return self.controls if self.has_several else self.controls[:1]

    @property
    def where(self) -> list[str]:
        """For other islands to try. A tunnel that begins on this machine is this island's own."""
        ports = {split(address, "")[1] for address in self.addresses}
        ends = ((route, *split(route, "")) for route in self.routes.values() if route)
        routes = [route for route, host, port in ends if port in ports or not is_loopback(host)]
        return list(dict.fromkeys(routes + self.addresses)) if len(self.addresses) > 1 else routes or self.addresses

    def is_up(self, path: PeerPath) -> bool:
        return any(control.path == path for control in self.controls)

    def cut_dead_paths(self) -> None:
        if self.has_several:
            quiet_s = {control.path: min(map(seconds_since_data, self._on(control.path))) for control in self.controls}
            for path, seconds in quiet_s.items():
                if seconds > DEAD_PATH_S + min(quiet_s.values()):
                    self._cut(path)

    def cut_stalled_connections(self, timeout_s: float) -> None:
        """TCP doubles its wait after each loss, so on a link that comes and goes it may miss the times when it works.

        While heartbeats arrive, a new connection does better. Several paths have a rule of their own.
        """
        controls = {control.connection.socket for control in self.controls}
        if not self.has_several and min(map(seconds_since_data, controls), default=math.inf) < _LINK_IS_UP_S:
            for sock in set(self.sockets) - controls:
                if backoff_s(sock) >= timeout_s:
                    hang_up(sock)

    def is_news(self, message: m.IslandMessage) -> bool:
        """With several paths, a message comes on each, and on one that has stalled it comes late."""
        match message:
            case m.Status(serial):
                self._serial = max(self._serial, serial)
                return serial == self._serial
            case m.TelemetryMessage(stamp=mark) | m.CallBack(ticket=mark) if self.has_several:
                if mark in self._heard:
                    return False
                self._heard.append(mark)
        return True

    def _side(self, is_ours: bool) -> list[PeerPath]:
        return [path for path in self.routes if path.is_ours == is_ours]

    def _on(self, path: PeerPath) -> list[socket.socket]:
        return [sock for sock, taken in self.sockets.items() if taken == path]

    def _cut(self, path: PeerPath) -> None:
        for sock in self._on(path):
            hang_up(sock)
