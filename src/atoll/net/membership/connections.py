"""A control connection to every island within reach, and further connections to any of those on demand.

One of each pair must be able to call the other. Which one does not matter: the other asks to be called back.
Addresses that lead to one island are its paths. Each has a control connection, and messages go on all of them.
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
from atoll.net.membership.peer import ControlConnection, Peer, PeerPath
from atoll.net.membership.state_machine import new_id
from atoll.net.transport.channel import Channel, unexpected
from atoll.net.transport.handshake import HANDSHAKE_S, dial
from atoll.net.transport.listener import Listener, OnEvent
from atoll.net.transport.sockets import hang_up, retransmit_promptly, seconds_since_data
from atoll.net.waiting import close_result, first, start

DIAL_S = 1.5
"""How long a known island's machine may take to accept a connection."""


class ConnectionHandler(Protocol):
    """Its methods are called on the threads of connections."""

    def met(self, member: m.Member, host: str) -> None: ...

    def heard(self, member: m.Member, status: m.Status) -> None: ...

    def read(self, member: m.Member, bulletin: m.TelemetryMessage, unread_s: float) -> None: ...

    def parted(self, member: m.Member, why: str) -> None: ...

    def serve(self, connection: Channel, purpose: m.IslandMessage) -> None: ...


class PeerConnections:
    """It holds its port from the start. Callers wait until `open`."""

    def __init__(
        self,
        listener: socket.socket | None,
        address: str | None,
        token: str,
        report: OnEvent,
        also_at: Sequence[str] = (),
    ) -> None:
        """`address` is where others should look for `listener`, and `also_at` where else."""
        self.address = address
        self._also_at = list(also_at)
        self.mailbox = Mailbox()
        self.on_addresses: Callable[[list[str]], None] = lambda _: None
        self.token = token
        self.failure_timeout_s = 0.0
        """The silence that the owner accepts, and that no connection may end for."""
        self.report = report
        self._lock = threading.RLock()
        self._book = KnownAddresses()
        self._told = list[str]()
        self._peers: dict[str, Peer] = {}
        self._warned: set[str] = set()
        self._opened = threading.Event()
        self._closed = False
        self.bound: tuple[str, int] | None = listener.getsockname()[:2] if listener else None
        self._hello: m.Hello
        self._owner: ConnectionHandler
        self._listener = listener and Listener(listener, token, m.TRAINING, self._serve, report)

    def open(self, member: m.Member, run: str, owner: ConnectionHandler) -> None:
        """Only islands with the same `run` are met."""
        self._hello = m.Hello(member, run, self.address, self._also_at)
        self._owner = owner
        self._opened.set()

    def close(self) -> None:
        with self._lock:
            self._closed, peers = True, list(self._peers)
        self._opened.set()
        if self._listener:
            self._listener.close()
        for peer in peers:
            self.drop(peer)
        self.mailbox.discard()

    def look_at(self, found: Iterable[str], seed: bool = False, after_s: float = 0.0) -> None:
        with self._lock:
            self._book.add(found, time.monotonic() + after_s, seed)

    def redial(self) -> None:
        """Call it several times a second."""
        with self._lock:
            due = self._book.due(time.monotonic(), self._peers, self._hello.member.id)
            news = self._book.addresses != self._told
            self._told = self._book.addresses
            for peer in self._peers.values():
                peer.cut_dead_paths()
        for address in due:
            _in_background(self._call, address)
        if news:
            _in_background(self.on_addresses, self._told)

    def cut_stalled_connections(self, timeout_s: float) -> None:
        """End the connections that will not try again within `timeout_s`. Call it several times a second."""
        with self._lock:
            for peer in self._peers.values():
                peer.cut_stalled_connections(timeout_s)

    @property
    def live_addresses(self) -> list[str]:
        with self._lock:
            return [address for peer in self._peers.values() for address in peer.where]

    def tell(self, message: m.IslandMessage, only: Iterable[str] | None = None) -> None:
        with self._lock:
            peers = [self._peers[peer] for peer in (self._peers if only is None else only) if peer in self._peers]
            controls = [control for peer in peers for control in peer.sending_controls]
        for control in controls:
            control.post(message)

    def knows(self, peer: str) -> bool:
        return peer in self._peers

    def paths(self, peer: str) -> list[PeerPath]:
        """Some of them may be dead."""
        with self._lock:
            return self._peers[peer].paths if peer in self._peers else []

    def connect(self, peer: str, purpose: m.IslandMessage, path: PeerPath | None = None) -> Channel:
        """A new connection, by default on the path that answers first. It ends if the peer or that path is lost.

        Raises `OSError`.
        """
        with self._lock:
            if not (known := self._peers.get(peer)):
                raise ConnectionError("the island has gone")
            paths = [path] if path else known.paths
        calls = {start(partial(self._open, known, each)): each for each in paths}
        chosen = first(list(calls))
        for call in calls.keys() - {chosen}:
            call.add_done_callback(close_result)
        self._attach(peer, connection := chosen.result(), calls[chosen])
        connection.post(purpose)
        return connection

    def quiet_s(self, peer: str) -> float:
        """Since the last byte from a peer. On a full link, tensors arrive while heartbeats queue."""
        return min(map(seconds_since_data, self._sockets(peer)), default=math.inf)

    def drop(self, peer: str) -> None:
        for sock in self._sockets(peer):
            hang_up(sock)

    def _sockets(self, peer: str) -> list[socket.socket]:
        with self._lock:
            return list(self._peers[peer].sockets) if peer in self._peers else []

    def _open(self, peer: Peer, path: PeerPath) -> Channel:
        def still_there() -> None:
            with self._lock:
                if self._peers.get(peer.member.id) is not peer:
                    raise ConnectionError("the island has gone")
                if not peer.is_up(path):
                    raise ConnectionError(f"the path by {path.address} is down")

        still_there()
        if not path.is_ours:
            self.tell(m.CallBack(ticket := new_id(), path.address), [peer.member.id])
            return self.mailbox.take(ticket, still_there)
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

    def _call(self, address: str) -> None:
        stranger = False
        try:
            connection = dial(address, self.token, m.TRAINING, DIAL_S)
            try:
                connection.send(replace(self._hello, dialled=_endpoint(connection)))
                stranger = not self._attend(connection, connection.receive(HANDSHAKE_S), address)
            finally:
                connection.close()
        except (UserError, ProtocolError):
            stranger = True
        except OSError:
            pass
        with self._lock:
            self._book.tried(address, time.monotonic(), stranger)

    def _call_back(self, route: str, ticket: str) -> None:
        with suppress(OSError, UserError, ProtocolError):
            connection = dial(route, self.token, m.TRAINING)
            connection.send(m.JoinAnswer(ticket))
            self._serve(connection, connection.receive(HANDSHAKE_S))

    def _serve(self, connection: Channel, purpose: m.IslandMessage) -> None:
        self._opened.wait()
        if self._closed:
            return connection.close()
        match purpose:
            case m.Hello():
                connection.post(self._hello)
                with suppress(OSError, UserError):
                    self._attend(connection, purpose, None)
                connection.close()
            case m.JoinAnswer(ticket):
                self.mailbox.put(ticket, connection)
            case _:
                if isinstance(purpose, m.PipeRequest | m.FollowRequest | m.BandwidthRequest):
                    self._attach(purpose.sender, connection)
                self._owner.serve(connection, purpose)

    def _attend(self, connection: Channel, hello: m.IslandMessage, route: str | None) -> bool:
        """Listen until the connection ends. False means that the other end is no part of this run."""
        host = connection.socket.getpeername()[0]
        if not isinstance(hello, m.Hello):
            return False
        if hello.run != self._hello.run:
            self._warn_of(hello, host)
            return False
        offered = [addresses.as_seen_from(address, host) for address in filter(None, [hello.address, *hello.others])]
        control = ControlConnection(
            connection, PeerPath(_endpoint(connection), True) if route else PeerPath(hello.dialled, False)
        )
        with self._lock:
            for known in filter(None, (*offered, route)):
                self._book.note(known, hello.member.id, time.monotonic(), known == route or len(offered) > 1)
            if self._closed or hello.member.id == self._hello.member.id:
                return True
            peer = self._peers.setdefault(hello.member.id, Peer(hello.member, offered))
            peer.add(control, route)
        try:
            retransmit_promptly(connection.socket)
            connection.stream.allow_silence(self.failure_timeout_s)
            self._owner.met(peer.member, host)
            self.tell(m.Peers(self.live_addresses))
            while True:
                self._hear(peer, connection.receive(math.inf), control, host)
        except (OSError, ProtocolError, UserError) as error:
            with self._lock:
                is_in_touch = peer.remove(control) and isinstance(error, OSError)
                if is_in_touch or self._peers.get(peer.member.id) is not peer:
                    return True
                # With one path, both of a pair go, so that the two ends agree on whether they are in touch.
                self.drop(peer.member.id)
                del self._peers[peer.member.id]
            self._owner.parted(peer.member, describe(error))
        return True

    def _hear(self, peer: Peer, message: m.IslandMessage, control: ControlConnection, host: str) -> None:
        with self._lock:
            if not peer.is_news(message):
                return
        match message:
            case m.Status():
                self._owner.heard(peer.member, message)
            case m.TelemetryMessage():
                self._owner.read(peer.member, message, seconds_since_data(control.connection.socket))
            case m.Peers(found):
                # A newcomer calls everybody, so the others need call it only if it cannot.
                found = [addresses.as_seen_from(address, host) for address in found]
                self.look_at(found, after_s=0.0 if control.path.is_ours and len(self._peers) == 1 else 1.0)
                self.redial()  # Those that have not met when an epoch begins need a third for their tensors.
            case m.CallBack(ticket, path):
                if route := peer.routes.get(PeerPath(path, True)):
                    _in_background(self._call_back, route, ticket)
            case m.Publish(epoch, key, value):
                self.mailbox.put((epoch, key), value)
            case _:
                raise unexpected(message)

    def _warn_of(self, hello: m.Hello, host: str) -> None:
        if hello.member.id not in self._warned:
            self._warned.add(hello.member.id)
            message = (
                f"Island {hello.member.name} at {host} trains another run, or this one with other options, such as "
                "--steps or --sync. The two stay apart."
            )
            self.report("refused", message, island=hello.member.name, address=host)


def _endpoint(connection: Channel) -> str:
    return addresses.join(*connection.socket.getpeername()[:2])


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="atoll-mesh", daemon=True).start()
