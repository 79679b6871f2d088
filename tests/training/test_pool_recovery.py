"""The pure parts of a pool's recovery, on random copies of the state."""

from hypothesis import given
from hypothesis import strategies as st

from atoll.training.pool.base_units import second_copies
from atoll.training.pool.recovery import START, StateCopy, Version, lost_work, newest_whole, plan_moves, units_at
from atoll.training.pool.retention import Retention

NUM_UNITS = 4
units = st.frozensets(st.integers(0, NUM_UNITS - 1))
versions = st.builds(Version, st.integers(1, 3), st.sampled_from(["a", "b"]))
copy = st.builds(lambda version, held: StateCopy(version, held, 10.0 * version.step), versions, units)
copies_by_rank = st.lists(st.lists(copy, max_size=5), min_size=1, max_size=4)


def is_whole(copies, version):
    return all(
        any(each.version == version and unit in each.units for own in copies for each in own)
        for unit in range(NUM_UNITS)
    )


@given(copies_by_rank)
def test_the_chosen_version_is_whole_and_no_later_one_is(copies):
    chosen = newest_whole(copies, NUM_UNITS)
    assert chosen == START or is_whole(copies, chosen)
    assert not any(is_whole(copies, each.version) for own in copies for each in own if each.version > chosen)


def test_units_of_one_step_from_different_generations_do_not_mix():
    copies = [[StateCopy(Version(5, "a"), frozenset({0, 1}), 50)], [StateCopy(Version(5, "b"), frozenset({2, 3}), 50)]]
    copies[0].append(StateCopy(Version(2, "a"), frozenset(range(NUM_UNITS)), 20))
    assert newest_whole(copies, NUM_UNITS) == Version(2, "a")
    assert lost_work(copies, Version(2, "a")) == (3, 30)


@given(copies_by_rank, st.data())
def test_moves_bring_each_rank_exactly_what_it_lacks(copies, data):
    version = Version(4, "c")
    for unit in range(NUM_UNITS):
        data.draw(st.sampled_from(copies)).append(StateCopy(version, frozenset({unit}), 40.0))
    wanted = [data.draw(units) for _ in copies]
    held = [units_at(own, version) for own in copies]
    received = [[] for _ in copies]
    for move in plan_moves(copies, version, wanted):
        assert move.unit in held[move.source]
        for target in move.targets:
            received[target].append(move.unit)
    assert received == [sorted(units - own) for units, own in zip(wanted, held, strict=True)]


@given(st.lists(units, min_size=2, max_size=5))
def test_second_copies_leave_no_unit_on_one_island_alone(on_disk):
    extra = second_copies(on_disk, NUM_UNITS)
    for unit in range(NUM_UNITS):
        before = sum(unit in own for own in on_disk)
        after = sum(unit in own or unit in more for own, more in zip(on_disk, extra, strict=True))
        assert after == (2 if before == 1 else before)


@given(st.lists(st.booleans(), max_size=12))
def test_the_last_version_that_has_arrived_everywhere_is_kept_and_few_others(are_sent):
    arrived = Version(1, "earlier")
    retention = Retention([arrived])
    saved = [arrived]
    travelling = None
    for step, is_sent in enumerate(are_sent, 2):
        saved.append(Version(step, "now"))
        if is_sent:
            arrived = travelling or arrived
            travelling = saved[-1]
            retention.note_sending(saved[-1])
        else:
            retention.note_unsent(saved[-1])
        assert retention.keeps(arrived)
        assert retention.keeps(saved[-1])
        assert sum(map(retention.keeps, saved)) <= 4
