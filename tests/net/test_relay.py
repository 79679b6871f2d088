"""`atoll relay` in a process of its own, on loopback: whom it connects, what it refuses, and islands behind it."""

import hmac
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import msgspec
import pytest
from processes import Process, as_flags, free_address, until
from relays import TOKEN, assert_forwards, call, registered

import atoll
from atoll.net import address as addresses
from atoll.net import messages as m
from atoll.net.membership import contact
from atoll.net.relay import client, protocol
from atoll.net.relay.client import RelayAddress
from atoll.net.transport import handshake
from atoll.net.transport.certificate import new_identity
from atoll.net.transport.tls import TlsStream

pytestmark = pytest.mark.slow


@pytest.fixture
def start_relay(tmp_path):
    started = []

    def start_relay(listen=None, **options):
        address = listen or free_address()
        started.append(Process(["relay", *as_flags({"listen": address} | options)], tmp_path / f"log{len(started)}"))
        started[-1].address = address
        return started[-1].wait_for("Relaying")

    yield start_relay
    for relay in started:
        relay.process.kill()
        relay.process.join()


def greeted(relay):
    """A connection to the relay, and its challenge."""
    sock = socket.create_connection(addresses.split(relay, ""), 10)
    try:
        assert sock.recv(len(protocol.MAGIC)) == protocol.MAGIC
        return sock, protocol.expect(protocol.Challenge, client.receive(sock))
    except OSError:
        sock.close()
        raise


def test_the_python_function_runs_without_torch_and_ends_on_sigterm():
    program = "import atoll, sys; atoll.relay(listen='127.0.0.1:0'); print('torch' in sys.modules)"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as relay:
        try:
            assert_forwards(relay.stderr.readline().split()[-1].decode())
            relay.terminate()
            assert relay.communicate(timeout=30) == (b"False\n", b"")
        finally:
            relay.kill()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "--listen 0.0.0.0:7800"),
        ({"listen": "7800"}, "is not an address"),
        ({"listen": "127.0.0.1:0", "max_mbit": 0}, "--max-mbit cannot be 0"),
    ],
)
def test_a_mistake_in_the_options_names_the_fix(options, advice):
    with pytest.raises(atoll.UserError, match=advice):
        atoll.relay(**options)


def test_only_the_same_token_and_verb_lead_to_a_listener(start_relay):
    relay = start_relay().address
    with registered(relay) as callers:
        for stranger in ({"token": "the secret of another run"}, {"verb": "serve"}):
            with pytest.raises(ConnectionRefusedError, match="no run of this command with this token"):
                call(relay, **stranger)
        with pytest.raises(ConnectionRefusedError, match="no longer registered"):
            call(relay, listener="0123")
        assert callers.empty()


def test_a_joiner_gets_the_first_machine_or_else_another_and_no_guess_between_two_runs(start_relay):
    relay = start_relay().address
    with registered(relay, is_first=False) as other:
        call(relay).close()
        other.get(timeout=30).close()
        with registered(relay) as first:
            call(relay).close()
            first.get(timeout=30).close()
            with registered(relay), pytest.raises(ConnectionRefusedError, match="several runs"):
                call(relay)


def test_a_request_that_was_overheard_cannot_be_replayed(start_relay):
    relay = start_relay().address
    one, challenge = greeted(relay)
    other, _ = greeted(relay)
    with one, other:
        other.sendall(protocol.encode(protocol.sign_request(protocol.Register("ab", True), challenge, TOKEN, "train")))
        assert "wrong signature" in client.receive(other).reason


def test_no_request_makes_the_relay_call_an_address_and_bad_input_does_it_no_harm(start_relay):
    relay = start_relay()
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        target = addresses.join(*bystander.getsockname())
        with pytest.raises(ConnectionError):
            call(relay.address, listener=target)
        connect = msgspec.msgpack.encode(["Connect", target])
        http = f"CONNECT {target} HTTP/1.1\r\n\r\n".encode()
        for data in (http, len(connect).to_bytes(2) + connect, b"\0\0", random.Random(0).randbytes(100)):
            sock, _ = greeted(relay.address)
            with sock, suppress(ConnectionResetError):
                sock.sendall(data)
                assert sock.recv(100) == b""
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert_forwards(relay.address)
    relay.signal(signal.SIGTERM)
    relay.wait()


def test_whoever_poses_as_the_listener_gets_no_proof_that_is_keyed_by_the_token_itself(start_relay):
    relay = start_relay().address
    identity = new_identity()
    with registered(relay) as callers, ThreadPoolExecutor(1) as pool:
        pool.submit(handshake.dial, str(RelayAddress(relay)), TOKEN, m.TRAINING)
        with callers.get(timeout=30) as sock:
            stream = TlsStream(sock, identity.context)
            stream.handshake(time.monotonic() + 30)
            greeting, proof = handshake._read_greeting(stream, time.monotonic() + 30)
    text = b"caller" + identity.certificate_hash + greeting
    assert proof != hmac.digest(TOKEN.encode(), text, "sha256")
    assert proof == handshake.sign(handshake.stretched(TOKEN), text)


