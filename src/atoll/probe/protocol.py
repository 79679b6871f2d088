"""What the islands of a probe say to each other. A change here, or in the results, raises the handshake's `VERSION`."""

import functools
import operator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from atoll.config.probe import MAX_ISLANDS
from atoll.diagnose.probe_results import Hardware, ProbeResult, Rate, Seconds, Text
from atoll.net import messages as m
from atoll.net.transport.channel import Channel, WireProtocol, unexpected

N = TypeVar("N", bound="ProbeMessage")


class ProbeMessage(Struct, frozen=True, tag=True):
    pass


# The first note on a connection says what it is for.


class Join(ProbeMessage, frozen=True):
    """To the first island. The answer is `Welcome`, or a goodbye with the reason."""

    id: m.Id
    name: m.Name
    may_rename: bool
    machine: m.Id
    num_islands: Annotated[int, Meta(ge=1, le=MAX_ISLANDS)]
    """On that machine."""
    address: m.Address


class ReachabilityCheck(ProbeMessage, frozen=True):
    """The island with this id answers with the same note."""

    id: m.Id


class PairConnection(ProbeMessage, frozen=True):
    """For the pair test with this ticket."""

    ticket: m.Id


# Between the first island and each other one.


class Welcome(ProbeMessage, frozen=True):
    name: m.Name
    timeout_s: Annotated[float, Meta(ge=0.2, le=86400)]


class Target(Struct, frozen=True):
    id: m.Id
    address: m.Address | None
    """None stands for the address at which the receiver has joined."""


class Dial(ProbeMessage, frozen=True):
    """Knock at these ports. The answer is `Dialed`."""

    targets: Annotated[list[Target], Meta(max_length=MAX_ISLANDS)]


class Dialed(ProbeMessage, frozen=True):
    errors: Annotated[list[Text | None], Meta(max_length=MAX_ISLANDS)]


class MeasureHardware(ProbeMessage, frozen=True):
    pass


class HardwareMeasured(ProbeMessage, frozen=True):
    hardware: Hardware


class RunPairTest(ProbeMessage, frozen=True):
    """Do a pair test. With no `target`, the partner calls. The answer is `PairTestDone`."""

    ticket: m.Id
    target: Target | None


class Inflow(Struct, frozen=True):
    bytes_per_s: Rate
    round_trip_s: Seconds


class PairTestDone(ProbeMessage, frozen=True):
    inflow: Inflow | None
    error: Text | None = None
    wrong: Text | None = None
    """What was wrong with the product that the island then computed."""


class ProbeDone(ProbeMessage, frozen=True):
    result: ProbeResult


PROBING = WireProtocol("probe", msgspec.msgpack.Decoder(functools.reduce(operator.or_, ProbeMessage.__subclasses__())))
PAIR_TEST = WireProtocol("probe", m.DECODER)
"""After a `PairConnection`: the stream with which training times a link."""


def expect(kind: type[N], note: ProbeMessage) -> N:
    if not isinstance(note, kind):
        raise unexpected(note)
    return note


def ask(channel: Channel, note: ProbeMessage, timeout_s: float) -> ProbeMessage:
    channel.send(note)
    return channel.receive(timeout_s)
