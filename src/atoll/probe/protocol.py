"""The messages between the islands of a probe. The first island, which listens, is the coordinator.

A change here, or in the results, must raise the handshake's `VERSION`. Class and field names go over the wire.
"""

import functools
import operator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from atoll.config.probe import MAX_ISLANDS
from atoll.diagnose.probe_results import Hardware, ProbeResult, Rate, Seconds, Text
from atoll.net.messages import DECODER, Address, Id, Name
from atoll.net.transport.channel import Channel, WireProtocol, unexpected

MessageT = TypeVar("MessageT", bound="ProbeMessage")
Fallbacks = Annotated[list[Address], Meta(max_length=2)]
"""With `--relay`: an island's own address as any machine would write it, and then its address at the relay."""


class ProbeMessage(Struct, frozen=True, tag=True):
    pass


# The first message on a connection says what it is for.


class Join(ProbeMessage, frozen=True):
    """To the coordinator. The answer is `Welcome`, or a goodbye with the reason."""

    id: Id
    name: Name
    may_rename: bool
    machine: Id
    num_islands: Annotated[int, Meta(ge=1, le=MAX_ISLANDS)]
    """How many islands that machine has."""
    address: Address
    fallbacks: Fallbacks = []


class ReachabilityCheck(ProbeMessage, frozen=True):
    """The island with this id answers with the same message."""

    id: Id


class PairConnection(ProbeMessage, frozen=True):
    """For the pair test with this ticket."""

    ticket: Id


# Between the coordinator and each island.


class Welcome(ProbeMessage, frozen=True):
    name: Name
    timeout_s: Annotated[float, Meta(ge=0.2, le=86400)]


class Target(Struct, frozen=True):
    id: Id
    address: Address | None
    """None stands for the address at which the receiver has joined."""
    fallbacks: Fallbacks = []


class Dial(ProbeMessage, frozen=True):
    """Check that these islands can be reached. The answer is `Dialed`."""

    targets: Annotated[list[Target], Meta(max_length=MAX_ISLANDS)]


class Dialed(ProbeMessage, frozen=True):
    errors: Annotated[list[Text | None], Meta(max_length=MAX_ISLANDS)]
    """For each target, None if it answered."""
    relayed: Annotated[list[Id], Meta(max_length=MAX_ISLANDS)] = []
    """The targets that answered only through the relay."""


class MeasureHardware(ProbeMessage, frozen=True):
    pass


class HardwareMeasured(ProbeMessage, frozen=True):
    hardware: Hardware


class RunPairTest(ProbeMessage, frozen=True):
    """Run a pair test. With no `target`, the partner connects. The answer is `PairTestDone`."""

    ticket: Id
    target: Target | None


class Inflow(Struct, frozen=True):
    """A link as its receiving end has timed it."""

    bytes_per_s: Rate
    round_trip_s: Seconds


class PairTestDone(ProbeMessage, frozen=True):
    inflow: Inflow | None
    error: Text | None = None
    wrong: Text | None = None
    """What was wrong with the matmul that the island then computed."""


class ProbeDone(ProbeMessage, frozen=True):
    result: ProbeResult


PROBING = WireProtocol("probe", msgspec.msgpack.Decoder(functools.reduce(operator.or_, ProbeMessage.__subclasses__())))
PAIR_TEST = WireProtocol("probe", DECODER)
"""After a `PairConnection`: the stream with which training times a link."""


def expect(message_type: type[MessageT], message: ProbeMessage) -> MessageT:
    if not isinstance(message, message_type):
        raise unexpected(message)
    return message


def request(channel: Channel, message: ProbeMessage, timeout_s: float) -> ProbeMessage:
    channel.send(message)
    return channel.receive(timeout_s)
