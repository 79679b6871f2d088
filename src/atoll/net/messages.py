"""The messages between islands, apart from tensors. Any change here needs a new `VERSION` in the handshake."""

import functools
import operator
from enum import Enum
from typing import Annotated, Any

from msgspec import Meta, Struct, msgpack

from atoll.core.errors import UserError
from atoll.net.transport.channel import WireProtocol

Count = Annotated[int, Meta(ge=0)]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Id = Annotated[str, Meta(pattern=r"\A[0-9a-z-]{0,64}\Z")]
Name = Annotated[str, Meta(min_length=1, max_length=80)]
Address = Annotated[str, Meta(max_length=300)]
Endpoint = Annotated[str, Meta(pattern=r"\A[\[\]0-9A-Za-z.:%_-]{0,80}\Z")]
"""A numeric address, which identifies a network path."""
MAX_PATHS = 8


def check_island_name(name: str) -> str:
    """Names reach terminals and logs on other machines."""
    if not (0 < len(name) <= 64 and name.isprintable()):
        raise UserError(f"--name {name!r} must be 1 to 64 printable characters.")
    return name


class FileInfo(Struct, frozen=True):
    sha256: Digest
    size: Count


class FilePiece(Struct, frozen=True, array_like=True):
    """A range of a file's bytes, and its hash."""

    start: Count
    stop: Count
    sha256: Digest


class Member(Struct, frozen=True):
    id: Id
    """New with each process, so that nothing said by an earlier one can count for it."""
    name: Name
    machine: Id
    """Equal for the islands that one command started."""
    founder: bool = False
    """It was started with the model and the data, and not with `--join`."""
    spare: bool = False
    """Another island writes its machine's run folder."""
    gpu: str | None = None
    """The UUID of its CUDA device."""


class Proposal(Struct, frozen=True):
    """A proposed generation: a fixed set of islands that train together until one joins or leaves.

    It carries each member's status counter, so an outdated proposal is ignored.
    """

    generation: Id
    step: Count
    hub: Id
    """The island that proposed it. Only the hub has to be connected to every member."""
    members: list[Member]
    """By rank. In an all-reduce, each sends to the one before it."""
    status_counters: list[Count]
    detours: list[tuple[Id, Id, Id]] = []
    """Two members, and a third that carries their tensors."""

    def __post_init__(self) -> None:
        ids = {member.id for member in self.members}
        named = {self.hub, *(member for detour in self.detours for member in detour)}
        if not (len(ids) == len(self.members) == len(self.status_counters) and named <= ids):
            raise ValueError("its members do not add up")


class Phase(Enum):
    LOADING = 0
    BEHIND = 1
    """It needs another island's state before it can train."""
    READY = 2
    TRAINING = 3
    DONE = 4
    """It has completed the generation's last exchange, and keeps the link open for those that have not."""
    FINISHED = 5
    GONE = 6


class IslandMessage(Struct, frozen=True, tag=True, array_like=True):
    pass


# The first message on a connection says what it is for.


class Hello(IslandMessage, frozen=True):
    """Both ends of a control connection send this."""

    member: Member
    run: str
    address: Address | None
    """Where it listens. A host of 0.0.0.0 or :: stands for the one that this connection comes from."""
    other_addresses: Annotated[list[Address], Meta(max_length=MAX_PATHS - 1)] = []
    """Further addresses of the same listener."""
    dialed: Endpoint = ""
    """The address that the caller has dialed."""


class JoinQuery(IslandMessage, frozen=True):
    """From a joiner that does not know the run yet. The answer is a `FileOffer`."""

    name: str
    may_rename: bool


class FileRequest(IslandMessage, frozen=True):
    """Send this file, from `offset` to its end, as `FileData`s. More requests may follow."""

    sha256: Digest
    offset: Count


class OpenFiles(IslandMessage, frozen=True):
    """Requests for files follow. It has no answer."""


