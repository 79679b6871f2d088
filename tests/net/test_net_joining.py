import re
import socket
import threading
import time

import pytest
import torch

from atoll.core.errors import PeerLost, UserError
from atoll.net import gate, routes
from atoll.net import messages as m
from atoll.net.address import split
from atoll.net.guest import Guest
from atoll.net.host import Host
from atoll.net.library import file_info
from atoll.net.rendezvous import GlooCard
from atoll.net.wire import Connection

CPU = torch.device("cpu")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_a_taken_port_is_refused_with_the_port_and_the_flag(fleet):
    port = fleet.host.address.rpartition(":")[2]
    with pytest.raises(UserError, match=f"Port {port} .* taken.*--listen"):
        Host(fleet.host.address, "second", None, CPU, fleet.record)


def test_two_runs_with_defaults_never_mix(fleet):
    with (
        Host(None, "second", None, CPU, fleet.record) as other,
        Guest(other.address, "b", None, CPU, None, fleet.record, local=True) as guest,
    ):
        following = fleet.follow(guest)
        ours = fleet.form(fleet.guest("a", local=True))
        theirs = [other.form(2, {}, {}, fleet.patience()), following.result()]
        assert (ours[1].names, theirs[1].names) == (["first", "a"], ["second", "b"])
        fleet.assert_works(ours)
        fleet.assert_works(theirs)


def test_only_loopback_may_go_without_a_token(fleet):
    with pytest.raises(UserError, match="ATOLL_TOKEN"):
        Host("0.0.0.0:0", "second", None, CPU, fleet.record)


@pytest.mark.parametrize("address", ["", "7600", "host", ":7600", "host:port", "host:70000", "::1:7600", "a..b:1"])
def test_a_malformed_address_shows_the_right_form(address):
    with pytest.raises(UserError, match=r"--join.*HOST:PORT"):
        split(address, "--join")


def test_an_ipv6_address_goes_in_brackets():
    assert split("[::1]:7600", "--join") == ("::1", 7600)


def test_refused_joiners_are_told_why_and_the_run_is_undisturbed(fleet):
    epochs = fleet.form(fleet.guest("a"))
    with pytest.raises(UserError, match=r"another token.*ATOLL_TOKEN"):
        fleet.guest("b", token="wrong")
    with pytest.raises(UserError, match=r"needs a token.*ATOLL_TOKEN"):
        fleet.guest("b", token=None)
    with pytest.raises(UserError, match=f"version {m.VERSION}, .* version 99"):
        gate.dial(fleet.host.address, fleet.token, version=99)
    for taken in ("a", "first"):
        with pytest.raises(UserError, match=f"named '{taken}'.*--name"):
            fleet.guest(taken)
    with pytest.raises(UserError, match="printable"):
        fleet.guest("two\nlines")
    fleet.until(lambda: len(fleet.said("refused")) == 5)
    assert any(re.search(f"version 99, .* {m.VERSION}", message) for message in fleet.said("refused"))
    assert fleet.host.num_waiting == 0
    fleet.assert_works(epochs)


def test_a_joiner_with_other_data_can_show_both_hashes_to_both_sides(fleet, tmp_path):
    (tmp_path / "ours").write_text("one corpus")
    (tmp_path / "theirs").write_text("another")
    fleet.host.offer({}, {"data": tmp_path / "ours"})
    epochs = fleet.form(fleet.guest("a"))
    joiner = fleet.guest("b")
    offered, own = joiner.offer.files["data"], file_info(tmp_path / "theirs")
    joiner.refuse(f"its data is {own.sha256}, and the run's is {offered.sha256}")
    (message,) = fleet.said("refused")
    assert own.sha256 in message and file_info(tmp_path / "ours").sha256 in message
    fleet.assert_works(epochs)


def test_a_caller_without_the_token_learns_nothing(fleet):
    fleet.host.offer({"secret": "settings"}, {})
    with socket.create_connection(split(fleet.host.address, "")) as sock:
        sock.sendall(bytes(68))
        heard = sock.makefile("rb").read()
    assert heard.startswith(gate.MAGIC) and heard[len(gate.MAGIC) + 32 :] == bytes(36)


def test_a_silent_caller_is_cut_off(fleet, monkeypatch):
    monkeypatch.setattr(gate, "HANDSHAKE_S", 0.05)
    with socket.create_connection(split(fleet.host.address, ""), timeout=20) as sock:
        assert len(sock.makefile("rb").read()) == len(gate.MAGIC) + 32


def test_a_listener_without_the_token_is_not_trusted_and_does_not_get_it(fleet):
    def pretend():
        connection = Connection(listener.accept()[0])
        with connection.socket as sock:
            sock.sendall(gate.MAGIC + bytes(32))
            heard = connection.read(68, time.monotonic() + 20)
            sock.sendall(heard[:4] + heard[36:])
            return heard

    with socket.create_server(("127.0.0.1", 0)) as listener:
        heard = fleet.pool.submit(pretend)
        with pytest.raises(UserError, match="another token"):
            fleet.guest("a", address=f"127.0.0.1:{listener.getsockname()[1]}")
    assert fleet.token.encode() not in heard.result()


