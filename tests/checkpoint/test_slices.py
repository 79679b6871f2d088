import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot, TensorSlice
from atoll.checkpoint.slices import assemble, part_of

WHOLE = torch.arange(37 * 41.0).view(37, 41)


def block(rows, columns):
    place = TensorSlice(tuple(WHOLE.shape), (rows[0], columns[0]))
    return Snapshot(1, {}, {"weights": {"w": WHOLE[slice(*rows), slice(*columns)]}}, {"weights": {"w": place}})


@st.composite
def grids(draw):
    """Any layout: cuts along both dimensions, uneven, and in any order."""
    edges = [
        sorted({0, size, *draw(st.lists(st.integers(1, size - 1), min_size=1, max_size=3))}) for size in WHOLE.shape
    ]
    return draw(st.permutations([block(*box) for box in itertools.product(*map(itertools.pairwise, edges))]))


@given(grids(), st.integers(1, 50))
def test_one_layout_to_another_and_back_gives_equal_bits(parts, count):
    whole = assemble([*parts, parts[0]])
    again = assemble([part_of(whole, index, count) for index in range(count)])
    assert torch.equal(again.tensors["weights"]["w"], WHOLE)


@given(grids())
def test_a_missing_block_is_noticed(parts):
    with pytest.raises(DamagedCheckpoint, match="do not make up w"):
        assemble(parts[1:])


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 10**12), max_size=3), st.lists(st.integers(0, 40), max_size=3)),
        min_size=2,
        max_size=2,
    )
)
def test_slices_that_make_no_sense_are_refused(places):
    parts = [
        Snapshot(1, {}, {"weights": {"w": half}}, {"weights": {"w": TensorSlice(tuple(shape), tuple(start))}})
        for half, (shape, start) in zip(WHOLE.chunk(2), places, strict=True)
    ]
    with pytest.raises(DamagedCheckpoint):
        assemble(parts)


def test_blocks_that_overlap_by_as_much_as_they_leave_out_are_noticed():
    with pytest.raises(DamagedCheckpoint):
        assemble([block((0, 20), (0, 41)), block((19, 36), (0, 41))])
