"""One peer: the network paths to it, and the connections on each path."""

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
RELAYED = "relay"
"""The address of a path through a relay. Such a path serves only while there is no direct one."""
_MAX_UNSENT_BYTES = 64 << 20
_MAX_SEEN = 1024
_LINK_IS_UP_S = 0.5


class PeerPath(NamedTuple):
    address: str
    """As it was resolved, so that two names for one address are one path."""
    is_ours: bool
    """Whether this island dials it, or the other."""

    @property
    def is_relayed(self) -> bool:
        return self.address == RELAYED


class ControlConnection(NamedTuple):
    """Carries statuses and telemetry to a peer, on one path."""

    connection: Channel
    path: PeerPath

    def post(self, message: m.IslandMessage) -> None:
        """Send without waiting. A connection that falls far behind is ended."""
        if self.connection.stream.unsent_bytes > _MAX_UNSENT_BYTES:
            hang_up(self.connection.socket)
        else:
            self.connection.post(message)


class Peer:
    """An island to which this one is connected. The lock of `PeerConnections` guards it."""

    def __init__(self, member: m.Member, addresses: list[str]) -> None:
        self.member = member
        self.addresses = addresses
        self.controls: list[ControlConnection] = []
        """One for each path, and another if both called at once."""
        self.routes: dict[PeerPath, str] = {}
        """Every path on which it has been connected, and the address that this island dials for that path."""
        self.sockets: WeakKeyDictionary[socket.socket, PeerPath | None] = WeakKeyDictionary()
        self._serial = 0
        self._seen: deque[float | str] = deque(maxlen=_MAX_SEEN)

    def add(self, control: ControlConnection, route: str | None) -> None:
        self.controls.append(control)
        self.sockets[control.connection.socket] = control.path
        has_room = control.path.is_relayed or len(self._paths_dialed_by(control.path.is_ours)) < m.MAX_PATHS
        if control.path in self.routes or has_room:
            self.routes[control.path] = route or ""

    def remove(self, control: ControlConnection) -> bool:
        """Whether the peer is still connected. Other connections on that path are cut: they may never notice."""
        self.controls.remove(control)
        if not self.is_up(control.path):
            self._cut(control.path)
        return (self.is_multipath or control.path.is_relayed) and self.is_direct

    @property
    def is_direct(self) -> bool:
        return any(not control.path.is_relayed for control in self.controls)

    def leave_relay(self) -> None:
        """Call it once both ends have a direct connection. Tensors on the relay move with the next generation."""
        for control in self.controls:
            if control.path.is_relayed:
                self._cut(control.path)

    @property
    def paths(self) -> list[PeerPath]:
        """Those of the end that dials more of them: the other's may be the same wires, from the other side."""
        if not self.is_direct:
            relayed = {control.path for control in self.controls}
            return sorted(relayed, key=lambda path: not path.is_ours)[:1]
        side = max(
            self._paths_dialed_by(True),
            self._paths_dialed_by(False),
            key=lambda paths: (any(map(self.is_up, paths)), len(paths)),
        )
        return sorted(side)

    @property
    def is_multipath(self) -> bool:
        return max(len(self._paths_dialed_by(True)), len(self._paths_dialed_by(False))) > 1

    @property
    def sending_controls(self) -> list[ControlConnection]:
        """A message goes on every path, and once if there is only one."""
        controls = [control for control in self.controls if not control.path.is_relayed] or self.controls
        return controls if self.is_multipath else controls[:1]

    @property
    def reachable_addresses(self) -> list[str]:
        """For other islands to try. A tunnel that begins on this machine is this island's own."""
        ports = {split(address, "")[1] for address in self.addresses}
        routes = []
        for route in (route for path, route in self.routes.items() if route and not path.is_relayed):
            host, port = split(route, "")
            if port in ports or not is_loopback(host):
                routes.append(route)
        if len(self.addresses) > 1:
            return list(dict.fromkeys(routes + self.addresses))
        return routes or self.addresses

    def is_up(self, path: PeerPath) -> bool:
        return any(control.path == path for control in self.controls)

    def cut_dead_paths(self) -> None:
        if self.is_multipath:
            quiet_s = {
                control.path: min(map(seconds_since_data, self._sockets_on(control.path))) for control in self.controls
            }
            for path, seconds in quiet_s.items():
                if seconds > DEAD_PATH_S + min(quiet_s.values()):
                    self._cut(path)

    def cut_stalled_connections(self, timeout_s: float) -> None:
        """TCP doubles its wait after each loss, so on a link that comes and goes it may miss the times when it works.

        While heartbeats arrive, a new connection does better. Several paths have a rule of their own.
        """
        controls = {control.connection.socket for control in self.controls}
        if not self.is_multipath and min(map(seconds_since_data, controls), default=math.inf) < _LINK_IS_UP_S:
            for sock in set(self.sockets) - controls:
                if backoff_s(sock) >= timeout_s:
                    hang_up(sock)

    def is_fresh(self, message: m.IslandMessage) -> bool:
        """With several paths, a message comes on each, and on one that has stalled it comes late."""
        match message:
            case m.Status(serial):
                self._serial = max(self._serial, serial)
                return serial == self._serial
            case m.TelemetryMessage(stamp=key) | m.CallBack(ticket=key) if self.is_multipath:
                if key in self._seen:
                    return False
                self._seen.append(key)
        return True

    def _paths_dialed_by(self, this_island: bool) -> list[PeerPath]:
        return [path for path in self.routes if path.is_ours == this_island and not path.is_relayed]

    def _sockets_on(self, path: PeerPath) -> list[socket.socket]:
        return [sock for sock, socket_path in self.sockets.items() if socket_path == path]

    def _cut(self, path: PeerPath) -> None:
        for sock in self._sockets_on(path):
            hang_up(sock)
