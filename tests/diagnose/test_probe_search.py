"""The pairwise search, against fleets whose faults are known."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.diagnose import probe_results
from atoll.probe.search import judge, search


def find(count, bad=(), seconds=None, broken=(), linked=lambda a, b: True):
    """The verdict, and the waves of tests that led to it."""
    machines, waves = [str(index) for index in range(count)], []

    def outcome(pair):
        fails = {*pair} & {*bad} or {*pair} in broken
        return probe_results.PairTest(pair, None if fails else max((seconds or {}).get(name, 1.0) for name in pair))

    def run(pairs):
        assert len({name for pair in pairs for name in pair}) == 2 * len(pairs)
        assert all(linked(*pair) for pair in pairs)
        waves.append(pairs)
        return [outcome(pair) for pair in pairs]

    return judge(machines, search(machines, linked, run)), waves


@st.composite
def fleets(draw, most_bad):
    count = draw(st.integers(2, 40))
    return count, {str(index) for index in draw(st.sets(st.integers(0, count - 1), max_size=most_bad(count)))}


@given(fleets(lambda count: count - 2))
def test_exactly_the_bad_machines_are_found_if_two_are_good(fleet):
    verdict, waves = find(*fleet)
    assert set(verdict.bad) == fleet[1]
    assert not (verdict.undecided or verdict.bad_links or verdict.slow or verdict.slow_links)
    pairs = [frozenset(pair) for wave in waves for pair in wave]
    assert len(pairs) == len(set(pairs))


@pytest.mark.parametrize("count", range(2, 9))
def test_every_set_of_bad_machines_in_a_small_fleet(count):
    machines = [str(index) for index in range(count)]
    for bad in (list(chosen) for size in range(count + 1) for chosen in combinations(machines, size)):
        verdict, _ = find(count, bad)
        assert (verdict.bad, verdict.undecided) == ((bad, []) if count - len(bad) >= 2 else ([], machines))


@pytest.mark.parametrize("count", [8, 64, 128])
def test_the_number_of_rounds_does_not_grow_with_the_fleet(count):
    assert len(find(count)[1]) == 2
    assert len(find(count, bad={"5"})[1]) <= 3


@given(fleets(lambda count: (count - 2) // 2 if count > 3 else count - 2), st.floats(2.5, 100))
def test_a_slow_minority_is_found_and_its_partners_are_not(fleet, factor):
    count, slow = fleet
    verdict, _ = find(count, seconds=dict.fromkeys(slow, factor))
    assert (set(verdict.slow), verdict.bad, verdict.slow_links) == (slow, [], [])


def test_times_too_short_to_matter_make_nobody_slow():
    assert find(4, seconds={"0": 0.05, "1": 0.01, "2": 0.01, "3": 0.01})[0].slow == []


@given(st.integers(3, 20), st.data())
def test_a_bad_link_between_good_machines_is_blamed_on_neither(count, data):
    link = {str(index) for index in data.draw(st.sets(st.integers(0, count - 1), min_size=2, max_size=2))}
    verdict, waves = find(count, broken=[link])
    tried = any({*pair} == link for wave in waves for pair in wave)
    assert ([{*pair} for pair in verdict.bad_links], verdict.bad, verdict.undecided) == ([link] * tried, [], [])


def test_a_bad_partner_and_then_a_bad_link_do_not_convict_a_good_machine():
    verdict, _ = find(6, bad={"1"}, broken=[{"0", "2"}])
    assert (verdict.bad, verdict.bad_links) == (["1"], [("0", "2")])


def test_machines_that_reach_only_the_first_are_all_tested():
    verdict, waves = find(6, bad={"1", "4"}, linked=lambda a, b: "0" in (a, b))
    assert (verdict.bad, verdict.undecided, len(waves)) == (["1", "4"], [], 5)
