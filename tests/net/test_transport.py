"""The encrypted stream, the handshake and the channel, on real sockets."""

import queue
import random
import select
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
from channels import channel_pair, identity, stream_pair
from proxy import Proxy

from atoll.core.errors import UserError
from atoll.net import messages as m
from atoll.net.address import join, split
from atoll.net.transport import handshake, sockets, tls
from atoll.net.transport.certificate import caller_context, hash_certificate
from atoll.net.transport.channel import PeerLeft
from atoll.net.transport.handshake import dial, opens_a_channel
from atoll.net.transport.listener import Listener
from atoll.net.transport.roster import Roster

TOKEN = "a secret for tests"


class Port:
    """A listener that keeps the channels it admits and the refusals it reports."""

    def __init__(self, stack):
        sock = socket.create_server(("127.0.0.1", 0))
        self.address = join(*sock.getsockname())
        self.admitted = queue.Queue()
        self.refusals = queue.Queue()

        def serve(channel, message):
            stack.callback(channel.close)
            self.admitted.put((channel, message))

        listener = Listener(sock, TOKEN, m.TRAINING, serve, lambda _, message, **__: self.refusals.put(message))
        stack.callback(listener.close)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def port(stack):
    return Port(stack)


def serve_once(stack, work):
    """The address of a port whose first connection goes to `work`."""
    sock = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def run():
        with suppress(OSError), sock.accept()[0] as connection:
            work(connection)

    threading.Thread(target=run, daemon=True).start()
    return join(*sock.getsockname())


