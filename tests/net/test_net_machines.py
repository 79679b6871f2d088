"""Islands in processes and network namespaces of their own."""

import signal
import socket
import subprocess
import sys

import namespaces
import psutil
import pytest
import torch

from atoll.core.errors import PeerLost, UserError
from atoll.net import group, routes, wire
from atoll.net.host import Host

PORT = 7600
JOINER = """
import sys, torch
from atoll.net.guest import Guest
address, token, local, size = sys.argv[1:]
with Guest(address, "far", token, torch.device("cpu"), None, lambda *_, **__: None, local == "True") as guest:
    guest.ready()
    while invitation := guest.next_invitation(lambda: None):
        link = guest.accept(invitation).link
        if int(size):
            link.all_gather(torch.ones(int(size))).wait()
            break
"""


def start_joiner(fleet, *, local=False, size=0, wrap=lambda argv: argv):
    argv = [sys.executable, "-c", JOINER, fleet.host.address, fleet.token, str(local), str(size)]
    process = fleet.stack.enter_context(subprocess.Popen(wrap(argv)))
    fleet.stack.callback(process.kill)
    return process


def spread(fleet, mbit, hosts):
    """Move the fleet's host to the first machine of a new network."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    network = fleet.stack.enter_context(namespaces.slow_link(mbit, hosts))
    arguments = f"{network.addresses[0]}:{PORT}", "first", fleet.token, torch.device("cpu"), fleet.record
    fleet.host = fleet.stack.enter_context(network.call(0, Host, *arguments).result())
    return network


def form(fleet, network, guests, min_islands=None):
    def follow(guest):
        guest.ready()
        return guest.accept(guest.next_invitation(fleet.patience()), fleet.patience())

    following = [network.call(i, follow, guest) for i, guest in enumerate(guests, 1)]
    forming = network.call(0, fleet.host.form, min_islands or 1 + len(guests), {}, {}, fleet.patience())
    return [future.result() for future in (forming, *following)]


def sockets_on(network, host):
    """The state, own address and peer's address of each TCP socket."""
    listing = subprocess.run(network.command(host, ["ss", "-tanH"]), check=True, capture_output=True, text=True)
    return [(row[0], row[3], row[4]) for row in map(str.split, listing.stdout.splitlines())]


