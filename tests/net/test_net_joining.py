import threading

import pytest
import torch
from processes import free_address

from atoll.core.errors import PeerLost, UserError
from atoll.net import messages as m
from atoll.net.address import as_seen_from, split
from atoll.net.collectives.rendezvous import GlooAddress
from atoll.net.membership import contact
from atoll.net.membership.connections import PeerConnections
from atoll.net.transport import handshake


def test_a_taken_port_is_refused_with_the_port_and_the_flag(islands):
    address = islands.connections().address
    with pytest.raises(UserError, match=f"Port {address.rpartition(':')[2]} .* taken.*--listen"):
        islands.connections(address)


def test_two_runs_never_mix(islands):
    ours = islands.group("ab")
    stranger = islands.add("c", ours[0], run="another")
    assert "another run" in islands.said("refused")[0]
    islands.assert_works(islands.form(*ours))
    assert not stranger.statuses and len(ours[0].statuses) == 1


@pytest.mark.parametrize("address", ["", "7600", "host", ":7600", "host:port", "host:70000", "::1:7600", "a..b:1"])
def test_a_malformed_address_shows_the_right_form(address):
    with pytest.raises(UserError, match=r"--join.*HOST:PORT"):
        split(address, "--join")


def test_an_ipv6_address_goes_in_brackets():
    assert split("[::1]:7600", "--join") == ("::1", 7600)


def test_another_machines_loopback_means_that_machine():
    found = [as_seen_from(address, "10.0.0.2") for address in ("0.0.0.0:1", "127.0.0.1:1", "10.0.0.3:1")]
    assert found == ["10.0.0.2:1", "10.0.0.2:1", "10.0.0.3:1"]


def test_refused_joiners_are_told_why_and_the_run_is_undisturbed(islands):
    first, second = islands.group("ab")
    links, address = islands.form(first, second), first.connections.address
    with pytest.raises(UserError, match=r"another token.*ATOLL_TOKEN"):
        islands.contact(address, token="wrong")
    with pytest.raises(UserError, match=r"needs a token.*ATOLL_TOKEN"):
        islands.contact(address, token=None)
    with pytest.raises(UserError, match=r"is `atoll train`, not `atoll probe`"):
        handshake.dial(address, islands.token, m.TRAINING._replace(verb="probe"))
    for taken in "ab":
        with pytest.raises(UserError, match=f"named '{taken}'.*--name"):
            islands.contact(address, taken)
    with pytest.raises(UserError, match="printable"):
        islands.contact(address, "two\nlines")
    islands.until(lambda: len(islands.said("refused")) == 5)
    assert sum("wrong token" in message for message in islands.said("refused")) == 1
    assert any("it runs `atoll probe`" in message for message in islands.said("refused"))
    assert not first.wants_pause
    islands.assert_works(links)


def test_a_joiner_waits_for_the_run_to_listen_and_then_for_its_offer(islands, monkeypatch):
    was_refused, has_asked = threading.Event(), threading.Event()
    dial, serve = contact.dial, PeerConnections._serve

    def noting_dial(*arguments, **options):
        try:
            return dial(*arguments, **options)
        except OSError:
            was_refused.set()
            raise

    def noting_serve(*arguments):
        has_asked.set()
        serve(*arguments)

    monkeypatch.setattr(contact, "dial", noting_dial)
    monkeypatch.setattr(PeerConnections, "_serve", noting_serve)
    address = free_address()
    offer = islands.pool.submit(lambda: islands.contact(address).offer)
    islands.until(was_refused.is_set)
    connections = islands.connections(address)
    islands.until(has_asked.is_set)
    assert not offer.done()
    islands.add("late", connections=connections, offer=({"lr": 0.1, "betas": (0.9, 0.95)}, {}))
    assert offer.result().settings == {"lr": 0.1, "betas": [0.9, 0.95]}


def test_an_absent_run_is_named_by_address_and_port(islands, monkeypatch):
    monkeypatch.setattr(contact, "RETRY_S", 0.0)
    address = free_address()
    with pytest.raises(UserError, match=f"Cannot reach a run at {address}"):
        islands.contact(address)


def test_unnamed_joiners_get_distinct_names_and_every_islands_address(islands):
    first, second = islands.group(["desk", "other"])
    contacts = [islands.contact(second.connections.address, "desk", may_rename=True) for _ in range(2)]
    assert [each.offer.name for each in contacts] == ["desk-2", "desk-3"]
    assert contacts[0].others == [first.connections.address]


@pytest.mark.parametrize("machines", ["aaa", "abc"])
def test_any_island_may_go_and_the_others_form_a_new_epoch(islands, machines):
    first, *others = islands.group("abc", machines)
    _, *links = islands.form(first, *others)
    pendings = [link.all_reduce(torch.ones(9)) for link in links]
    first.__exit__(ValueError, ValueError("its disk is full"), None)
    for pending in pendings:
        with pytest.raises(PeerLost):
            pending.wait(20)
    assert islands.said("lost")[0] == "Island a failed: ValueError: its disk is full."
    islands.assert_works(islands.form(*others))


def test_connecting_is_given_up_when_a_member_goes(islands):
    first, doomed = islands.group("ab")
    entering = islands.pool.submit(islands.enter, first)
    doomed.announce_state(0, "")
    islands.until(lambda: doomed.proposal)
    doomed.connections.close()
    with pytest.raises(PeerLost):
        entering.result()


def test_no_thread_outlives_a_run(islands):
    before = set(threading.enumerate())
    islands.assert_works(islands.form(*islands.group("abc")))
    started = set(threading.enumerate()) - before
    assert started
    islands.stack.close()
    islands.until(lambda: not any(thread.is_alive() for thread in started))


@pytest.mark.parametrize("value", [b"", b"\xff" * 200, bytes(200)])
def test_an_unknown_gloo_address_is_refused_in_plain_words(value):
    with pytest.raises(UserError, match="gloo in torch"):
        GlooAddress(value, 2)
