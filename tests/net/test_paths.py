"""Islands that reach each other by several addresses: here, proxies on loopback."""

import socket
import struct
import threading
from collections import Counter

import msgspec
import pytest
import torch
from channels import stream_pair
from msgspec.structs import replace
from proxy import Proxy

from atoll.core.errors import PeerLost, UserError
from atoll.net import messages as m
from atoll.net.collectives import pipes
from atoll.net.collectives.multipath.relay import MultipathRelay
from atoll.net.collectives.relay import Relay
from atoll.net.membership import peer
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.contact import listen_near
from atoll.net.membership.known_addresses import KnownAddresses

either_rank = pytest.mark.parametrize("name", ["before", "later"])


@pytest.fixture
def paired(islands, monkeypatch):
    """The first island, a joiner that accepts no connections, and two proxies that lead from it to the first."""
    monkeypatch.setattr(pipes, "_REDIAL_S", 0.05)

    def paired(name):
        first = islands.add("first", needs=2)
        proxies = [Proxy(first.connections.address) for _ in range(2)]
        joiner = behind(islands, name, proxies)
        for proxy in proxies:
            islands.stack.callback(proxy.close)
        islands.until(lambda: num_paths(first, joiner) == num_paths(joiner, first) == 2)
        islands.until(lambda: first.statuses and joiner.statuses)
        return first, joiner, proxies

    return paired


def behind(islands, name, proxies):
    connections = PeerConnections(None, None, islands.token, islands.record)
    connections.add_addresses([proxy.address for proxy in proxies], seed=True)
    return islands.add(name, needs=2, connections=connections)


def num_paths(one, other):
    return len(one.connections.paths(other.member.id))


def begin_sum(links):
    values = torch.arange(500_000)
    pendings = [link.all_reduce(values + link.rank) for link in links]
    return lambda: all(torch.equal(p.wait(30), len(links) * values + sum(range(len(links)))) for p in pendings)


def use_all(islands, links, proxies):
    """Sum until each end has had bytes by each of these."""
    seen = [set() for _ in links]

    def have_all_carried():
        assert begin_sum(links)()
        for paths, link in zip(seen, links, strict=True):
            paths.update(traffic.path for traffic in link.take_traffic())
        return all(paths == {proxy.address for proxy in proxies} for paths in seen)

    for link in links:
        link.take_traffic()
    islands.until(have_all_carried)


def kinds(islands):
    return Counter(kind for kind, _, _ in islands.events)


@either_rank
def test_both_paths_carry_and_have_one_name_at_both_ends_in_every_epoch(islands, paired, name):
    *fleets, proxies = paired(name)
    for _ in range(2):
        use_all(islands, islands.form(*fleets), proxies)
    told = [details["paths"] for kind, _, details in islands.events if kind == "paths" and "paths" in details]
    assert told == 4 * [sorted(proxy.address for proxy in proxies)]
    assert kinds(islands)["joined"] == 2


@either_rank
def test_each_path_in_turn_may_end_in_mid_sum_and_is_taken_back(islands, paired, name):
    *fleets, proxies = paired(name)
    links = islands.form(*fleets)
    for proxy in proxies:
        use_all(islands, links, proxies)
        proxy.flowing.clear()
        is_right = begin_sum(links)
        proxy.cut()
        proxy.flowing.set()
        assert is_right()
    use_all(islands, links, proxies)
    assert not kinds(islands)["lost"]


@either_rank
@pytest.mark.parametrize("dead", [0, 1])
def test_a_black_hole_stops_no_sum_no_message_and_no_new_epoch(islands, paired, name, dead):
    first, joiner, proxies = paired(name)
    links, heard = islands.form(first, joiner), []
    use_all(islands, links, proxies)
    proxies[dead].flowing.clear()
    assert begin_sum(links)()
    # Together they are more than the dead path's buffers hold.
    first.telemetry_sender.on_lines, sent = heard.extend, [bytes([number]) * 2**20 for number in range(16)]
    for line in sent:
        joiner.telemetry_sender.post(line)
        joiner.telemetry_sender.send([first.member.id])
    islands.until(lambda: len(heard) >= len(sent))
    links = islands.form(first, joiner)
    use_all(islands, links, [proxies[1 - dead]])
    proxies[dead].flowing.set()
    use_all(islands, links, proxies)
    assert sorted(heard) == sent and not kinds(islands)["lost"]


