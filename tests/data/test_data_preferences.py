"""Preference pairs and labeled responses, in the shapes of other projects."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data import look_alikes as like
from data.look_alikes import BYTES, answers_of, assistant, jsonl, load, scored_texts, user
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.data.describe import describe
from atoll.data.holdout import sample_holdout
from atoll.data.kinds import find_kind
from atoll.data.prepare import ReadOptions, prepare
from atoll.data.preview import check_samples

PAIRS = [("Why, then?", 'Say "café";\nnow', "Say no"), ("2 + 5?", "007", "8")]
PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}


def gpt(text):
    return {"from": "gpt", "value": text}


def human(text):
    return {"from": "human", "value": text}


def write(path, records):
    """In the format of the suffix. A table holds lists and objects as JSON."""
    cells = [[json.dumps(v) if isinstance(v, list | dict) else v for v in record.values()] for record in records]
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([records[0], *cells])
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [list(records[0]), *cells]:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text(jsonl(records), "utf-8")
    return str(path)


def read(path, records, kind=None, tokenizer=BYTES, seq_len=256, **columns):
    """As the command does: the columns choose the kind, unless an objective has."""
    source = write(path, records)
    check_samples(source, columns, "train")
    return prepare(source, tokenizer, ReadOptions(seq_len, columns, kind=kind or find_kind(source, columns, "train")))


def texts(corpus, row=0, tokenizer=BYTES):
    return [tokenizer.decode(sample.ids) for sample in corpus.samples(row)]


def responses(corpus, tokenizer=BYTES):
    rows = [corpus.samples(row) for row in range(len(corpus))]
    return [tuple("".join(scored_texts(sample, tokenizer)) for sample in row) for row in rows]


PAIR_SHAPES = {
    "TRL, standard": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "TRL, turns": lambda p, c, r: {"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]},
    "TRL, implicit": lambda p, c, r: {"chosen": [user(p), assistant(c)], "rejected": [user(p), assistant(r)]},
    "alpaca": lambda p, c, r: {"instruction": p, "input": "", "chosen": c, "rejected": r},
    "sharegpt": lambda p, c, r: {"conversations": [human(p)], "chosen": gpt(c), "rejected": gpt(r)},
    "Orca": lambda p, c, r: {"system": "", "question": p, "Chosen": c, "Rejected": r},
    "OpenAI": lambda p, c, r: {
        "input": {"messages": [user(p)], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [assistant(c)],
        "non_preferred_output": [assistant(r)],
    },
    "UltraFeedback": lambda p, c, r: {
        "prompt": p,
        "prompt_id": "a1",
        "chosen": [user(p), assistant(c)],
        "rejected": [user(p), assistant(r)],
        "messages": [user(p), assistant(c)],
        "score_chosen": 8.5,
    },
}
LABELED_SHAPES = {
    "TRL, standard": lambda p, c, label: {"prompt": p, "completion": c, "label": label},
    "TRL, turns": lambda p, c, label: {"prompt": [user(p)], "completion": [assistant(c)], "label": label},
    "alpaca": lambda p, c, label: {"instruction": p, "input": "", "output": c, "kto_tag": label},
    "sharegpt": lambda p, c, label: {"conversations": [human(p), gpt(c)], "kto_tag": label},
    "messages": lambda p, c, label: {"messages": [user(p), assistant(c)], "label": label},
}
LABELED = [(p, response, response == c) for p, c, r in PAIRS for response in (c, r)]
PLAIN_PAIRS = [PAIR_SHAPES["TRL, standard"](*pair) for pair in PAIRS]


def in_each_format(shapes, decoded):
    """Parquet and Excel take a process each, so only the shapes in `decoded` are saved in them."""
    slow = [pytest.param(*case, marks=pytest.mark.slow) for case in decoded]
    return [*((shape, suffix) for shape in shapes for suffix in ("jsonl", "csv")), *slow]


@pytest.mark.parametrize(
    ("shape", "suffix"), in_each_format(PAIR_SHAPES, [("OpenAI", "parquet"), ("sharegpt", "xlsx")])
)
def test_pairs_of_any_shape_and_format_give_the_same_tokens(tmp_path, shape, suffix):
    corpus = read(tmp_path / f"a.{suffix}", [PAIR_SHAPES[shape](*pair) for pair in PAIRS])
    assert corpus.kind == "pairs"
    assert corpus.fingerprint == read(tmp_path / "plain.jsonl", PLAIN_PAIRS).fingerprint


@pytest.mark.parametrize(
    ("shape", "suffix"), in_each_format(LABELED_SHAPES, [("TRL, turns", "parquet"), ("alpaca", "xlsx")])
)
def test_labeled_rows_of_any_shape_and_format_are_the_unpaired_pairs(tmp_path, shape, suffix):
    corpus = read(tmp_path / f"a.{suffix}", [LABELED_SHAPES[shape](*row) for row in LABELED])
    assert corpus.labels.tolist() == [True, False, True, False]
    assert corpus.fingerprint == read(tmp_path / "pairs.jsonl", PLAIN_PAIRS, "labeled").fingerprint


@pytest.mark.parametrize("shape", PAIR_SHAPES)
def test_supervised_fine_tuning_takes_the_chosen_response(tmp_path, shape):
    corpus = read(tmp_path / "a.jsonl", [PAIR_SHAPES[shape](*pair) for pair in PAIRS], "samples")
    plain = load(tmp_path / "b.jsonl", [{"prompt": p, "completion": c} for p, c, _ in PAIRS])
    assert corpus.fingerprint == plain.fingerprint


@pytest.mark.parametrize("template", [like.CHATML, like.LLAMA3, like.GEMMA])
def test_the_tokens_are_the_chat_templates_and_only_the_last_response_has_a_loss(tmp_path, template):
    tokenizer = like.tokenizer_with(template)
    prompt = [user("q"), assistant("earlier"), user("r")]
    record = {"chosen": [*prompt, assistant("good")], "rejected": [*prompt, assistant("gone")]}
    corpus = read(tmp_path / "a.jsonl", [record], tokenizer=tokenizer)
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
    for sample, turns in zip(corpus.samples(0), record.values(), strict=True):
        assert sample.ids.tolist() == tokenizer.apply_chat_template(turns, return_dict=False)
        assert np.flatnonzero(sample.loss_mask).tolist() == list(range(start, len(sample.ids)))


def test_plain_text_pairs_skip_the_chat_template(tmp_path):
    tokenizer = like.tokenizer_with(like.CHATML)
    explicit = [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}]
    implicit = [{"chosen": "The sky is blue.", "rejected": "The sky is green."}]
    for corpus in (
        read(tmp_path / "a.jsonl", explicit, tokenizer=tokenizer, text="prompt"),
        read(tmp_path / "b.jsonl", implicit, tokenizer=tokenizer),
    ):
        assert texts(corpus, 0, tokenizer) == ["<s>The sky is blue.</s>", "<s>The sky is green.</s>"]
        assert responses(corpus, tokenizer) == [(" blue.</s>", " green.</s>")]


def test_columns_name_a_pair_or_a_label(tmp_path):
    expected = read(tmp_path / "plain.jsonl", PLAIN_PAIRS)
    records = [{"ask": p, "A": c, "B": r} for p, c, r in PAIRS]
    assert read(tmp_path / "a.csv", records, prompt="ask", chosen="a", rejected="b").fingerprint == expected.fingerprint
    records = [{"question": p, "answer": c, "liked": int(label)} for p, c, label in LABELED]
    assert read(tmp_path / "b.csv", records, label="liked").labels.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("good", "bad"), [("TRUE", "False"), ("1", "0"), ("1.0", "-1"), ("Yes ", "no"), ("WAHR", "FALSCH"), ("y", "n")]
)
def test_labels_as_people_spell_them(tmp_path, good, bad):
    records = [{"prompt": "q", "completion": "a", "label": label} for label in (good, good, "", bad)]
    corpus = read(tmp_path / "a.csv", records, "labeled")
    assert corpus.labels.tolist() == [True, True, False]
    assert "label is empty: 1" in " ".join(corpus.stats.notes)
    assert (find_kind(str(tmp_path / "a.csv"), {}, "train") == "labeled") == (bad in ("False", "FALSCH"))


def test_class_labels_do_not_choose_kto(tmp_path):
    """KTO would teach the model never to name the second class."""
    records = [{"prompt": "q", "completion": word, "label": label} for word, label in (("positive", 1), ("sad", 0))]
    with pytest.raises(UserError, match=r"line 2: .*name a class.*--objective kto"):
        read(tmp_path / "a.jsonl", records)
    corpus = read(tmp_path / "b.jsonl", [{"prompt": "q", "completion": word, "label": word} for word in ("up", "down")])
    assert answers_of(corpus) == ["up", "down"]
    assert "would take their label for undesirable: 1" in " ".join(corpus.stats.notes)


def test_labels_choose_kto_only_with_an_undesirable_response(tmp_path):
    good, bad = (
        write(tmp_path / f"{label}.jsonl", [{"prompt": "q", "completion": "a", "label": label}] * 2)
        for label in (True, False)
    )
    pairs = write(tmp_path / "pairs.jsonl", [PAIR])
    kinds = [find_kind(sources, {}, "train") for sources in ([good], [good, bad], [good, pairs])]
    assert kinds == ["samples", "labeled", "labeled"]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": "q", "completion": "good", "label": "math"}, {}),
        ({"prompt": "q", "completion": "good", "label": 1}, {}),
        ({"prompt": "q", "completion": "good", "chosen": True, "rejected": False}, {}),
        (PAIR, {"prompt": "prompt", "completion": "chosen"}),
        (PAIR, {"rejected": "-"}),
    ],
)
def test_columns_that_only_look_like_preferences_stay_supervised(tmp_path, record, columns):
    corpus = read(tmp_path / "a.jsonl", [record], **columns)
    assert (corpus.kind, answers_of(corpus)) == ("samples", ["good"])


@pytest.mark.parametrize(
    ("kind", "records", "message"),
    [
        ("pairs", [{"prompt": "q", "completion": "a"}], "line 1: .*needs preference pairs.*--objective sft"),
        ("pairs", [{"prompt": "q", "completion": "a", "label": True}], "needs preference pairs.*--objective kto"),
        ("labeled", [{"messages": [user("q"), assistant("a")]}], "with a `label`.*--columns label=YOURS"),
        (None, [{"prompt": "q", "chosen": "a"}, PAIR], "line 1: .*needs preference pairs"),
        (None, [PAIR, {"prompt": "q", "completion": "a"}], "line 2: .*needs preference pairs"),
        (None, [{"prompt": "q", "completion": "a", "label": word} for word in (False, "maybe")], "line 2: .*'maybe'"),
        (None, [{"chosen": "Yes", "rejected": "No"}], "do not begin with the same prompt"),
        (None, [{"task": "Say it", "chosen": "I do", "rejected": "I don't"}], "--columns prompt=task"),
        (None, [{"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]}], "same user's turn"),
        (None, [PAIR | {"images": ["cat.png"]}], "text only"),
        (None, [PAIR | {"rejected": None}], "no loss token"),
    ],
)
def test_data_that_does_not_fit_the_objective_is_refused(tmp_path, kind, records, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.jsonl", records, kind)


def test_plain_text_has_no_pairs(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt is plain text, but the objective needs preference pairs"):
        load(tmp_path / "a.txt", "Some text.", kind="pairs")


def test_several_sources_are_read_as_the_kind_that_all_of_them_allow(tmp_path):
    pairs = write(tmp_path / "a.jsonl", [PAIR])
    labeled = write(tmp_path / "b.jsonl", [{"prompt": "q", "completion": "a", "label": False}])
    plain = write(tmp_path / "c.jsonl", [{"prompt": "q", "completion": "a"}])
    assert [find_kind([pairs, other], {}, "train") for other in (pairs, labeled, plain)] == [
        "pairs",
        "labeled",
        "samples",
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pairs")


@settings(max_examples=12)
@given(lengths=st.tuples(*[st.integers(1, 60)] * 3))
def test_truncation_keeps_the_whole_prompt_in_both_samples_or_drops_the_pair(folder, lengths):
    records = [{"prompt": "p" * lengths[0], "chosen": "c" * lengths[1], "rejected": "r" * lengths[2]}, PAIR]
    whole = read(folder / "a.jsonl", records).samples(0)
    cut = read(folder / "a.jsonl", records, seq_len=64)
    if whole[0].loss_mask.argmax() >= 64:
        assert (len(cut), cut.stats.rows_unscored) == (1, 1)
        return
    assert cut.stats.rows_cut == any(len(sample.ids) > 64 for sample in whole)
    for ours, full in zip(cut.samples(0), whole, strict=True):
        np.testing.assert_array_equal(ours.ids, full.ids[:64])
        np.testing.assert_array_equal(ours.loss_mask, full.loss_mask[:64])


def test_a_pair_is_dropped_whole(tmp_path):
    records = [PAIR | {"rejected": "r" * 99}, PAIR | {"chosen": ""}, PAIR]
    corpus = load(tmp_path / "a.jsonl", records, seq_len=64, kind="pairs", overlong="drop")
    assert (len(corpus), corpus.stats.rows_dropped, corpus.stats.rows_unscored) == (1, 1, 1)


def test_pairs_with_equal_responses_are_counted(tmp_path):
    equal_once_cut = PAIR | {"chosen": "a" * 99 + "b", "rejected": "a" * 99 + "c"}
    corpus = read(tmp_path / "a.jsonl", [PAIR | {"rejected": "good"}, equal_once_cut, PAIR], seq_len=64)
    assert len(corpus) == 3
    assert "show no preference: 2" in " ".join(corpus.stats.notes)


@pytest.mark.parametrize("kind", ["pairs", "labeled"])
def test_no_prompt_is_on_both_sides_of_the_holdout(tmp_path, kind):
    records = [{"prompt": f"q{row % 20}", "chosen": f"a{row}", "rejected": f"b{row}"} for row in range(60)]
    corpus = read(tmp_path / "a.jsonl", records, kind)
    training, held_out = (
        {corpus.prompt_ids(row).tobytes() for row in rows} for rows in sample_holdout(corpus, 10, seed=0)
    )
    assert held_out and not training & held_out
    assert len(training | held_out) == 20


def test_the_preview_shows_both_samples_and_counts_the_labels(tmp_path):
    pairs = describe(read(tmp_path / "a.jsonl", [PAIR]), BYTES)
    shown = [[span["text"] for span in pairs[key] if span["scored"]] for key in ("example", "rejected_example")]
    assert shown[0][0].startswith("good") and shown[1][0].startswith("bad")
    assert pairs["lengths"]["max"] - pairs["lengths"]["min"] == len("good") - len("bad")
    records = [{"prompt": "q", "completion": "a", "label": label} for label in (False, True, False)]
    labeled = describe(read(tmp_path / "b.jsonl", records), BYTES)
    assert (labeled["rows"], labeled["desirable_rows"], labeled["example_label"]) == (3, 1, False)
