"""A control connection to every island within reach, and further connections to any of those on demand.

One of each pair must be able to call the other. Which one does not matter: the other asks to be called back.
"""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakSet

from atoll.core.errors import ProtocolError, UserError
from atoll.net import address as addresses
from atoll.net import messages as m
from atoll.net.book import Book
from atoll.net.gate import HANDSHAKE_S, Gate, OnEvent, dial
from atoll.net.mailbox import Mailbox
from atoll.net.membership import new_id
from atoll.net.wire import Connection, describe, hang_up, seconds_since_data, unexpected

DIAL_S = 1.5
"""How long a known island's machine may take to accept a connection."""


class Owner(Protocol):
    """Its methods are called on the threads of connections."""

    def met(self, member: m.Member, host: str) -> None: ...

    def heard(self, member: m.Member, status: m.Status) -> None: ...

    def read(self, member: m.Member, bulletin: m.Bulletin, unread_s: float) -> None: ...

    def parted(self, member: m.Member, why: str) -> None: ...

    def serve(self, connection: Connection, purpose: m.Message) -> None: ...


@dataclass(eq=False)
class _Peer:
    member: m.Member
    host: str
    address: str | None
    route: str | None = None
    """An address at which it has answered us."""
    controls: list[Connection] = field(default_factory=list)
    """Two, if both called at once."""
    sockets: "WeakSet[socket.socket]" = field(default_factory=WeakSet)


