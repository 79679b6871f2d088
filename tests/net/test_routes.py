from itertools import permutations

from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.net.collectives.ring_order import RingRoute, num_slow_used, plan_route
from atoll.net.collectives.traffic_meter import TrafficMeter


@st.composite
def fleets(draw):
    names = list("abcdef"[: draw(st.integers(2, 6))])
    return names, draw(st.sets(st.sampled_from(list(permutations(names, 2))), max_size=8))


@settings(derandomize=True)
@given(fleets())
def test_the_ring_avoids_slow_links_whenever_some_order_does(fleet):
    names, slow = fleet
    route = plan_route(names, slow, is_ring=True)
    assert route.order[0] == names[0]
    assert sorted(route.order) == names
    if any(not any((order[i], order[i - 1]) in slow for i in range(len(order))) for order in permutations(names)):
        assert (num_slow_used(route, slow, True), route.detours) == (0, [])
    if not num_slow_used(RingRoute(names, []), slow, True):
        assert route.order == names


@settings(derandomize=True)
@given(fleets())
def test_a_detour_has_two_good_legs_and_is_taken_if_there_is_one(fleet):
    names, slow = fleet
    route, bad = plan_route(names, slow, is_ring=False), set(map(frozenset, slow))
    vias = {frozenset(ends): via for *ends, via in route.detours}
    assert route.order == names
    assert vias.keys() <= bad
    for pair in bad:
        able = [via for via in names if via not in pair and not any({via, end} in bad for end in pair)]
        assert vias.get(pair) in (able or [None])


def test_a_meter_is_not_fooled_by_a_few_late_pieces():
    meter = TrafficMeter()
    for seconds in (0.001, 0.5, 0.001, 0.001):
        meter.add(1000, seconds)
    assert meter.take() == (4000, 0.004)
    assert meter.take() == (0, 0.0)
