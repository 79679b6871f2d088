import math

from atoll.net.membership.known_addresses import MAX_ADDRESSES, KnownAddresses
from atoll.net.membership.liveness import Liveness, ProgressWatchdog


def nothing(_peer):
    return math.inf


def test_silence_is_a_loss_unless_other_bytes_arrive():
    liveness = Liveness(2.0)
    for peer in "ab":
        liveness.hear(peer, 0.0)
    assert not liveness.silent(1.9, {"a": math.inf, "b": 1.5}.get)
    assert list(liveness.silent(2.1, {"a": math.inf, "b": 0.1}.get)) == ["a"]


def test_a_link_that_has_been_late_gets_more_time_for_a_while():
    liveness = Liveness(2.0)
    for when in (0.0, 1.8):
        liveness.hear("a", when)
    assert not liveness.silent(1.8 + 3.5, nothing) and liveness.silent(1.8 + 3.7, nothing)
    for beat in range(8, 400):
        liveness.hear("a", beat / 4)
    assert liveness.silent(399 / 4 + 2.1, nothing)


def test_an_island_that_was_frozen_blames_nobody():
    liveness = Liveness(2.0)
    liveness.hear("a", 0.0)
    assert [liveness.overslept(now) for now in (0.0, 0.3, 9.0)] == [False, False, True]
    assert not liveness.silent(9.1, nothing) and liveness.silent(11.1, nothing)


def test_the_deadline_for_progress_follows_the_steps():
    pulse = ProgressWatchdog(2.0, now=0.0)
    assert not pulse.stuck_s(100.0)
    pulse.beat(1.0, warming_up=False)
    assert (pulse.stuck_s(20.0), pulse.stuck_s(22.0)) == (0.0, 21.0)
    pulse.beat(11.0, warming_up=False)
    assert (pulse.stuck_s(110.0), pulse.stuck_s(112.0)) == (0.0, 101.0)


def test_the_deadline_grows_as_islands_go_and_not_as_they_come_and_go():
    pulse = ProgressWatchdog(1.0, now=0.0)
    for now in range(2, 22, 2):
        pulse.num_islands = 4
        pulse.beat(now, warming_up=False)
        pulse.num_islands = 1
    assert (pulse.stuck_s(99.0), pulse.stuck_s(101.0)) == (0.0, 81.0)
    pulse.num_islands = 40
    assert (pulse.stuck_s(39.0), pulse.stuck_s(41.0)) == (0.0, 21.0)


def test_an_address_is_tried_once_at_a_time_ever_more_rarely_and_never_while_connected():
    book = KnownAddresses()
    book.add(["seed:1"], 0.0, seed=True)
    book.note("other:1", "peer", 0.0)
    assert (book.due(0.0, {"peer"}), book.due(1.0, {"peer"}), book.due(1.0, ())) == (["seed:1"], [], ["other:1"])
    for address in book.addresses:
        book.tried(address, 100.0, stranger=False)
    assert (book.due(100.5, ()), book.due(102.5, ())) == (["seed:1"], ["other:1"])
    book.add([f"host:{port}" for port in range(1000)], 200.0)
    assert len(book.addresses) == MAX_ADDRESSES and "seed:1" in book.addresses
