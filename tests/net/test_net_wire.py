import socket
from contextlib import contextmanager

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.core.errors import ProtocolError
from atoll.net import messages as m
from atoll.net.wire import MAX_FRAME_BYTES, Connection

MESSAGES = [
    m.Join(m.Member("désk", False, None, "127.0.0.1:7600"), True),
    m.Offer({"lr": 0.1, "nested": [{"a": None}]}, {"model/weights": m.FileInfo("0" * 64, 5)}),
    m.Chunk(b"\0\xff" * 20, True),
    m.Left(1, 2, 3, "gone"),
]


def frame(body):
    return len(body).to_bytes(4) + body


@contextmanager
def reading(data, then_hang_up=True):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        sender.sendall(data)
        if then_hang_up:
            sender.shutdown(socket.SHUT_WR)
        with listener.accept()[0] as sock:
            yield Connection(sock)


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
            assert isinstance(connection.receive(), m.Message)
        except (ProtocolError, ConnectionError):
            assert edits


@pytest.mark.parametrize(
    "data",
    [
        (MAX_FRAME_BYTES + 1).to_bytes(4),
        frame(b""),
        frame(msgspec.msgpack.encode({"type": "Unknown"})),
        frame(msgspec.msgpack.encode(m.Fetch("../name", 0, False))),
        frame(msgspec.msgpack.encode(m.Fetch("0" * 64, -1, False))),
        frame(b"\x83\xa4type\xa5Offer\xa8settings\x81\xa1a" + b"\x91" * 20_000),
        frame(b"\x83\xa4type\xa5Offer\xa8settings\x81\xa1a\x81\x80\x01\xa5files\x80"),
    ],
    ids=["oversized", "empty", "unknown", "bad hash", "negative", "too deep", "map as a key"],
)
def test_a_frame_that_breaks_the_rules_is_refused(data):
    with reading(data, then_hang_up=False) as connection, pytest.raises(ProtocolError):
        connection.receive()


def test_a_frame_that_stalls_misses_its_deadline():
    with reading(frame(b"abc")[:-1], then_hang_up=False) as connection, pytest.raises(TimeoutError):
        connection.receive(0.02)