@pytest.mark.parametrize("seed", range(4))
def test_bytes_arrive_as_written_however_they_are_cut_while_both_ends_read_and_write(seed):
    def sizes(draw, total):
        while total:
            size = min(total, draw.choice([1, 5, 1000, 16_384, 16_385, 300_000, 2_000_000]))
            total -= size
            yield size

    def write(stream, data, draw):
        rest = memoryview(data)
        for size in sizes(draw, len(data)):
            draw.choice([stream.write, stream.write_nowait])(rest[: size // 2], rest[size // 2 : size])
            rest = rest[size:]
        stream.write()

    def read(stream, total, draw):
        rest = memoryview(data := bytearray(total))
        for size in sizes(draw, total):
            stream.read_into(rest[:size], timeout_s=30)
            rest = rest[size:]
        return data

    sent = [random.Random(seed + end).randbytes(6_000_000) for end in range(2)]
    with stream_pair() as streams, ThreadPoolExecutor(4) as pool:
        writes = [pool.submit(write, *each, random.Random(seed)) for each in zip(streams, sent, strict=True)]
        reads = [pool.submit(read, stream, 6_000_000, random.Random(-seed - 1)) for stream in reversed(streams)]
        assert [each.result() for each in reads] == sent
        assert [each.result() for each in writes] == [None, None]


def test_bytes_that_were_taken_from_the_socket_count_as_readable():
    with stream_pair() as (sender, receiver):
        sender.write(b"ab")
        receiver.read_into(first := memoryview(bytearray(1)), timeout_s=30)
        assert receiver.wait_readable(0) and receiver.read_nowait(first) == 1 and first == b"b"
        assert not receiver.wait_readable(0)


def test_a_flipped_bit_anywhere_in_a_record_ends_the_connection_and_delivers_nothing(port, stack, monkeypatch):
    monkeypatch.setattr(tls, "RECORD_S", 0.2)
    proxy = stack.enter_context(closing(Proxy(port.address)))
    # A record has a header of 5 bytes, which holds its length, and ends with a tag of 16.
    for position in [0, 1, 2, 3, 4, 5, 9, 20, -16, -1]:
        caller = stack.enter_context(closing(dial(proxy.address, TOKEN, m.TRAINING)))
        caller.send(m.CallBackAnswer("first"))
        listener, _ = port.admitted.get(timeout=30)
        proxy.flip_a_bit(at=position)
        caller.send(m.CallBackAnswer("second"))
        with pytest.raises(ConnectionError):
            listener.receive(30)
        with pytest.raises(ConnectionError):
            caller.receive(30)


def test_a_machine_in_the_middle_with_a_certificate_of_its_own_fails_the_proof(port, stack):
    def pass_on(connection):
        with (
            identity().context.wrap_socket(connection, server_side=True) as near,
            caller_context().wrap_socket(socket.create_connection(split(port.address, ""))) as far,
        ):
            far.sendall(near.recv(4096))
            near.sendall(far.recv(4096))

    with pytest.raises(UserError, match="another token"):
        dial(serve_once(stack, pass_on), TOKEN, m.TRAINING)
    assert "wrong token" in port.refusals.get(timeout=30) and port.admitted.empty()


def test_a_listener_without_the_token_is_not_trusted_and_does_not_get_it(stack):
    heard = []

    def echo(connection):
        with identity().context.wrap_socket(connection, server_side=True) as near:
            heard.append(near.recv(4096))
            near.sendall(heard[0])

    with pytest.raises(UserError, match="another token"):
        dial(serve_once(stack, echo), TOKEN, m.TRAINING)
    assert heard and TOKEN.encode() not in heard[0]


def test_a_caller_without_the_token_gets_only_zeros_over_tls_1_3(port):
    with caller_context().wrap_socket(socket.create_connection(split(port.address, ""), 30)) as caller:
        assert caller.version() == "TLSv1.3"
        caller.sendall(bytes(80))
        assert caller.recv(4096) == bytes(80) and not caller.recv(4096)


def test_older_tls_is_refused(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with socket.create_connection(split(port.address, ""), 30) as sock, pytest.raises(OSError):
        context.wrap_socket(sock)


def test_each_listener_has_a_certificate_of_its_own(stack):
    assert len({ssl.get_server_certificate(split(Port(stack).address, "")) for _ in range(2)}) == 2


def test_a_silent_caller_is_cut_off(port, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_S", 0.05)
    with socket.create_connection(split(port.address, ""), timeout=20) as sock:
        assert sock.recv(1) == b""


def test_both_ends_name_a_difference_of_version(port, monkeypatch):
    own = handshake.VERSION
    deadline = time.monotonic() + 30
    # By hand, since `dial` and the listener share this process and so its version.
    with socket.create_connection(split(port.address, ""), 30) as sock:
        stream = tls.TlsStream(sock, caller_context())
        certificate_hash = hash_certificate(stream.handshake(deadline))
        greeting = handshake._Greeting(99, "train").pack()
        stream.write(greeting + handshake.sign(TOKEN, b"caller" + certificate_hash + greeting))
        reply = handshake._Greeting.unpack(handshake._read_greeting(stream, deadline)[0])
    assert f"version 99, and this run {own}" in port.refusals.get(timeout=30)
    monkeypatch.setattr(handshake, "VERSION", 99)
    with pytest.raises(UserError, match=f"version {own}, and this machine speaks version 99"):
        handshake._check_listener(reply, "train", port.address)


@pytest.mark.parametrize("opening", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b"SSH-2.0-x\r\n", b"atoll\r\n\0" + bytes(32)])
def test_another_program_or_an_unencrypted_release_is_named_at_once(stack, opening):
    with pytest.raises(UserError, match="not an atoll run"):
        dial(serve_once(stack, lambda sock: (sock.recv(4096), sock.sendall(opening))), TOKEN, m.TRAINING)


def test_a_caller_is_told_from_an_https_client_by_its_first_record():
    def client_hello(context):
        outgoing = ssl.MemoryBIO()
        with pytest.raises(ssl.SSLWantReadError):
            context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="atoll-channel").do_handshake()
        return outgoing.read()

    ours = client_hello(caller_context())
    assert opens_a_channel(ours) is True
    assert {opens_a_channel(ours[:size]) for size in range(1, len(ours))} == {None}
    assert opens_a_channel(client_hello(ssl.create_default_context())) is False
    assert opens_a_channel(b"G") is False


def test_posts_wait_for_nobody_and_pass_those_of_low_priority():
    with channel_pair() as (sender, receiver):
        bulk = [m.FileData(bytes([number]) * 2**21, False) for number in range(24)]
        for message in bulk:
            sender.post_low_priority(message)
        sender.post(m.StreamItem(b"urgent", 3), b"raw")
        received = []
        while not isinstance(message := receiver.receive(30), m.StreamItem):
            received.append(message)
        receiver.read_raw(raw := memoryview(bytearray(3)))
        assert raw == b"raw" and len(received) < len(bulk)
        received += [receiver.receive(30) for _ in bulk[len(received) :]]
        assert received == bulk


def test_heartbeats_tell_a_quiet_peer_from_a_frozen_one():
    with channel_pair() as (quiet, watcher):
        quiet.start_heartbeats(0.02, 1.0)
        watcher.start_heartbeats(0.02, 1.0)
        threading.Timer(1.5, quiet.post, [m.CallBackAnswer("late")]).start()
        assert watcher.receive() == m.CallBackAnswer("late")
    with channel_pair() as (_frozen, watcher), pytest.raises(TimeoutError):
        watcher.start_heartbeats(0.02, 0.1)
        watcher.receive()


def test_a_goodbye_comes_after_the_messages_and_gives_its_reason():
    with channel_pair() as (leaving, staying):
        leaving.post(m.CallBackAnswer("last"))
        leaving.say_goodbye("was stopped")
        assert staying.receive(30) == m.CallBackAnswer("last")
        with pytest.raises(PeerLeft, match="was stopped"):
            staying.receive(30)


def test_closing_wakes_a_thread_that_waits():
    with channel_pair() as (channel, _), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(channel.receive, float("inf"))
        channel.close()
        assert isinstance(waiting.exception(30), OSError)


def test_closing_wakes_a_thread_that_waits_although_new_sockets_are_opened_at_once(stack, monkeypatch):
    def poll_after_closing():
        """As if other threads had run just after the waiting one had looked up its descriptor."""
        stream.close()
        for _ in range(16):
            for sock in socket.socketpair():
                stack.enter_context(sock)
        return select.poll()

    with stream_pair() as (stream, _):
        monkeypatch.setattr(sockets, "select", SimpleNamespace(poll=poll_after_closing))
        assert stream.wait_readable(2)
        assert stream.socket.fileno() == -1


def test_a_peer_that_freezes_inside_a_record_has_the_whole_timeout_and_counts_as_silent(monkeypatch):
    monkeypatch.setattr(tls, "RECORD_S", 0.01)
    with channel_pair() as (frozen, watcher):
        watcher.start_heartbeats(60, 1.0)
        frozen.socket.sendall(b"\x17\x03\x03\x01\x00")  # The header of a record of 256 bytes.
        with pytest.raises(TimeoutError):
            watcher.receive()


def test_a_roster_numbers_a_name_that_is_taken_or_refuses_it():
    roster = Roster()
    assert [roster.admit("a", str, reserved=["a-2"]) for _ in range(2)] == ["a", "a-3"]
    with pytest.raises(UserError, match=r"named 'a'.*--name"):
        roster.admit("a", str, may_rename=False)
    roster.remove("a")
    assert roster.admit("a", str, may_rename=False) == "a" and roster.members == ["a-3", "a"]
