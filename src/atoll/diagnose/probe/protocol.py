"""What the islands of a probe say to each other. A change here, or in the results, raises the handshake's `VERSION`."""

import functools
import operator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from atoll.diagnose.probe.results import MAX_ISLANDS, Hardware, Rate, Result, Seconds, Text
from atoll.net import messages as m
from atoll.net.transport.channel import Channel, WireProtocol, unexpected

N = TypeVar("N", bound="Note")


class Note(Struct, frozen=True, tag=True):
    pass


# The first note on a connection says what it is for.


class Join(Note, frozen=True):
    """To the first island. The answer is `Welcome`, or a goodbye with the reason."""

    id: m.Id
    name: m.Name
    may_rename: bool
    machine: m.Id
    num_islands: Annotated[int, Meta(ge=1, le=MAX_ISLANDS)]
    """On that machine."""
    address: m.Address


class Knock(Note, frozen=True):
    """The island with this id answers with the same note."""

    id: m.Id


class Visit(Note, frozen=True):
    """For the pair test with this ticket."""

    ticket: m.Id


# Between the first island and each other one.


class Welcome(Note, frozen=True):
    name: m.Name
    timeout_s: Annotated[float, Meta(ge=0.2, le=86400)]


class Target(Struct, frozen=True):
    id: m.Id
    address: m.Address | None
    """None stands for the address at which the receiver has joined."""


class Call(Note, frozen=True):
    """Knock at these ports. The answer is `Called`."""

    targets: Annotated[list[Target], Meta(max_length=MAX_ISLANDS)]


class Called(Note, frozen=True):
    errors: Annotated[list[Text | None], Meta(max_length=MAX_ISLANDS)]


class Examine(Note, frozen=True):
    pass


class Examined(Note, frozen=True):
    hardware: Hardware


class Meet(Note, frozen=True):
    """Do a pair test. With no `target`, the partner calls. The answer is `Met`."""

    ticket: m.Id
    target: Target | None


class Inflow(Struct, frozen=True):
    bytes_per_s: Rate
    round_trip_s: Seconds


class Met(Note, frozen=True):
    inflow: Inflow | None
    error: Text | None = None
    wrong: Text | None = None
    """What was wrong with the product that the island then computed."""


class Done(Note, frozen=True):
    result: Result


PROBING = WireProtocol("probe", msgspec.msgpack.Decoder(functools.reduce(operator.or_, Note.__subclasses__())))
PAIR_TEST = WireProtocol("probe", m.DECODER)
"""After a `Visit`: the stream with which training times a link."""


def expect(kind: type[N], note: Note) -> N:
    if not isinstance(note, kind):
        raise unexpected(note)
    return note


def ask(channel: Channel, note: Note, timeout_s: float) -> Note:
    channel.send(note)
    return channel.receive(timeout_s)
