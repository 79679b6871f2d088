"""What a relay and its clients say before a connection is forwarded. It does no I/O.

    relay:   MAGIC, then `Challenge` or `Refused`
    client:  a `SignedRequest`, with `Register`, `Call` or `Answer`
    relay:   after `Register`: `Listeners`, `Incoming` and `Heartbeat`, for as long as the client sends `Heartbeat`
             after `Call` or `Answer`: `Connected`, and from then on the other client's bytes

The machines of a run meet in a *room*, whose name is a public key that they derive from the token. Each request is
signed with that key, so whoever has seen the name still cannot enter. No message holds a host or a port.
A frame is two bytes of length and a body of MessagePack.
"""

import hmac
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from atoll.net.transport.token import stretched

MAGIC = b"atollrelay1\n"
"""Raise its number with any change to these messages."""
HEADER_BYTES = 2
MAX_FRAME_BYTES = 8192
MAX_LISTENERS = 256
"""In one room."""
NONCE_BYTES = 16
HEARTBEAT_S = 0.5
ANSWER_S = 10.0
"""How long either side may take over its part of a request."""

T = TypeVar("T")
Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,24}\Z")]


class RelayMessage(Struct, frozen=True, tag=True, array_like=True):
    pass


class Register(RelayMessage, frozen=True):
    """Take calls under this id, for as long as this connection lasts."""

    listener: Id
    is_first: bool
    """Whether this machine started the run."""


class Call(RelayMessage, frozen=True):
    listener: Id | None
    """None stands for the run's first machine, or for any other if that is gone."""


class Answer(RelayMessage, frozen=True):
    """This connection is for the caller that `Incoming` announced."""

    ticket: Id


Request = Register | Call | Answer


class SignedRequest(RelayMessage, frozen=True):
    room: Annotated[bytes, Meta(min_length=32, max_length=32)]
    request: Request
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


class Challenge(RelayMessage, frozen=True):
    nonce: Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]


class Refused(RelayMessage, frozen=True):
    reason: Annotated[str, Meta(pattern=r"\A[ -~]{1,300}\Z")]
    """A clause that reaches the user's terminal."""


class Listeners(RelayMessage, frozen=True):
    """Who is registered in the room. It is sent after `Register`, and after each change."""

    ids: Annotated[list[Id], Meta(max_length=MAX_LISTENERS)]


class Incoming(RelayMessage, frozen=True):
    ticket: Id


class Connected(RelayMessage, frozen=True):
    pass


class Heartbeat(RelayMessage, frozen=True):
    pass


_DECODER = msgspec.msgpack.Decoder(SignedRequest | Challenge | Refused | Listeners | Incoming | Connected | Heartbeat)


def encode(message: RelayMessage) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def body_size(header: bytes) -> int:
    size = int.from_bytes(header)
    if size > MAX_FRAME_BYTES:
        raise ConnectionError("a message of the relay's protocol is too long")
    return size


def decode(body: bytes) -> RelayMessage:
    try:
        return _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ConnectionError("a message of the relay's protocol is damaged") from None


def expect(message_type: type[T], message: RelayMessage) -> T:
    if isinstance(message, Refused):
        raise ConnectionRefusedError(message.reason)
    if not isinstance(message, message_type):
        raise ConnectionError("a message of the relay's protocol came out of turn")
    return message


def sign_request(request: Request, challenge: Challenge, token: str, verb: str) -> SignedRequest:
    # Imported here, since a run that uses no relay should not pay for it in memory.
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    seed = hmac.digest(stretched(token).encode(), f"room of {verb}".encode(), "sha256")
    key = Ed25519PrivateKey.from_private_bytes(seed)
    return SignedRequest(key.public_key().public_bytes_raw(), request, key.sign(_signed_text(request, challenge)))


def is_authentic(signed: SignedRequest, challenge: Challenge) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(signed.room).verify(
            signed.signature, _signed_text(signed.request, challenge)
        )
    except (InvalidSignature, ValueError):
        return False
    return True


def _signed_text(request: Request, challenge: Challenge) -> bytes:
    return MAGIC + challenge.nonce + encode(request)
