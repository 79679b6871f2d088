"""The splitter and the merger, on simulated wires and in simulated time."""

import heapq
import itertools
import math
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from atoll.net.collectives.multipath.reassembly import WINDOW_BYTES, Ack, Reassembler, Segment
from atoll.net.collectives.multipath.scheduler import PathScheduler
from atoll.net.collectives.multipath.traffic_shares import TrafficShares

seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)
rates, delays = st.floats(1e5, 1e6), st.floats(0, 0.1)
wires = st.lists(st.tuples(rates, delays), min_size=2, max_size=4)


class Wires:
    """Each has a rate and a delay, and keeps its order. A rate of 0 is a black hole. Receipts come late, on each."""

    def __init__(self, wires, seed=0, jitter_s=0.0):
        self.rates, self.delays = map(list, zip(*wires, strict=True))
        self.splitter, self.merger = PathScheduler(len(wires)), Reassembler(len(wires))
        self.now, self.written, self.read = 0.0, bytearray(), bytearray()
        self._draw, self._jitter_s = random.Random(seed), jitter_s
        self._skew_s = self._draw.uniform(0, 1e6)
        self._events, self._order = [], itertools.count()
        self._free, self._last, self._connections = ([0] * len(wires) for _ in range(3))
        for path in range(len(wires)):
            self.splitter.open(path)

    def write(self, size):
        self.written += (data := self._draw.randbytes(size))
        self.splitter.write(data)

    def reconnect(self, path):
        self._connections[path] += 1
        self._free[path] = self._last[path] = self.now
        self.splitter.open(path)

    def run(self, seconds=math.inf):
        """For so long, or until all has been read. Returns the bytes that each path was given."""
        end, before = self.now + seconds, list(self.splitter.carried)
        while self.now < end and (seconds < math.inf or len(self.read) < len(self.written)):
            assert self.now < 600
            for path in self.splitter.clogged(self.now):
                self.reconnect(path)
            for path, piece in self.splitter.take(self.now):
                if self.rates[path]:
                    self._free[path] = max(self._free[path], self.now) + len(piece.data) / self.rates[path]
                    self._last[path] = max(self._last[path], self._free[path] + self._delay_s(path))
                    self._at(self._last[path], self._arrive, path, self._connections[path], piece)
            timeout_s = self.splitter.timeout_s(self.now)
            self.now = min(end, self.now + 1e-6 + (math.inf if timeout_s is None else timeout_s))
            if self._events and self._events[0][0] <= self.now:
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
        return [after - earlier for after, earlier in zip(self.splitter.carried, before, strict=True)]

    def _delay_s(self, path):
        return self.delays[path] + self._draw.uniform(0, self._jitter_s)

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def _arrive(self, path, connection, piece):
        if connection == self._connections[path]:
            self.merger.add(path, piece, self.now + self._skew_s)
            while self.merger.ready:
                self.read += (data := self.merger.ready.popleft())
                self.merger.consumed(len(data))
            receipt = self.merger.make_ack(self.now + self._skew_s)
            for way in (way for way, rate in enumerate(self.rates) if rate):
                self._at(self.now + self._delay_s(way), lambda: self.splitter.on_ack(receipt, self.now))


@settings(seeded, max_examples=150)
@given(wires, st.integers(), st.floats(0, 0.5), st.data())
def test_the_stream_arrives_whole_and_in_order_whatever_the_paths_do(wires, seed, jitter_s, data):
    net, paths = Wires(wires, seed, jitter_s), st.integers(0, len(wires) - 1)
    survivor = data.draw(paths)
    faults = st.sampled_from(["none", "slow", "reconnect", "black hole", "close"])
    script = st.lists(st.tuples(st.integers(1, 200_000), st.floats(0, 0.5), faults, paths), min_size=1, max_size=8)
    for size, seconds, fault, path in data.draw(script):
        net.write(size)
        net.run(seconds)
        if fault == "slow":
            net.rates[path] = min(net.rates[path], 2e4)
        elif fault == "reconnect":
            net.reconnect(path)
        elif fault != "none" and path != survivor:
            net.rates[path] = 0
            if fault == "close":
                net.splitter.lose(path)
    net.run()
    assert net.read == net.written


