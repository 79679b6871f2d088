"""Every connection starts with a TLS 1.3 handshake. Inside it, both ends prove the token without sending it.

    caller:   version, verb, nonce, proof
    listener: version, verb, nonce, proof (or zeros, if the caller's proof was wrong)

A proof is an HMAC, keyed by the token, of the listener's certificate and of what has been said so far. A machine in the
middle must show a certificate of its own, so the proofs that it passes on fail. The caller goes first, so a stranger
who connects gets nothing to test guesses against. This exchange must stay the same in every version of the protocol,
so that two versions can tell each other apart.

A relay could pose as the listener to get a caller's proof, so through a relay the key is the stretched token.
"""

import hmac
import secrets
import socket
import struct
import time
from typing import NamedTuple

from atoll.core.errors import ProtocolError, UserError
from atoll.net import address as addresses
from atoll.net.relay import client as relay_client
from atoll.net.relay.protocol import Call
from atoll.net.transport import sockets
from atoll.net.transport.certificate import ALPN, ListenerIdentity, caller_context, hash_certificate
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.net.transport.tls import PlainTextPeer, TlsStream
from atoll.net.transport.token import kept_token, stretched

VERSION = 8
"""Raise it with any change to the messages of training, serving or the probe, or to their order."""
HANDSHAKE_S = 30.0

_GREETING = struct.Struct("!I12s32s")
_PROOF_BYTES = 32
_TLS_HANDSHAKE_RECORD = b"\x16"
_TLS_HEADER_BYTES = 5
# RFC 7301: the extension's number, then the lengths of the extension, of its list of names, and of the one name.
_ALPN_EXTENSION = struct.pack("!HHHB", 16, len(ALPN) + 3, len(ALPN) + 1, len(ALPN)) + ALPN.encode()


class _Greeting(NamedTuple):
    version: int
    verb: str

    def pack(self) -> bytes:
        return _GREETING.pack(self.version, self.verb.encode(), secrets.token_bytes(32))

    @classmethod
    def unpack(cls, data: bytes) -> "_Greeting":
        version, verb, _nonce = _GREETING.unpack(data)
        return cls(version, verb.rstrip(b"\0").decode(errors="replace"))


def sign(token: str, text: bytes) -> bytes:
    """Proof that whoever made it holds the token."""
    return hmac.digest(token.encode(errors="surrogateescape"), text, "sha256")


def opens_a_channel(first_bytes: bytes) -> bool | None:
    """For a port that also serves HTTP or HTTPS: whether a connection that starts like this comes from `dial`.

    None means that more bytes are needed to tell.
    """
    if not first_bytes.startswith(_TLS_HANDSHAKE_RECORD):
        return False
    record_bytes = _TLS_HEADER_BYTES + int.from_bytes(first_bytes[3:_TLS_HEADER_BYTES])
    if len(first_bytes) < record_bytes:
        return None
    return _ALPN_EXTENSION in first_bytes


def dial(
    address: str, token: str | None, protocol: WireProtocol, connect_s: float = 10.0, answer_s: float = HANDSHAKE_S
) -> Channel:
    """A channel to a listener that has proved the token. Raises `OSError` if there is no answer.

    `address` is `HOST:PORT` or a `RelayAddress`. With no `token`, it tries the one that a listener of the same user has
    generated for that port.
    """
    sock = _connect(address, token, protocol.verb, connect_s)
    try:
        sockets.tune(sock)
        deadline = time.monotonic() + answer_s
        stream = TlsStream(sock, caller_context())
        certificate_hash = hash_certificate(_start_tls(stream, address, deadline))
        # Only now, since a listener writes its token before it answers.
        secret = token or kept_token(addresses.split(address, "--join")[1]) or ""
        key = _proof_key(secret, sock)
        greeting = _Greeting(VERSION, protocol.verb).pack()
        transcript = certificate_hash + greeting
        stream.write(greeting + sign(key, b"caller" + transcript))
        reply, proof = _read_greeting(stream, deadline)
        if not (secret and hmac.compare_digest(proof, sign(key, b"listener" + transcript + reply))):
            problem = "has another token" if token else "needs a token"
            raise UserError(
                f"The run at {address} {problem}. Paste the join command that it printed, "
                "or set ATOLL_TOKEN to the same value on both machines."
            )
        _check_listener(_Greeting.unpack(reply), protocol.verb, address)
    except BaseException:
        sock.close()
        raise
    return Channel(stream, protocol, secret)


def answer(sock: socket.socket, identity: ListenerIdentity, token: str, protocol: WireProtocol) -> Channel:
    """The listener's half of `dial`. Raises `ProtocolError` for a caller that is refused."""
    sockets.tune(sock)
    deadline = time.monotonic() + HANDSHAKE_S
    stream = TlsStream(sock, identity.context)
    stream.handshake(deadline)
    greeting, proof = _read_greeting(stream, deadline)
    transcript = identity.certificate_hash + greeting
    key = _proof_key(token, sock)
    if not hmac.compare_digest(proof, sign(key, b"caller" + transcript)):
        stream.write(bytes(_GREETING.size + _PROOF_BYTES))
        raise ProtocolError("it has the wrong token")
    reply = _Greeting(VERSION, protocol.verb).pack()
    stream.write(reply + sign(key, b"listener" + transcript + reply))
    caller = _Greeting.unpack(greeting)
    if caller.version != VERSION:
        raise ProtocolError(f"it speaks protocol version {caller.version}, and this run {VERSION}")
    if caller.verb != protocol.verb:
        raise ProtocolError(f"it runs `atoll {caller.verb}`")
    return Channel(stream, protocol, token)


def _connect(address: str, token: str | None, verb: str, connect_s: float) -> socket.socket:
    if relayed := relay_client.RelayAddress.parse(address):
        assert token
        return relay_client.connect(relayed.relay, Call(relayed.listener), token, verb, connect_s)
    return socket.create_connection(addresses.split(address, "--join"), connect_s)


def _proof_key(token: str, sock: socket.socket) -> str:
    return stretched(token) if isinstance(sock, sockets.RelayedSocket) else token


def _start_tls(stream: TlsStream, address: str, deadline: float) -> bytes:
    """Returns the listener's certificate. A damaged handshake is worth another try, but another program is not."""
    wrong_program = UserError(
        f"What answers at {address} is not an atoll run that takes joiners, or is of another release. Check the "
        "address given to --join. A server takes joiners only with --joiners."
    )
    try:
        certificate = stream.handshake(deadline)
    except PlainTextPeer:
        raise wrong_program from None
    if not certificate or stream.application_protocol != ALPN:
        raise wrong_program
    return certificate


def _read_greeting(stream: TlsStream, deadline: float) -> tuple[bytes, bytes]:
    data = bytearray(_GREETING.size + _PROOF_BYTES)
    stream.read_into(memoryview(data), deadline=deadline)
    return bytes(data[: _GREETING.size]), bytes(data[_GREETING.size :])


def _check_listener(listener: _Greeting, verb: str, address: str) -> None:
    if listener.version != VERSION:
        raise UserError(
            f"The run at {address} speaks protocol version {listener.version}, and this machine speaks "
            f"version {VERSION}. Install the same release of atoll on both."
        )
    if listener.verb != verb:
        raise UserError(
            f"What listens at {address} is `atoll {listener.verb}`, not `atoll {verb}`. "
            f"Join it with `atoll {listener.verb} --join`, or give another address."
        )
