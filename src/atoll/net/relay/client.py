"""Connections to and through a relay. They are plain sockets, on which the usual handshake then runs end to end."""

import socket
from typing import NamedTuple

from atoll.net import address as addresses
from atoll.net.relay import protocol as p
from atoll.net.transport.sockets import RelayedSocket, tune

_SCHEME = "relay://"


class RelayAddress(NamedTuple):
    """A listener behind a relay. As text, it can be dialed like a `HOST:PORT`."""

    relay: str
    listener: str | None = None
    """None stands for the run's first machine, or for any other if that is gone."""

    def __str__(self) -> str:
        return f"{_SCHEME}{self.relay}/{self.listener}" if self.listener else f"{_SCHEME}{self.relay}"

    @classmethod
    def parse(cls, address: str) -> "RelayAddress | None":
        """None for a direct address."""
        if not address.startswith(_SCHEME):
            return None
        relay, _, listener = address.removeprefix(_SCHEME).partition("/")
        return cls(relay, listener or None)


def send_request(relay: str, request: p.Request, token: str, verb: str, connect_s: float) -> RelayedSocket:
    """A connection on which the relay's answer comes next. Raises `OSError`."""
    sock = RelayedSocket(fileno=socket.create_connection(addresses.split(relay, "--relay"), connect_s).detach())
    try:
        sock.settimeout(connect_s)
        tune(sock)
        _read_magic(sock)
        challenge = p.expect(p.Challenge, receive(sock))
        sock.sendall(p.encode(p.sign_request(request, challenge, token, verb)))
    except BaseException:
        sock.close()
        raise
    return sock


def connect(relay: str, request: p.Call | p.Answer, token: str, verb: str, connect_s: float) -> RelayedSocket:
    """A connection whose other end is another machine. Raises `OSError`."""
    sock = send_request(relay, request, token, verb, connect_s)
    try:
        sock.settimeout(p.ANSWER_S + connect_s)
        p.expect(p.Connected, receive(sock))
    except BaseException:
        sock.close()
        raise
    return sock


def receive(sock: socket.socket) -> p.RelayMessage:
    """It reads nothing beyond the message, since the other machine's bytes may follow."""
    return p.decode(_read(sock, p.body_size(_read(sock, p.HEADER_BYTES))))


def _read_magic(sock: socket.socket) -> None:
    try:
        magic = _read(sock, len(p.MAGIC))
    except TimeoutError:
        raise ConnectionError("what listens there does not answer as `atoll relay` does") from None
    if magic != p.MAGIC:
        raise ConnectionError("what listens there is not `atoll relay`, or is of another release")


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = sock.recv(size - len(data))
        if not part:
            raise ConnectionError("the relay closed the connection")
        data += part
    return data
