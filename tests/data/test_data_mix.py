"""Weighted mixes: the order of their samples, their holdout, and how options spell them."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from data.look_alikes import BYTES, answers_of, jsonl
from hypothesis import given
from hypothesis import strategies as st

from atoll.cli.config import parse
from atoll.config.mix import shares_of
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.data.holdout import last_of_each_source, sample_holdout
from atoll.data.mix import MixedOrder, source_at
from atoll.data.prepare import ReadOptions, prepare
from atoll.data.preview import check_samples


def mixed(source_rows, weights, batch=8, seed=0, subset=None):
    count = sum(source_rows) if subset is None else len(subset)
    return MixedOrder(count, batch, seed, None, subset, source_rows=source_rows, shares=shares_of(weights))


def write(path, records):
    path.write_text(jsonl(records))
    return str(path)


@given(weights=st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_every_start_of_the_stream_is_near_the_shares(weights):
    counts = [0] * len(weights)
    for position in range(sum(weights)):
        source, num_before = source_at(position, weights)
        assert num_before == counts[source]
        counts[source] += 1
        # Each of the three halvings of eight sources rounds by at most a half.
        assert np.abs(counts - (position + 1) * np.array(weights) / sum(weights)).max() <= 1.5
    assert counts == weights


def test_a_source_repeats_no_row_before_it_has_given_all_and_then_takes_a_new_order():
    order = mixed((100, 10), ["1", "3"])
    steps = [order.rows(step) for step in range(1, 51)]
    assert all(sum(row < 100 for row in rows) == 2 for rows in steps)
    stream = [row for rows in steps for row in rows]
    assert sorted(row for row in stream if row < 100) == list(range(100))
    epochs = np.reshape([row for row in stream if row >= 100], (30, 10)).tolist()
    assert all(sorted(epoch) == list(range(100, 110)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 30


def test_a_step_depends_on_the_seed_and_its_number_alone():
    late = 10**12
    assert mixed((50, 50), ["0.7", "0.3"]).rows(late) == mixed((50, 50), ["7", "3"]).rows(late)
    assert mixed((50, 50), ["7", "3"]).rows(late) != mixed((50, 50), ["7", "3"], seed=1).rows(late)
    assert mixed((50, 50), ["7", "3"]).rows(3) == [48, 27, 95, 42, 4, 64, 25, 6], "stored runs depend on this order"


def test_held_out_rows_are_never_drawn():
    order = mixed((6, 4), ["1", "1"], subset=np.array([0, 2, 5, 9]))
    assert Counter(row for step in (1, 2, 3) for row in order.rows(step)) == {0: 4, 2: 4, 5: 4, 9: 12}


@pytest.mark.parametrize("column", ["text", "completion"])
def test_rows_that_sources_share_are_on_one_side_of_the_holdout(tmp_path, column):
    """No prompt groups these: documents have none, and the conversations all have the same."""
    records = [{"prompt": "Write a poem.", column: f"row {row}"} for row in range(30)]
    sources = [write(tmp_path / "a.jsonl", records), write(tmp_path / "b.jsonl", records[10:])]
    corpus = prepare(sources, BYTES, ReadOptions(64))
    split = sample_holdout(corpus, 12, 0, is_weighted_mix=True)
    training, held_out = ({corpus[row].ids.tobytes() for row in rows} for rows in split)
    assert len(split.held_out) in (12, 13) and not training & held_out


def test_the_holdout_leaves_each_source_a_row(tmp_path):
    sources = [
        write(tmp_path / f"{name}.jsonl", [{"text": f"{name}{row}"} for row in range(count)])
        for name, count in {"a": 1, "b": 20, "c": 2}.items()
    ]
    corpus = prepare(sources, BYTES, ReadOptions(64))
    for split in [*(sample_holdout(corpus, 22, seed, True) for seed in range(5)), last_of_each_source((1, 20, 2), 22)]:
        assert np.searchsorted([1, 21], split.training, side="right").tolist() == [0, 1, 2]
    assert last_of_each_source((31, 11), 4).held_out.tolist() == [28, 29, 30, 41]


def test_each_source_has_its_own_columns_and_format(tmp_path):
    table = tmp_path / "a.csv"
    table.write_text("mr,ref\nq,first\nr,second\n")
    swapped = write(tmp_path / "b.jsonl", [{"mr": "third", "ref": "q"}, {"mr": "unread", "ref": "r"}])
    sources = [str(table), f"{swapped}::train[:1]::prompt=ref,completion=mr"]
    columns = {"prompt": "mr", "completion": "ref"}
    check_samples(sources, columns, "train")
    corpus = prepare(sources, BYTES, ReadOptions(64, columns))
    assert (answers_of(corpus), corpus.source_rows) == (["first", "second", "third"], (2, 1))
    # The cache tells the mappings apart.
    corpus = prepare([str(table), f"{swapped}::train[:1]"], BYTES, ReadOptions(64, columns))
    assert answers_of(corpus) == ["first", "second", "q"]
    with pytest.raises(UserError, match=r"(?s)a\.csv, line 2.*PATH::NAME=COLUMN"):
        check_samples(sources, {}, "train")


def test_the_cache_tells_apart_the_same_files_in_other_sources(tmp_path):
    a, _, c = (write(tmp_path / f"{name}.jsonl", [{"text": name * 2}]) for name in "abc")
    assert prepare([str(tmp_path / "[ab].jsonl"), c], BYTES, ReadOptions(64)).source_rows == (2, 1)
    assert prepare([a, str(tmp_path / "[bc].jsonl")], BYTES, ReadOptions(64)).source_rows == (1, 2)


@pytest.mark.parametrize(
    "flags",
    [
        "--data a b --data-weights 3,1",
        "--data a --data b --data-weights 0.75 .25",
        "--data a --data-weights 75% --data b --data-weights 25%",
    ],
)
def test_flags_give_the_shares(flags):
    assert shares_of(parse(TrainConfig, "train", flags.split()).data_weights) == (Fraction(3, 4), Fraction(1, 4))


@pytest.mark.parametrize(
    "weights", [[1], [1, 2, 3], [1, 0], [1, -1], "1,nan", "1,inf", "1,1e999999", "0,7 0,3", [1, True], [], "a,b"]
)
def test_bad_weights_are_refused(weights):
    with pytest.raises(UserError, match="--data-weights"):
        make(TrainConfig, {"data": ["a", "b"], "data_weights": weights})


def test_toml_tables_say_what_the_flags_say(tmp_path):
    path = tmp_path / "mix.toml"
    first = '[[data]]\npath = "a.csv"\ncolumns = {prompt = "mr", completion = "ref"}\nweight = 3\n'
    path.write_text(first + '[[data]]\npath = "b.jsonl"\nweight = 0.5\n')
    flags = ["--data", "a.csv::prompt=mr,completion=ref", "b.jsonl", "--data-weights", "3,0.5"]
    assert parse(TrainConfig, "train", [str(path)]) == parse(TrainConfig, "train", flags)
    for text, message in {
        first + '[[data]]\npath = "b.jsonl"\n': "a weight in every",
        "data_weights = [1]\n" + first: "a weight in every",
        first + "lr = 0.1\n": "'lr'.*above the first table",
        "[[data]]\nweight = 1\n": "needs a path",
        '[[data]]\npath = "a"\ncolumns = ["mr"]\n': "must be a table",
    }.items():
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            parse(TrainConfig, "train", [str(path)])