class PieceListRequest(IslandMessage, frozen=True):
    """Say how this safetensors file is cut into pieces. The answer is a `PieceList`."""

    sha256: Digest


class RangesRequest(IslandMessage, frozen=True):
    """Send each range of this file as `FileData`s, and then an empty one. Of a range that is not there, only that."""

    sha256: Digest
    ranges: list[tuple[Count, Count]]


class PipeRequest(IslandMessage, frozen=True):
    """From here on, this connection carries the tensors between two members. `sender` may be one in between."""

    sender: Id
    generation: Id
    source: Id
    target: Id
    paths: Annotated[list[Endpoint], Meta(max_length=MAX_PATHS)] = []
    """If there are several, it carries a part of them, as the path with this `index`."""
    index: Count = 0

    def __post_init__(self) -> None:
        if self.index >= max(len(self.paths), 1) or len({*self.paths}) < len(self.paths):
            raise ValueError("its paths do not add up")


class FollowRequest(IslandMessage, frozen=True):
    """`sender` wants this island's state, and then every change to it."""

    sender: Id


class BandwidthRequest(IslandMessage, frozen=True):
    """`sender` wants to time the link to this island, by a stream of noise."""

    sender: Id
    inward: bool
    """Whether the stream goes to `sender`."""


class CallBackAnswer(IslandMessage, frozen=True):
    """The answer to a `CallBack`. The other end now says what the connection is for."""

    ticket: Id


# Answers.


class FileOffer(IslandMessage, frozen=True):
    name: Name
    settings: dict[str, Any]
    files: dict[str, FileInfo]
    addresses: list[Address]


class FileData(IslandMessage, frozen=True):
    data: bytes
    compressed: bool


class PieceList(IslandMessage, frozen=True):
    pieces: list[FilePiece]
    """Empty if the file cannot be cut."""


class Rejection(IslandMessage, frozen=True):
    reason: str


# On a control connection.


class Status(IslandMessage, frozen=True):
    """The membership protocol's only message. It is sent whenever it changes, and again as the heartbeat."""

    serial: Count = 0
    phase: Phase = Phase.LOADING
    status_counter: Count = 0
    """Incremented whenever the island becomes ready, or stops being ready."""
    step: Count = 0
    history: Id = ""
    """The last generation whose state it shares."""
    generation: Id = ""
    """The last generation that it entered."""
    min_islands: Count = 1
    """How many islands must gather for the first step; 0 once the run is under way."""
    num_peers: Count = 0
    """How many islands it is connected to."""
    trouble: str = ""
    """Why the others should go on without it."""
    proposal: Proposal | None = None


class TelemetryMessage(IslandMessage, frozen=True):
    """Entries of the run's recording. They travel here because this connection works while a collective hangs."""

    lines: list[bytes]
    stamp: float
    """The sender's clock."""
    echo: float | None
    """The receiver's last stamp, plus the time for which the sender has held it."""


class Peers(IslandMessage, frozen=True):
    addresses: list[Address]


class CallBack(IslandMessage, frozen=True):
    """The sender cannot open connections to this island, so it asks for one."""

    ticket: Id
    path: Endpoint = ""
    """One that this island has `dialed` before."""


class Publish(IslandMessage, frozen=True):
    """A value for torch's rendezvous, between islands on one machine."""

    generation: Id
    key: str
    value: bytes


# After `FollowRequest`.


class LatencyProbe(IslandMessage, frozen=True):
    """Send a `StreamItem` of this size, to be timed."""

    size: Annotated[int, Meta(ge=0, le=1 << 24)]


class StreamBegin(IslandMessage, frozen=True):
    bytes_per_s: Annotated[float, Meta(gt=0)]


class StreamItem(IslandMessage, frozen=True):
    """`size` bytes follow, outside any frame."""

    header: bytes
    size: Count


DECODER = msgpack.Decoder(functools.reduce(operator.or_, IslandMessage.__subclasses__()))
TRAINING = WireProtocol("train", DECODER)