class Mesh:
    """It holds its port from the start. Callers wait until `open`."""

    def __init__(self, listener: socket.socket | None, address: str | None, token: str | None, report: OnEvent) -> None:
        """`address` is where others should look for `listener`."""
        self.address, self.mailbox = address, Mailbox()
        self.on_addresses: Callable[[list[str]], None] = lambda _: None
        self._token, self._report = token, report
        self._lock = threading.RLock()
        self._book, self._told = Book(), list[str]()
        self._peers: dict[str, _Peer] = {}
        self._warned: set[str] = set()
        self._opened, self._closed = threading.Event(), False
        self.bound: tuple[str, int] | None = listener.getsockname()[:2] if listener else None
        self._hello: m.Hello
        self._owner: Owner
        self._gate = listener and Gate(listener, token, self._serve, report)

    def open(self, member: m.Member, run: str, owner: Owner) -> None:
        """Only islands with the same `run` are met."""
        self._hello, self._owner = m.Hello(member, run, self.address), owner
        self._opened.set()

    def close(self) -> None:
        with self._lock:
            self._closed, peers = True, list(self._peers)
        self._opened.set()
        if self._gate:
            self._gate.close()
        for peer in peers:
            self.drop(peer)
        self.mailbox.discard()

    def look_at(self, found: Iterable[str], seed: bool = False, after_s: float = 0.0) -> None:
        with self._lock:
            self._book.add(found, time.monotonic() + after_s, seed)

    def redial(self) -> None:
        """Call it several times a second."""
        with self._lock:
            due = self._book.due(time.monotonic(), {*self._peers, self._hello.member.id})
            news, self._told = self._book.addresses != self._told, self._book.addresses
        for address in due:
            _in_background(self._call, address)
        if news:
            _in_background(self.on_addresses, self._told)

    @property
    def live_addresses(self) -> list[str]:
        with self._lock:
            return [address for peer in self._peers.values() if (address := peer.route or peer.address)]

    def tell(self, message: m.Message, only: Iterable[str] | None = None) -> None:
        with self._lock:
            peers = [self._peers[peer] for peer in (self._peers if only is None else only) if peer in self._peers]
            connections = [peer.controls[0] for peer in peers]
        for connection in connections:
            connection.tell(message)

    def knows(self, peer: str) -> bool:
        return peer in self._peers

    def connect(self, peer: str, purpose: m.Message) -> Connection:
        """A new connection, which ends if the peer is lost. Raises `OSError`."""

        def still_there() -> None:
            if self._peers.get(peer) is not known:
                raise ConnectionError("the island has gone")

        if not (known := self._peers.get(peer)):
            raise ConnectionError("the island has gone")
        if known.route:
            try:
                connection = dial(known.route, self._token)
            except UserError as error:
                raise ConnectionError(str(error)) from None
        else:
            self.tell(m.CallBack(ticket := new_id()), [peer])
            connection = self.mailbox.take(ticket, still_there)
        self._attach(peer, connection)
        connection.tell(purpose)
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

    def _attach(self, peer: str, connection: Connection) -> None:
        with self._lock:
            if peer in self._peers:
                self._peers[peer].sockets.add(connection.socket)
            else:
                hang_up(connection.socket)

    def _call(self, address: str) -> None:
        stranger = False
        try:
            connection = dial(address, self._token, DIAL_S)
            try:
                connection.send(self._hello)
                stranger = not self._attend(connection, connection.receive(HANDSHAKE_S), address)
            finally:
                connection.close()
        except (UserError, ProtocolError):
            stranger = True
        except OSError:
            pass
        with self._lock:
            self._book.tried(address, time.monotonic(), stranger)

    def _call_back(self, peer: _Peer, ticket: str) -> None:
        with suppress(OSError, UserError, ProtocolError):
            connection = dial(peer.route or peer.address or "", self._token)
            connection.send(m.Answer(ticket))
            self._serve(connection, connection.receive(HANDSHAKE_S))

    def _serve(self, connection: Connection, purpose: m.Message) -> None:
        self._opened.wait()
        if self._closed:
            return connection.close()
        match purpose:
            case m.Hello():
                connection.tell(self._hello)
                with suppress(OSError, UserError):
                    self._attend(connection, purpose, None)
                connection.close()
            case m.Answer(ticket):
                self.mailbox.put(ticket, connection)
            case _:
                if isinstance(purpose, m.Pipe | m.Follow | m.Sound):
                    self._attach(purpose.sender, connection)
                self._owner.serve(connection, purpose)

    def _attend(self, connection: Connection, hello: m.Message, route: str | None) -> bool:
        """Listen until the connection ends. False means that the other end is no part of this run."""
        host = connection.socket.getpeername()[0]
        if not isinstance(hello, m.Hello):
            return False
        if hello.run != self._hello.run:
            self._warn_of(hello, host)
            return False
        address = hello.address and addresses.as_seen_from(hello.address, host)
        with self._lock:
            for known in filter(None, (address, route)):
                self._book.note(known, hello.member.id, time.monotonic())
            if self._closed or hello.member.id == self._hello.member.id:
                return True
            peer = self._peers.setdefault(hello.member.id, _Peer(hello.member, host, address))
            peer.route = route or peer.route
            peer.controls.append(connection)
            peer.sockets.add(connection.socket)
        try:
            connection.favour()
            self._owner.met(peer.member, host)
            self.tell(m.Peers(self.live_addresses))
            while True:
                self._hear(peer, connection.receive(None), connection)
        except (OSError, ProtocolError, UserError) as error:
            # Both of a pair go, so that the two ends agree on whether they are in touch.
            with self._lock:
                if self._peers.get(peer.member.id) is not peer:
                    return True
                self.drop(peer.member.id)
                del self._peers[peer.member.id]
            self._owner.parted(peer.member, describe(error))
        return True

    def _hear(self, peer: _Peer, message: m.Message, connection: Connection) -> None:
        match message:
            case m.Status():
                self._owner.heard(peer.member, message)
            case m.Bulletin():
                self._owner.read(peer.member, message, seconds_since_data(connection.socket))
            case m.Peers(found):
                # A newcomer calls everybody, so the others need call it only if it cannot.
                found = [addresses.as_seen_from(address, peer.host) for address in found]
                self.look_at(found, after_s=0.0 if peer.route and len(self._peers) == 1 else 1.0)
            case m.CallBack(ticket):
                _in_background(self._call_back, peer, ticket)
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
            self._report("refused", message, island=hello.member.name, address=host)


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="atoll-mesh", daemon=True).start()
