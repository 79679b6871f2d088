import numpy as np
import pytest
from data.look_alikes import load
from hypothesis import given
from hypothesis import strategies as st

from atoll.data.holdout import sample_holdout
from atoll.data.order import shuffled


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("holdout")


def corpus_of(folder, prompts):
    return load(folder / "a.jsonl", [{"prompt": str(p), "completion": f"a{n}"} for n, p in enumerate(prompts)])


def test_a_sorted_file_is_sampled_throughout_by_the_seed(folder):
    corpus = corpus_of(folder, [row // 5 for row in range(2000)])
    held_out = sample_holdout(corpus, 100, seed=0).held_out
    assert len(held_out) == 100 and len(set(held_out // 5)) == 20
    assert set(held_out // 500) == {0, 1, 2, 3}
    assert held_out.tolist() != sample_holdout(corpus, 100, seed=1).held_out.tolist()


@given(prompts=st.lists(st.integers(0, 9), min_size=2, max_size=30), share=st.floats(0, 1), seed=st.integers(0, 9))
def test_rows_with_one_prompt_stay_together(folder, prompts, share, seed):
    count = 1 + int(share * (len(prompts) - 2))
    training, held_out = sample_holdout(corpus_of(folder, prompts), count, seed)
    assert len(training) and len(held_out)
    assert sorted([*training, *held_out]) == list(range(len(prompts)))
    in_both = {prompts[row] for row in training} & {prompts[row] for row in held_out}
    assert all(prompts.count(prompt) > len(prompts) // 2 for prompt in in_both)


def test_one_prompt_for_all_rows_and_documents_are_split_row_by_row(folder):
    for corpus in (corpus_of(folder, ["Write a poem."] * 40), load(folder / "a.txt", "ab" * 80, seq_len=4)):
        assert list(map(len, sample_holdout(corpus, 3, seed=0))) == [37, 3]


def test_the_shuffle_is_the_one_that_stored_runs_used():
    """SplitMix64's two multiplications, in Python's own integers."""

    def key(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        return (value ^ value >> 27) * 0x94D049BB133111EB % 2**64

    np.testing.assert_array_equal(shuffled(50, 2**62), sorted(range(50), key=lambda index: key(2**62 + index)))