def test_a_frozen_island_does_not_hold_up_closing_and_a_killed_one_is_named_everywhere(fleet, monkeypatch):
    monkeypatch.setattr(group, "BRIEF_LINGER_S", 0.1)
    process = start_joiner(fleet, local=True)
    link = fleet.host.form(2, {}, {}, fleet.patience()).link
    process.send_signal(signal.SIGSTOP)
    pending = link.all_reduce(torch.ones(9))
    link.wait_closed(fleet.patience())
    with pytest.raises(PeerLost):
        pending.wait(20)
    process.send_signal(signal.SIGCONT)

    survivor = fleet.guest("near")
    following = fleet.follow(survivor)
    epochs = [fleet.host.form(3, {}, {}, fleet.patience()), following.result()]
    listening = [each for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    pendings = [epoch.link.all_reduce(torch.ones(9)) for epoch in epochs]
    process.kill()
    for pending in pendings:
        with pytest.raises(PeerLost, match="Lost island far"):
            pending.wait(20)
    fleet.assert_works(fleet.form(survivor))


def test_an_island_with_a_slow_uplink_and_no_valid_hostname_can_exit_after_its_last_collective(fleet):
    network = spread(fleet, 8, hosts=2)
    # Only the joiner's side is slow, so it has all of our data while we still lack most of its.
    subprocess.run(network.command(0, ["tc", "qdisc", "delete", "dev", "eth0", "root"]), check=True)
    rename = ["unshare", "--uts", "sh", "-c", 'hostname nowhere.invalid && exec "$@"', "sh"]
    process = start_joiner(fleet, size=300_000, wrap=lambda argv: network.command(1, [*rename, *argv]))
    (epoch,) = form(fleet, network, [], min_islands=2)
    parts = epoch.link.all_gather(torch.zeros(300_000)).wait(30)
    assert parts[1].sum() == 300_000
    assert process.wait(30) == 0


def test_one_open_port_is_enough_for_joiners_that_can_accept_nothing(fleet, monkeypatch):
    monkeypatch.setattr(routes, "DIRECT_S", 0.3)
    network = spread(fleet, 100, hosts=3)
    guests = [network.call(i, fleet.guest, name).result() for i, name in ((1, "a"), (2, "b"))]
    for i, port in enumerate(["sport", "dport", "dport"]):
        network.ip(i, f"rule add pref 10 ipproto tcp {port} {PORT} lookup main")
        network.ip(i, "rule add pref 20 ipproto tcp blackhole")
    fleet.assert_works(form(fleet, network, guests))
    (message,) = fleet.said("detour")
    assert f"island a at {network.addresses[1]}:" in message
    listening = [own for state, own, _ in sockets_on(network, 0) if state == "LISTEN"]
    assert [own for own in listening if not own.startswith("127.0.0.1:")] == [fleet.host.address]


def test_joiners_advertise_the_address_that_routes_to_the_host_and_connect_directly(fleet, monkeypatch):
    network = spread(fleet, None, hosts=3)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")  # A name that resolves to loopback.
    network.ip(1, "link add docker0 index 900 up type bridge")
    network.ip(1, "address add 172.17.0.1/16 dev docker0")
    network.ip(1, "address add 100.64.0.7/32 dev lo")  # Listed before eth0, as a VPN's address may be.
    with pytest.raises(UserError, match=r"cannot reach 127\.0\.1\.1.*--advertise"):
        network.call(2, fleet.guest, "b", advertise="127.0.1.1").result()
    guests = [
        network.call(1, fleet.guest, "a").result(),
        network.call(2, fleet.guest, "b", advertise="router.invalid:7601").result(),
    ]
    found, given = [details["address"] for kind, _, details in fleet.events if kind == "advertised"]
    assert found.startswith(f"{network.addresses[1]}:") and found in fleet.said("advertised")[0]
    assert given == "router.invalid:7601"
    fleet.assert_works(form(fleet, network, guests))
    assert ("ESTAB", found) in [(state, peer) for state, _, peer in sockets_on(network, 2)]
    assert ("LISTEN", f"{network.addresses[2]}:7601") in [(state, own) for state, own, _ in sockets_on(network, 2)]


def test_a_joiner_that_reaches_the_host_over_loopback_advertises_nothing(fleet):
    fleet.assert_works(fleet.form(fleet.guest("a"), fleet.guest("b")))
    assert {kind for kind, _, _ in fleet.events} == {"joined", "ready"}


def test_a_saturated_link_is_not_a_death_but_an_unplugged_one_is(fleet, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_S", 4)
    network = spread(fleet, 1, hosts=2)
    guest = network.call(1, fleet.guest, "a").result()
    links = [epoch.link for epoch in form(fleet, network, [guest])]
    for pending in [link.all_reduce(torch.ones(140_000)) for link in links]:  # 4.5 s at this rate.
        assert pending.wait(30).unique().tolist() == [2]
    network.ip(1, "link set eth0 down")
    pendings = [link.all_reduce(torch.ones(9)) for link in links]
    for pending, name in zip(pendings, ["a", "first"], strict=True):
        with pytest.raises(PeerLost, match=f"Lost island {name}"):
            pending.wait(30)
    with pytest.raises(PeerLost, match="Lost island first"):
        guest.next_invitation(fleet.patience())


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather"])
def test_a_connection_cut_in_the_middle_of_a_tensor_fails_it_and_the_next_epoch_works(fleet, collective):
    network = spread(fleet, 8, hosts=2)
    guest = network.call(1, fleet.guest, "a").result()
    links = [epoch.link for epoch in form(fleet, network, [guest])]
    pendings = [getattr(link, collective)(torch.ones(500_000)) for link in links]
    with pytest.raises(PeerLost, match="within"):
        pendings[0].wait(0.3)
    links[1]._store.relays[0].close()
    for pending in pendings:
        with pytest.raises(PeerLost, match=r"on island|to island"):
            pending.wait(10)
    fleet.assert_works(form(fleet, network, [guest]))
