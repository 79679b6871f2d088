from collections import Counter
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from atoll.data.order import SampleOrder, pack_micro_batches, split_by_cost

COSTS = st.lists(st.integers(1, 200), max_size=30)


def joined(parts):
    return [row for part in parts for row in part]


@given(num_rows=st.integers(1, 70), batch=st.integers(1, 90), seed=st.integers(0, 2**32))
def test_each_epoch_uses_every_row_once_whatever_the_batch(num_rows, batch, seed):
    order = SampleOrder(num_rows, batch, seed, max_samples=3 * num_rows)
    num_steps = -(-3 * num_rows // batch)
    steps = [order.rows(step) for step in range(1, num_steps + 1)]
    stream = joined(steps)

    assert all(len(rows) == batch for rows in steps[:-1]) and order.rows(num_steps + 1) == []
    assert stream == SampleOrder(num_rows, 3 * num_rows, seed).rows(1)
    for epoch in range(3):
        assert sorted(stream[epoch * num_rows : (epoch + 1) * num_rows]) == list(range(num_rows))


def test_epochs_and_seeds_shuffle_differently_and_fairly():
    assert len({tuple(SampleOrder(50, 50, seed).rows(step)) for seed in (0, 1) for step in (1, 2)}) == 4
    firsts = Counter(SampleOrder(5, 5, 0).rows(epoch)[0] for epoch in range(1, 1001))
    assert all(150 < firsts[row] < 250 for row in range(5))


def test_a_late_step_of_a_huge_corpus_needs_no_table():
    rows = SampleOrder(10**12, 4, 0).rows(10**10)
    assert len(set(rows)) == 4 and max(rows) < 10**12


@given(costs=COSTS, num_parts=st.integers(1, 8))
def test_shares_cover_the_rows_and_differ_by_at_most_one_row(costs, num_parts):
    rows = list(range(100, 100 + len(costs)))
    parts = split_by_cost(rows, costs, num_parts)
    loads = [sum(costs[row - 100] for row in part) for part in parts]
    assert len(parts) == num_parts and sorted(joined(parts)) == rows
    assert max(loads) - min(loads) <= max(costs, default=0)


@given(costs=COSTS, max_tokens=st.integers(1, 600))
def test_micro_batches_fit_and_no_two_could_merge(costs, max_tokens):
    groups = pack_micro_batches(range(len(costs)), costs, max_tokens)
    loads = [sum(costs[row] for row in group) for group in groups]
    assert all(groups) and sorted(joined(groups)) == list(range(len(costs)))
    assert all(load <= max_tokens or len(group) == 1 for group, load in zip(groups, loads, strict=True))
    assert all(first + second > max_tokens for first, second in combinations(loads, 2))


def test_micro_batches_are_even_and_keep_repeated_rows():
    assert pack_micro_batches([7, 7, 8, 8, 9, 9], [10] * 6, 50) == [[7, 8, 9], [7, 8, 9]]
