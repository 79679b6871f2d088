"""A control connection to every island within reach, and further connections to any of those on demand.

One of each pair must be able to call the other. Which one does not matter: the other asks to be called back.
Addresses that lead to one island are its paths. Each has a control connection, and messages go on all of them.
With a relay, islands that have no direct connection use one through the relay, and keep trying for a direct one.
"""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from atoll.core.errors import ProtocolError, UserError, describe
from atoll.net import address as addresses
from atoll.net import messages as m
from atoll.net.mailbox import Mailbox
from atoll.net.membership.known_addresses import KnownAddresses
from atoll.net.membership.peer import RELAYED, ControlConnection, Peer, PeerPath
from atoll.net.membership.state_machine import new_id
from atoll.net.relay.client import RelayAddress
from atoll.net.relay.outage import RelayContact
from atoll.net.rendezvous import Presence, as_seen_on
from atoll.net.transport.channel import Channel, unexpected
from atoll.net.transport.handshake import HANDSHAKE_S, dial
from atoll.net.transport.listener import Listener, OnEvent
from atoll.net.transport.sockets import hang_up, retransmit_promptly, seconds_since_data
from atoll.net.waiting import close_result, first, start

DIAL_S = 1.5
"""How long a known island's machine may take to accept a connection."""
_RELAY_DIAL_S = 5.0


class ConnectionHandler(Protocol):
    """Receives the events of `PeerConnections`, on the connections' own threads."""

    def on_connect(self, member: m.Member, host: str) -> None: ...

    def on_status(self, member: m.Member, status: m.Status) -> None: ...

    def on_telemetry(self, member: m.Member, message: m.TelemetryMessage, unread_s: float) -> None: ...

    def on_disconnect(self, member: m.Member, reason: str) -> None: ...

    def serve(self, connection: Channel, request: m.IslandMessage) -> None: ...


