import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.sync.load_balance import LoadBalancer


@given(
    st.lists(st.tuples(st.floats(1e-3, 9), st.integers(0, 500)), min_size=1, max_size=5),
    st.lists(st.integers(1, 300), max_size=20),
)
def test_every_row_goes_to_one_island_and_none_is_left_idle(figures, costs):
    balancer = LoadBalancer(len(figures))
    balancer.observe(*zip(*figures, strict=True), lag=1)
    parts = balancer.share(range(len(costs)), costs, keep_all_busy=True)
    assert sorted(row for part in parts for row in part) == list(range(len(costs)))
    assert sum(map(bool, parts)) == min(len(costs), len(figures))


def test_rows_follow_a_spell_of_slowness_and_come_back():
    balancer, reports, shares = LoadBalancer(2), [], []
    for step in range(40):
        # Reports arrive a step late.
        if step > 1:
            balancer.observe(*reports[step - 2], lag=1)
        tokens = [100 * len(part) for part in balancer.share(range(16), [100] * 16)]
        reports.append(([tokens[0] * 1e-3, tokens[1] * (3e-3 if 10 <= step < 25 else 1e-3)], tokens))
        shares.append(tokens[1] // 100)
    assert shares[:10] == [8] * 10 and shares[20:25] == [4] * 5 and shares[-5:] == [8] * 5


@pytest.mark.parametrize(
    ("slow_ms", "rows"),
    [([3] * 8, 16), ([3, 3, 3, 30, 3, 3, 3, 3], 16), ([3, 2.6, 3.6, 3, 3, 3.6, 3, 3.6], 14), ([1] * 6 + [3] * 2, 16)],
    ids=["steady", "one stall", "wavering", "changed"],
)
def test_a_slow_island_gets_fewer_rows_than_its_usual_speed_earns_only_if_it_wavers(slow_ms, rows):
    balancer = LoadBalancer(2)
    for milliseconds in slow_ms:
        balancer.observe([1, milliseconds], [1000, 1000])
    assert len(balancer.share_if_worth(range(64), [100] * 64, 0.02, keep_all_busy=False)[1]) == rows
