import socket
from contextlib import contextmanager

import msgspec
import pytest
from channels import channel_pair
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.core.errors import ProtocolError
from atoll.net import messages as m
from atoll.net.transport.channel import MAX_MESSAGE_BYTES

MEMBER = m.Member("0a", "désk", "1b")
MESSAGES = [
    m.Hello(MEMBER, "run", "127.0.0.1:7600"),
    m.FileOffer("desk", {"lr": 0.1, "nested": [{"a": None}]}, {"model/weights": m.FileInfo("0" * 64, 5)}, []),
    m.FileData(b"\0\xff" * 20, True),
    m.Status(3, m.Phase.TRAINING, proposal=m.Proposal("00000001-ab", 7, "0a", [MEMBER], [1])),
    m.StreamItem(b"header", 12),
]


def frame(body):
    return b"\0" + len(body).to_bytes(4) + body


@contextmanager
def reading(data, then_hang_up=True):
    with channel_pair() as (sender, receiver):
        sender.stream.write(data)
        if then_hang_up:
            sender.socket.shutdown(socket.SHUT_WR)
        yield receiver


def test_frames_keep_their_content_and_order():
    with reading(b"".join(frame(msgspec.msgpack.encode(message)) for message in MESSAGES)) as connection:
        assert [connection.receive() for _ in MESSAGES] == MESSAGES


@settings(max_examples=300)
@given(st.sampled_from(MESSAGES), st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=3))), st.booleans())
def test_a_damaged_frame_gives_a_valid_message_or_a_known_error(message, edits, keep_length_true):
    body = msgspec.msgpack.encode(message)
    data = bytearray(body if keep_length_true else frame(body))
    for at, replacement in edits:
        data[at : at + 1] = replacement
    with reading(frame(data) if keep_length_true else data) as connection:
        try:
            assert isinstance(connection.receive(), m.IslandMessage)
        except (ProtocolError, ConnectionError):
            assert edits


@pytest.mark.parametrize(
    "data",
    [
        b"\0" + (MAX_MESSAGE_BYTES + 1).to_bytes(4),
        b"\7" + bytes(4),
        frame(b""),
        frame(msgspec.msgpack.encode(["Unknown"])),
        frame(msgspec.msgpack.encode(m.FileRequest("../name", 0))),
        frame(msgspec.msgpack.encode(m.FileRequest("0" * 64, -1))),
        frame(b"\x95\xa9FileOffer\xa1a\x81\xa1a" + b"\x91" * 20_000),
        frame(b"\x95\xa9FileOffer\xa1a\x81\xa1a\x81\x80\x01\x80\x90"),
        frame(
            msgspec.msgpack.encode(
                [
                    "Status",
                    0,
                    0,
                    0,
                    0,
                    "",
                    "",
                    0,
                    0,
                    "",
                    dict(zip(m.Proposal.__struct_fields__, ["", 0, "", [], []], strict=False)),
                ]
            )
        ),
    ],
    ids=["oversized", "unknown kind", "empty", "unknown", "bad hash", "negative", "too deep", "map as a key", "no hub"],
)
def test_a_frame_that_breaks_the_rules_is_refused(data):
    with reading(data, then_hang_up=False) as connection, pytest.raises(ProtocolError):
        connection.receive()


def test_a_frame_that_stalls_misses_its_deadline():
    with reading(frame(b"abc")[:-1], then_hang_up=False) as connection, pytest.raises(TimeoutError):
        connection.receive(0.02)