@pytest.mark.parametrize("option", ["max_connections", "max_host_connections"])
def test_a_connection_over_the_limit_is_refused_until_another_ends(start_relay, option):
    relay = start_relay(**{option: 3})
    flag = f"--{option.replace('_', '-')} 3"
    with ExitStack() as stack:
        held = [stack.enter_context(greeted(relay.address)[0]) for _ in range(3)]
        for _ in range(2):
            with pytest.raises(ConnectionRefusedError, match=flag):
                greeted(relay.address)
        held[0].close()

        def is_admitted():
            with suppress(ConnectionRefusedError):
                return stack.enter_context(greeted(relay.address)[0])

        until(is_admitted, 30)
    assert relay.errors.count(flag) == 1


def test_an_address_that_connects_too_often_is_refused(start_relay):
    relay = start_relay(connection_rate=0.4).address
    for _ in range(2):
        greeted(relay)[0].close()
    with pytest.raises(ConnectionRefusedError, match=r"--connection-rate 0\.4"):
        for _ in range(20):
            greeted(relay)[0].close()


@pytest.mark.parametrize("option", ["max_mbit", "max_host_mbit"])
def test_bytes_over_the_rate_arrive_late_but_whole(start_relay, option):
    relay = start_relay(**{option: 4}).address
    data = random.Random(0).randbytes(250_000)
    with registered(relay) as callers, call(relay) as near, callers.get(timeout=30) as far:
        started = time.monotonic()
        with ThreadPoolExecutor(1) as pool, far.makefile("rb") as reader:
            pool.submit(lambda: (near.sendall(data), near.close()))
            assert reader.read() == data
    # A lower bound, which no slow machine can break: half a second, less the burst.
    assert time.monotonic() - started > 0.4


def test_a_joiner_that_finds_no_run_is_told_why(start_relay, islands, monkeypatch):
    monkeypatch.setattr(contact, "RETRY_S", 0.0)
    relay = start_relay().address
    with pytest.raises(atoll.UserError, match=f"through the relay {relay}: no run .* same --relay and ATOLL_TOKEN"):
        islands.contact(str(RelayAddress(relay)))
    with pytest.raises(atoll.UserError, match=r"Connection refused\. Check that `atoll relay` runs there"):
        islands.contact(str(RelayAddress(free_address())))
    with pytest.raises(atoll.UserError, match="not an atoll run"):
        islands.contact(relay)


def behind(islands, relay, name, **options):
    """Its address is on loopback, which islands do not pass on through a relay."""
    connections = islands.connections()
    connections.be_found(relay, is_first=name == "a")
    return islands.add(name, connections=connections, **options)


def all_see_each_other(fleets):
    return all(len(fleet.statuses) == len(fleets) - 1 for fleet in fleets)


def test_islands_move_from_the_relay_to_a_direct_connection_without_losing_each_other(start_relay, islands):
    relay = start_relay()
    a, b = fleets = [behind(islands, relay.address, name) for name in "ab"]
    islands.until(lambda: all_see_each_other(fleets))
    assert a.connections.is_relayed(b.member.id)
    islands.assert_works(islands.form(a, b))

    a.connections.add_addresses([b.connections.address])
    islands.until(lambda: sum("connected directly" in message for message in islands.said("relay")) == 2)
    relay.signal(signal.SIGKILL)
    islands.until(lambda: not (a.connections.relay_contact or b.connections.relay_contact))
    islands.assert_works(islands.form(a, b))
    assert [message for kind, message, _ in islands.events if kind == "lost"] == []


def test_islands_wait_for_a_frozen_relay_but_not_for_a_peer_that_died_behind_a_working_one(start_relay, islands):
    relay = start_relay()
    a, b = fleets = [behind(islands, relay.address, name, timeout_s=1.0) for name in "ab"]
    islands.until(lambda: all_see_each_other(fleets))
    relay.signal(signal.SIGSTOP)
    islands.until(lambda: not (a.statuses or b.statuses))
    a.end_generation(0, "", staying=True)
    a.wait(0.5)
    assert a.proposal is None
    a.end_generation(0, "", staying=False)
    relay.signal(signal.SIGCONT)
    islands.until(lambda: all_see_each_other(fleets))

    b.connections.close()
    islands.until(lambda: not a.statuses)
    a.end_generation(0, "", staying=True)
    until(lambda: a.proposal, 15)
    assert a.proposal.members == [a.member]


def test_a_joiner_waits_for_a_relay_that_restarts_before_it_has_the_files(start_relay, islands, tmp_path):
    (tmp_path / "weights").write_bytes(random.Random(1).randbytes(100_000))
    relay = start_relay()
    behind(islands, relay.address, "a", offer=({}, {"weights": tmp_path / "weights"}))
    joiner = islands.contact(str(RelayAddress(relay.address)))
    relay.process.kill()
    relay.process.join()
    fetching = islands.pool.submit(joiner.fetch, joiner.offer.files, tmp_path / "joiner", islands.record)
    start_relay(relay.address)
    fetching.result(60)
    assert (tmp_path / "joiner/weights").read_bytes() == (tmp_path / "weights").read_bytes()