@settings(seeded, max_examples=8)
@given(wires, rates)
@example([(1e5, 0.3), (1e6, 0.0)], 3e5)
def test_shares_follow_the_rates_and_again_when_one_changes(wires, new_rate):
    net = Wires(wires, jitter_s=0.002)
    net.write(round(12 * (sum(net.rates) + new_rate)))
    for first_rate in net.rates[0], new_rate:
        net.rates[0] = first_rate
        net.run(3.5)
        assert net.run(2) == pytest.approx([2 * rate for rate in net.rates], rel=0.1)


@seeded
@given(wires, st.floats(0, 1))
def test_a_dead_path_carries_nothing_until_it_has_answered_again(wires, alive_s):
    net = Wires(wires)
    net.write(round(6 * sum(net.rates)))
    net.run(alive_s)
    rate, net.rates[0] = net.rates[0], 0
    net.run(1.5)
    dead, *others = net.run(1)
    assert dead == 0 and all(others)
    net.rates[0] = rate
    net.reconnect(0)
    assert net.run(1)[0] > 0


@pytest.mark.parametrize("delay_s", [0.001, 0.2])
def test_a_path_too_slow_to_be_chosen_is_tried_and_so_found_when_it_recovers(delay_s):
    net = Wires([(2e6, delay_s), (2e4, delay_s)])

    def bursts(count):
        for _ in range(count):
            net.write(50_000)
            given = net.run(0.5)
        return given

    assert bursts(10)[1] < 500
    net.rates[1] = 2e6
    assert bursts(30)[1] == pytest.approx(25_000, rel=0.25)


def test_a_path_that_collapses_is_not_left_to_drain_what_the_other_sends_again():
    net = Wires([(2e5, 0.001), (2e7, 0.001)])
    net.write(2 * 10**7)
    net.run(0.3)
    net.rates[1] = 1e5  # What it holds would now take over 20 s.
    net.run(8)
    assert net.run(4) == pytest.approx([8e5, 4e5], rel=0.1)


def test_the_stream_arrives_when_all_paths_collapse_under_long_pieces():
    net = Wires([(5e7, 0.001), (5e7, 0.001)])
    net.write(10**7)
    net.run(0.04)
    net.rates = [5e4, 4e4]
    assert len(net.read) < len(net.written)
    net.run()
    assert net.read == net.written


@settings(seeded, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 40))), st.permutations(range(0, 100, 10)))
def test_pieces_may_overlap_in_any_way(extra, starts):
    merger, stream = Reassembler(1), memoryview(bytes(range(100)))
    for offset, size in [*extra, *((start, 10) for start in starts), *extra]:
        merger.add(0, Segment(1, offset, stream[offset : offset + size]), 0.0)
    assert b"".join(merger.ready) == stream


def test_a_sender_stops_a_window_ahead_of_a_receiver_that_passes_nothing_on():
    splitter, merger = PathScheduler(1), Reassembler(1)
    splitter.open(0)
    splitter.write(bytes(WINDOW_BYTES + 5))

    def exchange(ticks):
        for now in ticks:
            for path, piece in splitter.take(now):
                merger.add(path, piece, now)
            splitter.on_ack(merger.make_ack(now), now)

    exchange(range(50))
    assert splitter.waiting_bytes == 5
    merger.consumed(len(merger.ready.popleft()))
    exchange(range(50, 52))
    assert splitter.waiting_bytes == 0


def test_a_peer_can_neither_fill_the_memory_nor_acknowledge_the_unsent():
    with pytest.raises(ConnectionError, match="too far ahead"):
        Reassembler(2).add(0, Segment(1, WINDOW_BYTES, memoryview(b"x")), 0.0)
    for receipt in Ack(0.0, 1, ((0, 0.0),)), Ack(0.0, 0, ((1, 0.0),)):
        with pytest.raises(ConnectionError, match="never sent"):
            PathScheduler(1).on_ack(receipt, 0.0)


def test_a_large_move_is_told_once_and_the_next_after_a_pause():
    shares, carried, told = TrafficShares(2, 0.0), [0, 0], {}
    for now in range(2, 60, 2):
        first = 10**6 * (9 if 10 < now <= 20 else 1)
        carried = [carried[0] + first, carried[1] + 10**6]
        if notable_change := shares.notable_change(carried, now):
            told[now] = notable_change
    assert told == {12: [0.9, 0.1], 42: [0.5, 0.5]}
