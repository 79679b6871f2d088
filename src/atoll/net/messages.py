"""Everything that islands say to each other, tensors apart."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from atoll.core.errors import UserError

VERSION = 1
"""Raise it with any change to these messages or to their order."""

Count = Annotated[int, Meta(ge=0)]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


def check_island_name(name: str) -> str:
    """Names reach terminals and logs on other machines."""
    if not (0 < len(name) <= 64 and name.isprintable()):
        raise UserError(f"--name {name!r} must be 1 to 64 printable characters.")
    return name


class FileInfo(Struct, frozen=True):
    sha256: Digest
    size: Count


class Member(Struct, frozen=True):
    name: str
    local: bool
    """Started by the first island, on its machine and in its network namespace."""
    gpu: str | None
    """The UUID of its CUDA device."""
    address: str | None = None
    """Where other joiners may try to reach it."""


class Message(Struct, frozen=True, tag=True):
    pass


# The first message on a connection says what it is for.


class Join(Message, frozen=True):
    """This is a guest's control connection."""

    member: Member
    may_rename: bool


class Fetch(Message, frozen=True):
    """Send this file, from `offset` to its end, as `Chunk`s. More requests may follow."""

    sha256: Digest
    offset: Count
    compress: bool


class Pipe(Message, frozen=True):
    """From here on, this connection carries the tensors between two ranks."""

    epoch: Count
    source: Count
    target: Count


class Chunk(Message, frozen=True):
    data: bytes
    compressed: bool


class Refusal(Message, frozen=True):
    """The host will not admit a guest or send a file, or a guest will not take part."""

    reason: str


# From the host to a guest, in the order of a run.


class Welcome(Message, frozen=True):
    name: str


class Offer(Message, frozen=True):
    settings: dict[str, Any]
    files: dict[str, FileInfo]


class Invitation(Message, frozen=True):
    """What the next epoch starts from. `names` and `rank` are a forecast: a member may yet drop out."""

    serial: Count
    settings: dict[str, Any]
    files: dict[str, FileInfo]
    names: list[str]
    rank: Count


class Connect(Message, frozen=True):
    """Connect to these members. Until `Commit`, a later one replaces this."""

    epoch: Count
    members: list[Member]
    rank: Count


class CallBack(Message, frozen=True):
    """Rank `peer` cannot reach you. Open a `Pipe` to the host, which will join it to theirs."""

    epoch: Count
    peer: Count


class Commit(Message, frozen=True):
    epoch: Count


class Finish(Message, frozen=True):
    error: str | None


# From a guest to the host.


class Ready(Message, frozen=True):
    pass


class Accept(Message, frozen=True):
    serial: Count


class Connected(Message, frozen=True):
    epoch: Count


class Goodbye(Message, frozen=True):
    pass


# From any member to all the others, through the host.


class Publish(Message, frozen=True):
    """A value for torch's rendezvous."""

    epoch: Count
    key: str
    value: bytes


class Left(Message, frozen=True):
    """`rank` is done with the epoch, in which no more than the first `num_collectives` can complete."""

    epoch: Count
    rank: Count
    num_collectives: Count
    reason: str
