"""Rendezvous without I/O: the relay's messages and limits, waiting for it, announcements and options."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.config.options import make
from atoll.config.probe import ProbeConfig
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.net import lan
from atoll.net.lan import LanRecord
from atoll.net.relay import outage, protocol
from atoll.net.relay.client import RelayAddress
from atoll.net.relay.limits import RelayLimits, TokenBucket
from atoll.net.relay.outage import RelayContact, RelayOutage
from atoll.net.rendezvous import join_addresses

TOKEN = "a secret for tests"
CHALLENGE = protocol.Challenge(bytes(protocol.NONCE_BYTES))
ids = st.text("0123456789abcdef", min_size=1, max_size=24)
requests = st.one_of(
    st.builds(protocol.Register, ids, st.booleans()),
    st.builds(protocol.Call, st.none() | ids),
    st.builds(protocol.Answer, ids),
)


@given(requests, st.data())
def test_a_signed_request_survives_the_wire_and_no_change_to_it_does(request, data):
    signed = protocol.sign_request(request, CHALLENGE, TOKEN, "train")
    body = bytearray(protocol.encode(signed)[protocol.HEADER_BYTES :])
    assert protocol.decode(body) == signed and protocol.is_authentic(signed, CHALLENGE)
    body[data.draw(st.integers(0, len(body) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(ConnectionError):
        changed = protocol.expect(protocol.SignedRequest, protocol.decode(body))
        assert not protocol.is_authentic(changed, CHALLENGE)


@given(st.binary(max_size=100))
def test_any_bytes_are_a_message_or_a_connection_error(body):
    with suppress(ConnectionError):
        assert isinstance(protocol.decode(body), protocol.RelayMessage)


def test_a_full_room_fits_in_a_frame_and_a_refusal_holds_no_control_characters():
    frame = protocol.encode(protocol.Listeners(["f" * 24] * protocol.MAX_LISTENERS))
    assert protocol.body_size(frame[:2]) == len(frame) - 2
    with pytest.raises(ConnectionError, match="damaged"):
        protocol.decode(protocol.encode(protocol.Refused("\x1b[2J"))[2:])


@given(st.lists(st.tuples(st.floats(0, 2), st.integers(1, 500)), min_size=1, max_size=30))
def test_no_span_of_time_passes_more_than_the_rate_and_the_burst(arrivals):
    bucket = TokenBucket(rate=100, burst_s=5)
    now = 0.0
    passed = []
    for pause_s, amount in arrivals:
        now += pause_s
        passed.append((now + bucket.reserve(amount, now), amount))
    assert passed[0][0] == arrivals[0][0]
    for first, (began, _) in enumerate(passed):
        for last in range(first, len(passed)):
            total = sum(amount for _, amount in passed[first : last + 1])
            assert total <= 100 * (passed[last][0] - began + 5) + 1e-6


@given(st.lists(st.tuples(st.sampled_from(["10.0.0.1", "10.0.0.2", "2001:db8::1", "2001:db8::2"]), st.booleans())))
def test_a_connection_is_admitted_exactly_if_there_is_room_and_an_ipv6_subnet_is_one_host(changes):
    limits = RelayLimits(4, 2, 1e6, 1e6, 1e6)
    connected = []
    for host, leaves in changes:
        if leaves and host in connected:
            connected.remove(host)
            limits.release(host)
        elif len(connected) < 4 and sum(other == host or (":" in other and ":" in host) for other in connected) < 2:
            limits.admit(host, 0.0)
            connected.append(host)
        else:
            with pytest.raises(ConnectionRefusedError):
                limits.admit(host, 0.0)


def test_hanging_up_does_not_refill_an_addresss_allowance():
    limits = RelayLimits(9, 9, 1.0, 1e6, 1000.0)
    assert limits.admit("10.0.0.1", 0.0).sent_bytes.reserve(10_000, 0.0) > 9
    limits.release("10.0.0.1")
    assert limits.admit("10.0.0.1", 1.0).sent_bytes.delay_s(1, 1.0) > 8


@given(st.floats(0.1, 60), st.floats(0, 100))
def test_islands_wait_until_the_relay_has_been_back_for_a_while_but_not_for_ever(down_s, elapsed_s):
    waiting = RelayOutage()
    waiting.lose("peer", 0.0)
    contact = RelayContact(down_s, elapsed_s) if elapsed_s >= down_s else None
    assert waiting.should_wait(contact, elapsed_s) == (elapsed_s < min(down_s + outage.REJOIN_S, outage.MAX_WAIT_S))


def test_the_wait_ends_when_all_are_back_or_the_relay_turns_out_to_work():
    waiting = RelayOutage()
    for peer in "ab":
        waiting.lose(peer, 10.0)
    waiting.regain("a")
    assert waiting.should_wait(RelayContact(registered_at=1.0, heard_at=9.9), 12.0)
    waiting.regain("b")
    assert not waiting.should_wait(None, 12.0)
    waiting.lose("a", 20.0)
    assert not waiting.should_wait(RelayContact(registered_at=1.0, heard_at=20.5), 20.5)


RECORD = LanRecord("0123abcd", ("192.168.1.5", "10.0.0.5"), 7700, True)


def txt_record():
    return {key.encode(): value.encode() for key, value in RECORD.properties(TOKEN, "train").items()}


def test_an_announcement_is_read_only_with_its_own_token_verb_name_and_port():
    own = {"name": RECORD.name, "port": RECORD.port, "token": TOKEN, "verb": "train"}
    assert LanRecord.read(properties=txt_record(), **own) == RECORD
    for change in ({"name": "other"}, {"port": 22}, {"token": "another secret of tests"}, {"verb": "rl"}):
        assert LanRecord.read(properties=txt_record(), **own | change) is None


@given(st.sampled_from([b"hosts", b"first", b"tag"]), st.none() | st.binary(max_size=40))
def test_a_changed_announcement_is_ignored(key, value):
    read = LanRecord.read(RECORD.name, RECORD.port, txt_record() | {key: value}, TOKEN, "train")
    assert read == (RECORD if value == txt_record()[key] else None)


def test_a_mistyped_switch_for_announcements_is_refused(monkeypatch):
    monkeypatch.setenv("ATOLL_ANNOUNCE", "off")
    with pytest.raises(UserError, match="Set it to 0"):
        lan.is_announcing_on()


@pytest.mark.parametrize("config_class", [TrainConfig, RlConfig, ProbeConfig])
@pytest.mark.parametrize(
    ("options", "listen", "join"),
    [
        ({}, None, "relay"),
        ({"model": "tiny"}, "127.0.0.1:0", None),
        ({"min_islands": 2}, "127.0.0.1:0", None),
        ({"listen": "0.0.0.0:7700"}, "0.0.0.0:7700", None),
        ({"model": "tiny", "join": "relay"}, None, "relay"),
    ],
)
def test_with_a_relay_the_machine_that_says_what_to_run_is_the_first(config_class, options, listen, join):
    config = make(config_class, {"relay": "relay.example:7800"} | options)
    assert (config.listen, config.join) == (listen, join)


def test_with_a_relay_a_server_keeps_its_address_and_generate_needs_a_pool():
    relay = {"relay": "relay.example:7800"}
    server = make(ServeConfig, relay | {"model": "tiny"})
    assert (server.listen, server.join, make(ServeConfig, relay).join) == (None, None, "relay")
    assert make(GenerateConfig, relay | {"pool": True}).listen == "127.0.0.1:0"
    with pytest.raises(UserError, match="no meaning without --pool"):
        make(GenerateConfig, relay)


def test_a_joiner_tries_its_addresses_before_the_relay():
    direct, relayed = join_addresses("10.0.0.1:7700", "[::1]:7800", TOKEN, "train")
    assert (RelayAddress.parse(direct), RelayAddress.parse(relayed)) == (None, RelayAddress("[::1]:7800"))


@pytest.mark.parametrize(
    ("join", "relay", "token", "advice"),
    [
        ("relay", None, TOKEN, "Add --relay HOST:PORT"),
        ("relay", "7800", TOKEN, "--relay '7800' is not an address"),
        ("relay", "10.0.0.1:7800", None, "Set ATOLL_TOKEN"),
        ("lan", None, None, "Set ATOLL_TOKEN"),
        ("wan", None, TOKEN, "--join 'wan' is not an address"),
    ],
)
def test_a_joiners_mistake_names_the_fix(join, relay, token, advice):
    with pytest.raises(UserError, match=advice):
        join_addresses(join, relay, token, "train")