def test_what_has_only_one_path_is_ended_when_that_falls_silent(islands, paired, monkeypatch):
    first, joiner, proxies = paired("joiner")
    first.on_follower = lambda connection, _: islands.stack.callback(connection.close)
    path = peer.PeerPath(proxies[0].address, is_ours=True)
    connection = joiner.connections.connect(first.member.id, m.FollowRequest(joiner.member.id), path)
    islands.stack.callback(connection.close)
    proxies[0].flowing.clear()
    monkeypatch.setattr(peer, "DEAD_PATH_S", 0.6)
    with pytest.raises(ConnectionError):
        connection.receive(20)
    assert joiner.connections.knows(first.member.id)


def test_an_island_is_lost_with_its_last_path(islands, paired):
    *fleets, proxies = paired("joiner")
    links = islands.form(*fleets)
    for proxy in proxies:
        proxy.close()
    for link in links:
        with pytest.raises(PeerLost):
            link.all_reduce(torch.ones(3)).wait(20)
    assert islands.until(lambda: kinds(islands)["lost"] == 2)


def test_an_island_with_several_paths_forwards_between_two_that_cannot_meet(islands, paired):
    first, joiner, proxies = paired("joiner")
    other = behind(islands, "other", proxies)
    islands.until(lambda: num_paths(first, other) == num_paths(other, first) == len(first.statuses) == 2)
    islands.until(lambda: other.statuses)
    links = islands.form(first, joiner, other)
    assert begin_sum(links)()
    assert {rank: type(relay) for rank, relay in links[1]._store.relays.items()} == {0: MultipathRelay, 2: Relay}


def test_two_names_for_one_address_are_one_path_and_keep_the_plain_relay(islands):
    first, connections = islands.add("first", needs=2), islands.connections()
    connections.add_addresses(
        [first.connections.address, first.connections.address.replace("127.0.0.1", "localhost")], seed=True
    )
    joiner = islands.add("joiner", needs=2, connections=connections)
    islands.until(lambda: connections.knows(first.member.id) and len(connections._peers[first.member.id].controls) >= 2)
    islands.until(lambda: first.statuses and joiner.statuses)
    links = islands.form(first, joiner)
    assert begin_sum(links)()
    assert [traffic.path for link in links for traffic in link.take_traffic()] == ["", ""]


def test_advertised_addresses_and_known_routes_are_passed_on(islands):
    first = islands.add("first")
    listener, offered = listen_near("127.0.0.1", 0, "127.0.0.2, 127.0.0.3")
    connections = PeerConnections(listener, offered[0], islands.token, islands.record, offered[1:])
    joiner, late = islands.add("joiner", first, connections=connections), islands.add("late", first)
    for fleet in first, late:
        islands.until(lambda fleet=fleet: num_paths(fleet, joiner) == 2)
        assert [path.address for path in fleet.connections.paths(joiner.member.id)] == offered


def test_no_thread_outlives_a_run_over_several_paths(islands, paired):
    before = set(threading.enumerate())
    *fleets, proxies = paired("joiner")
    use_all(islands, islands.form(*fleets), proxies)
    islands.stack.close()
    assert islands.until(lambda: not set(threading.enumerate()) - before)


def test_a_second_path_is_tried_while_connected_but_an_islands_own_addresses_are_not():
    book = KnownAddresses()
    for address, island in ("a:1", "two"), ("b:1", "two"), ("c:1", "one"), ("d:1", "own"), ("e:1", "own"):
        book.note(address, island, 0.0, is_path=True)
    assert book.due(1.0, ["one", "two"], "own") == ["a:1", "b:1"]


@pytest.mark.parametrize(
    ("advertise", "problem"),
    [("a:1,b:2", "several ports"), ("a,", "not an address"), (",".join("abcdefghi"), "at most 8")],
)
def test_a_wrong_list_to_advertise_is_refused(advertise, problem):
    with pytest.raises(UserError, match=f"--advertise.*{problem}"):
        listen_near("127.0.0.1", 0, advertise)


@pytest.mark.parametrize(
    ("paths", "index"), [(["a:1", "b:1"], 2), (["a:1", "a:1"], 0), (["a:1", "\x1b[2J"], 0), (list("abcdefghi"), 0)]
)
def test_a_pipe_with_wrong_paths_is_refused(paths, index):
    fields = msgspec.to_builtins(replace(m.PipeRequest("a", "e", "a", "b"), paths=["a:1", "b:1"]))[:-2]
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert([*fields, paths, index], m.PipeRequest)


@pytest.mark.parametrize("head", [(1, 0, 2**31), (0, 0, 3), (1, 2**60, 1)])
def test_a_wrong_frame_ends_its_connection(head):
    relay = MultipathRelay(["a:1", "b:1"])
    near, gloo = socket.socketpair()
    with gloo, stream_pair() as (far, other):
        relay.attach(0, far)
        other.write(struct.pack("!QqI", *head) + b"x")
        relay.start(near).ended.result(20)
        assert gloo.recv(1) == b""