class PeerConnections:
    """This island's connections to its peers. It listens from the start, but callers wait until `open`."""

    def __init__(
        self,
        listener: socket.socket | None,
        address: str | None,
        token: str,
        on_event: OnEvent,
        other_addresses: Sequence[str] = (),
    ) -> None:
        """Peers are told to find `listener` at `address`, and also at `other_addresses`."""
        self.address = address
        self._other_addresses = list(other_addresses)
        self.mailbox = Mailbox()
        self.on_addresses: Callable[[list[str]], None] = lambda _: None
        self.token = token
        self.failure_timeout_s = 0.0
        """How long a peer may be silent. No connection times out sooner."""
        self.on_event = on_event
        self._lock = threading.RLock()
        self._known = KnownAddresses()
        self._known_at_relay = KnownAddresses()
        self._presence: Presence | None = None
        self._published_addresses: list[str] = []
        self._peers: dict[str, Peer] = {}
        self._warned: set[str] = set()
        self._opened = threading.Event()
        self._closed = False
        self.bound: tuple[str, int] | None = listener.getsockname()[:2] if listener else None
        self._hello: m.Hello
        self._handler: ConnectionHandler
        self._listener = listener and Listener(listener, token, m.TRAINING, self._serve, on_event)

    def be_found(self, relay: str | None, is_first: bool) -> None:
        """Announce this island on the local network, and register it at the `relay` if there is one."""
        assert self._listener and self.bound
        self._presence = Presence(self.bound, relay, self.token, m.TRAINING.verb, is_first, self.on_event)
        self._presence.deliver_to(self._listener.take)

    def open(self, member: m.Member, run: str, handler: ConnectionHandler) -> None:
        """Start accepting peers. Only islands with the same `run` become peers."""
        self._hello = m.Hello(member, run, self.address, self._other_addresses)
        self._handler = handler
        self._opened.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            peers = list(self._peers)
        self._opened.set()
        if self._listener:
            self._listener.close()
        for peer in peers:
            self.drop(peer)
        self.mailbox.discard()
        if self._presence:
            self._presence.close()

    def add_addresses(self, found: Iterable[str], seed: bool = False, after_s: float = 0.0) -> None:
        """Add addresses at which to look for islands. A `seed` is one that the user gave."""
        direct = [address for address in found if not RelayAddress.parse(address)]  # The relay lists its own.
        with self._lock:
            self._known.add(direct, time.monotonic() + after_s, seed)

    def redial(self) -> None:
        """Dial the addresses that are due, and cut dead paths. Call it several times a second."""
        with self._lock:
            now = time.monotonic()
            direct_peers = {peer_id for peer_id, peer in self._peers.items() if peer.is_direct}
            due = self._known.due(now, direct_peers, self._hello.member.id)
            if self._presence and self._presence.registration:
                self._known_at_relay.keep_only(self._presence.registration.others, now)
                due += self._known_at_relay.due(now, self._peers)
            has_changed = self._known.addresses != self._published_addresses
            self._published_addresses = self._known.addresses
            for peer in self._peers.values():
                peer.cut_dead_paths()
        for address in due:
            _in_background(self._dial, address)
        if has_changed:
            _in_background(self.on_addresses, self._published_addresses)

    def cut_stalled_connections(self, timeout_s: float) -> None:
        """End the connections that will not try again within `timeout_s`. Call it several times a second."""
        with self._lock:
            for peer in self._peers.values():
                peer.cut_stalled_connections(timeout_s)

    @property
    def live_addresses(self) -> list[str]:
        with self._lock:
            return [address for peer in self._peers.values() for address in peer.reachable_addresses]

    @property
    def own_addresses(self) -> list[str]:
        """Where this island listens, for one that is connected through a relay and so cannot see its host."""
        offered = map(addresses.for_other_machines, filter(None, [self.address, *self._other_addresses]))
        return list(filter(addresses.is_absolute, offered))

    @property
    def relay_contact(self) -> RelayContact | None:
        """None unless this island is registered at a relay."""
        registration = self._presence.registration if self._presence else None
        return registration.contact if registration else None

    def is_relayed(self, peer: str) -> bool:
        """Whether a peer is reached only through the relay."""
        with self._lock:
            return peer in self._peers and not self._peers[peer].is_direct

    def broadcast(self, message: m.IslandMessage, only: Iterable[str] | None = None) -> None:
        """Send without waiting, to all peers or `only` to these."""
        with self._lock:
            targets = self._peers if only is None else only
            peers = [self._peers[peer] for peer in targets if peer in self._peers]
            controls = [control for peer in peers for control in peer.sending_controls]
        for control in controls:
            control.post(message)

    def knows(self, peer: str) -> bool:
        return peer in self._peers

    def paths(self, peer: str) -> list[PeerPath]:
        """The network paths to a peer. Some of them may be dead."""
        with self._lock:
            return self._peers[peer].paths if peer in self._peers else []

    def connect(self, peer: str, request: m.IslandMessage, path: PeerPath | None = None) -> Channel:
        """A new connection, by default on the path that answers first. It ends if the peer or that path is lost.

        Raises `OSError`.
        """
        with self._lock:
            known = self._peers.get(peer)
            if not known:
                raise ConnectionError("the island has gone")
            paths = [path] if path else known.paths
        calls = {start(partial(self._open_on_path, known, each)): each for each in paths}
        chosen = first(list(calls))
        for call in calls.keys() - {chosen}:
            call.add_done_callback(close_result)
        connection = chosen.result()
        self._attach(peer, connection, calls[chosen])
        connection.post(request)
        return connection

    def quiet_s(self, peer: str) -> float:
        """Seconds since the last byte from a peer. On a full link, tensors arrive while heartbeats queue."""
        return min(map(seconds_since_data, self._sockets(peer)), default=math.inf)

    def drop(self, peer: str) -> None:
        for sock in self._sockets(peer):
            hang_up(sock)

    def _sockets(self, peer: str) -> list[socket.socket]:
        with self._lock:
            return list(self._peers[peer].sockets) if peer in self._peers else []

    def _open_on_path(self, peer: Peer, path: PeerPath) -> Channel:
        def check_path() -> None:
            with self._lock:
                if self._peers.get(peer.member.id) is not peer:
                    raise ConnectionError("the island has gone")
                if not peer.is_up(path):
                    raise ConnectionError(f"the path by {path.address} is down")

        check_path()
        if not path.is_ours:
            ticket = new_id()
            self.broadcast(m.CallBack(ticket, path.address), [peer.member.id])
            return self.mailbox.take(ticket, check_path)
        try:
            return dial(peer.routes[path], self.token, m.TRAINING)
        except UserError as error:
            raise ConnectionError(str(error)) from None

    def _attach(self, peer: str, connection: Channel, path: PeerPath | None = None) -> None:
        connection.stream.allow_silence(self.failure_timeout_s)
        with self._lock:
            if peer in self._peers:
                self._peers[peer].sockets[connection.socket] = path
            else:
                hang_up(connection.socket)

    def _dial(self, address: str) -> None:
        is_stranger = False
        is_relayed = RelayAddress.parse(address) is not None
        try:
            connection = dial(address, self.token, m.TRAINING, _RELAY_DIAL_S if is_relayed else DIAL_S)
            try:
                connection.send(replace(self._hello_for(connection), dialed=_endpoint(connection)))
                is_stranger = not self._run_control_connection(connection, connection.receive(HANDSHAKE_S), address)
            finally:
                connection.close()
        except (UserError, ProtocolError):
            is_stranger = True
        except OSError:
            pass
        with self._lock:
            known = self._known_at_relay if is_relayed else self._known
            known.tried(address, time.monotonic(), is_stranger)

    def _hello_for(self, connection: Channel) -> m.Hello:
        if not connection.is_relayed:
            return self._hello
        offered = self.own_addresses
        return replace(self._hello, address=offered[0] if offered else None, other_addresses=offered[1:])

    def _call_back(self, route: str, ticket: str) -> None:
        with suppress(OSError, UserError, ProtocolError):
            connection = dial(route, self.token, m.TRAINING)
            connection.send(m.CallBackAnswer(ticket))
            self._serve(connection, connection.receive(HANDSHAKE_S))

    def _serve(self, connection: Channel, request: m.IslandMessage) -> None:
        self._opened.wait()
        if self._closed:
            return connection.close()
        match request:
            case m.Hello():
                connection.post(self._hello_for(connection))
                with suppress(OSError, UserError):
                    self._run_control_connection(connection, request, None)
                connection.close()
            case m.CallBackAnswer(ticket):
                self.mailbox.put(ticket, connection)
            case _:
                if isinstance(request, m.PipeRequest | m.FollowRequest | m.BandwidthRequest):
                    self._attach(request.sender, connection)
                self._handler.serve(connection, request)

    def _run_control_connection(self, connection: Channel, hello: m.IslandMessage, route: str | None) -> bool:
        """Listen until the connection ends. False means that the other end is no part of this run."""
        host = connection.peer_host
        if not isinstance(hello, m.Hello):
            return False
        if hello.run != self._hello.run:
            self._warn_of_other_run(hello, host)
            return False
        offered = as_seen_on(connection, filter(None, [hello.address, *hello.other_addresses]), host)
        path = PeerPath(_endpoint(connection), is_ours=True) if route else PeerPath(hello.dialed, is_ours=False)
        control = ControlConnection(connection, path)
        with self._lock:
            if route and path.is_relayed:
                self._known_at_relay.note(route, hello.member.id, time.monotonic())
            for address in filter(None, offered if path.is_relayed else (*offered, route)):
                is_path = address == route or len(offered) > 1
                self._known.note(address, hello.member.id, time.monotonic(), is_path)
            if self._closed or hello.member.id == self._hello.member.id:
                return True
            peer = self._peers.setdefault(hello.member.id, Peer(hello.member, offered))
            was_relayed = bool(peer.controls) and not peer.is_direct
            peer.add(control, route)
            has_left_relay = was_relayed and peer.is_direct
        try:
            retransmit_promptly(connection.socket)
            connection.stream.allow_silence(self.failure_timeout_s)
            self._handler.on_connect(peer.member, host)
            if has_left_relay:
                message = f"Island {peer.member.name} is now connected directly, from {host}."
                self.on_event("relay", message, island=peer.member.name, address=host)
            self.broadcast(m.Peers(self.live_addresses))
            while True:
                self._handle_message(peer, connection.receive(math.inf), control, host)
        except (OSError, ProtocolError, UserError) as error:
            with self._lock:
                is_still_connected = peer.remove(control) and isinstance(error, OSError)
                if is_still_connected or self._peers.get(peer.member.id) is not peer:
                    return True
                # With one path, both of a pair go, so that the two ends agree on whether they are connected.
                self.drop(peer.member.id)
                del self._peers[peer.member.id]
            self._handler.on_disconnect(peer.member, describe(error))
        return True

    def _handle_message(self, peer: Peer, message: m.IslandMessage, control: ControlConnection, host: str) -> None:
        with self._lock:
            if not control.path.is_relayed:
                peer.leave_relay()  # The message shows that the other end, too, has this connection.
            if not peer.is_fresh(message):
                return
        match message:
            case m.Status():
                self._handler.on_status(peer.member, message)
            case m.TelemetryMessage():
                self._handler.on_telemetry(peer.member, message, seconds_since_data(control.connection.socket))
            case m.Peers(found):
                # A newcomer calls everybody, so the others need call it only if it cannot.
                found = as_seen_on(control.connection, found, host)
                is_newcomer = control.path.is_ours and len(self._peers) == 1
                self.add_addresses(found, after_s=0.0 if is_newcomer else 1.0)
                self.redial()  # A pair that is not connected when a generation begins needs a third as its relay.
            case m.CallBack(ticket, path):
                if route := peer.routes.get(PeerPath(path, True)):
                    _in_background(self._call_back, route, ticket)
            case m.Publish(generation, key, value):
                self.mailbox.put((generation, key), value)
            case _:
                raise unexpected(message)

    def _warn_of_other_run(self, hello: m.Hello, host: str) -> None:
        if hello.member.id not in self._warned:
            self._warned.add(hello.member.id)
            message = (
                f"Island {hello.member.name} at {host} trains another run, or this one with other options, such as "
                "--steps or --sync. The two stay apart."
            )
            self.on_event("refused", message, island=hello.member.name, address=host)


def _endpoint(connection: Channel) -> str:
    return RELAYED if connection.is_relayed else addresses.join(*connection.socket.getpeername()[:2])


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="atoll-peers", daemon=True).start()