def test_a_guest_waits_for_the_host_to_start_and_then_for_its_offer(fleet):
    address = free_address()
    offer = fleet.pool.submit(lambda: fleet.guest("early", address=address).offer)
    time.sleep(0.05)
    with Host(address, "late", fleet.token, CPU, fleet.record) as host:
        fleet.said("joined")
        assert not offer.done()
        host.offer({"lr": 0.1, "betas": (0.9, 0.95)}, {})
        assert offer.result().settings == {"lr": 0.1, "betas": [0.9, 0.95]}


def test_an_absent_host_is_named_by_address_and_port(fleet, monkeypatch):
    monkeypatch.setattr(routes, "RETRY_S", 0.0)
    address = free_address()
    with pytest.raises(UserError, match=f"Cannot reach a run at {address}"):
        fleet.guest("a", address=address)


def test_unnamed_guests_get_distinct_names_from_the_hostname(fleet, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "desk.example")
    assert [fleet.guest(None).name for _ in range(3)] == ["desk", "desk-2", "desk-3"]


def test_a_late_joiner_waits_for_the_next_epoch_and_gets_its_checkpoint(fleet, tmp_path):
    zoe = fleet.guest("zoe")
    old = fleet.form(zoe)
    amy = fleet.guest("amy")
    assert fleet.host.num_waiting == 0
    amy.ready()
    fleet.until(lambda: fleet.host.num_waiting == 1)
    fleet.assert_works(old)

    (tmp_path / "state").write_text("step 7")
    forming = fleet.pool.submit(fleet.host.form, 1, {"step": 7}, {"c/state": tmp_path / "state"}, fleet.patience())
    following = fleet.follow(zoe)
    invitation = amy.next_invitation(fleet.patience())
    assert (invitation.settings, invitation.names, invitation.rank) == ({"step": 7}, ["first", "amy", "zoe"], 1)
    amy.fetch(invitation.files, tmp_path / "amy", keep=False)
    assert (tmp_path / "amy/c/state").read_text() == "step 7"
    new = [amy.accept(invitation), forming.result(), following.result()]
    assert [(epoch.number, epoch.link.rank) for epoch in new] == [(2, 1), (2, 0), (2, 2)]
    assert fleet.host.num_waiting == 0
    fleet.assert_works(new)
    with pytest.raises(PeerLost):
        old[1].link.all_reduce(torch.ones(1)).wait(20)


def test_forming_can_be_aborted(fleet):
    def interrupt():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        fleet.host.form(2, {}, {}, interrupt)
    fleet.assert_works(fleet.form(fleet.guest("a")))


def test_forming_waits_for_a_substitute_if_a_guest_fails_to_load(fleet):
    following, failing = fleet.follow(fleet.guest("a")), fleet.guest("b")
    failing.ready()
    forming = fleet.pool.submit(fleet.host.form, 3, {}, {}, fleet.patience())
    failing.next_invitation(fleet.patience())
    failing.refuse("out of memory")
    assert fleet.said("refused") == ["Island b cannot take part: out of memory"]
    epochs = [fleet.follow(fleet.guest("c")).result(), following.result(), forming.result()]
    assert [epoch.names for epoch in epochs] == [["first", "a", "c"]] * 3
    fleet.assert_works(epochs)


@pytest.mark.parametrize("local", [False, True])
def test_forming_goes_on_without_a_guest_that_dies_while_connecting(fleet, local):
    doomed = gate.dial(fleet.host.address, fleet.token)
    doomed.send(m.Join(m.Member("b", local, None), may_rename=False))
    doomed.send(m.Ready())
    following = fleet.follow(fleet.guest("a", local=local))
    fleet.until(lambda: fleet.host.num_waiting == 2)
    forming = fleet.pool.submit(fleet.host.form, 2, {}, {}, fleet.patience())
    while not isinstance(message := doomed.receive(), m.Connect):
        if isinstance(message, m.Invitation):
            doomed.send(m.Accept(message.serial))
    doomed.close()
    epochs = [forming.result(), following.result()]
    assert [epoch.names for epoch in epochs] == [["first", "a"]] * 2
    assert "Lost island b" in fleet.said("lost")[0]
    fleet.assert_works(epochs)


def test_guests_hear_of_a_clean_finish(fleet):
    member, bystander = fleet.guest("a"), fleet.guest("b")
    fleet.form(member)
    fleet.host.close()
    assert member.next_invitation(fleet.patience()) is None
    assert bystander.next_invitation(fleet.patience()) is None
    assert [kind for kind, _, _ in fleet.events] == ["joined", "joined", "ready"]


def test_guests_hear_the_error_that_ended_the_run(fleet):
    guest = fleet.guest("a")
    pending = fleet.form(guest)[1].link.all_reduce(torch.ones(1))
    fleet.host.finish("the disk is full")
    with pytest.raises(PeerLost, match="the disk is full"):
        pending.wait(20)
    with pytest.raises(PeerLost, match="the disk is full"):
        guest.next_invitation(fleet.patience())


def test_no_thread_outlives_a_run(fleet):
    before = set(threading.enumerate())
    fleet.assert_works(fleet.form(fleet.guest("a", advertise="127.0.0.1"), fleet.guest("b"), fleet.guest("c")))
    started = set(threading.enumerate()) - before
    assert started
    fleet.stack.close()
    fleet.until(lambda: not any(thread.is_alive() for thread in started))


@pytest.mark.parametrize("value", [b"", b"\xff" * 200, bytes(200)])
def test_an_unknown_gloo_address_is_refused_in_plain_words(value):
    with pytest.raises(UserError, match="gloo in torch"):
        GlooCard(value, 2)
