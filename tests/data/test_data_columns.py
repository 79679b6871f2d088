"""A column that changes the result is honoured, or refused by name."""

import json
import shlex

import pytest
from data.look_alikes import answers_of, assistant, load, user

from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.data.schemas import ColumnMapping

PAIR = {"prompt": "q", "completion": "a"}
PASSAGE = "Rome is the capital of Italy."
EARLIER = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "earlier"}, {"from": "human", "value": "r"}]


def system(content):
    return {"role": "system", "content": content}


def turns(record, **columns):
    return ColumnMapping(columns).read(record, ReadNotes())[1].messages


READ_AS = {
    "dolly": (
        {"instruction": "q", "context": PASSAGE, "response": "a", "category": "closed_qa"},
        [user(f"q\n\n{PASSAGE}"), assistant("a")],
    ),
    "openorca": (
        {"id": "t0.1", "system_prompt": "s", "question": "q", "response": "a"},
        [system("s"), user("q"), assistant("a")],
    ),
    "input beside a question": ({"question": "q", "input": "i", "answer": "a"}, [user("q\n\ni"), assistant("a")]),
    "passages": (PAIR | {"context": ["b", "c"]}, [user("q\n\nb\nc"), assistant("a")]),
    "passages in a cell": (PAIR | {"context": '["b", "c"]'}, [user("q\n\nb\nc"), assistant("a")]),
    "a prompt that has its pieces": (
        {"prompt": f"{PASSAGE} Why?", "question": "Why?", "context": PASSAGE, "completion": "a"},
        [user(f"{PASSAGE} Why?"), assistant("a")],
    ),
    "system column and turn": (
        {"system": "s", "messages": [system("t"), user("q"), assistant("a")]},
        [system("s\n\nt"), user("q"), assistant("a")],
    ),
    "system column that copies the turn": (
        {"system": "s", "system_prompt": "s", "messages": [system("s"), user("q"), assistant("a")]},
        [system("s"), user("q"), assistant("a")],
    ),
    "harmless": (PAIR | {"id": 0, "label": "math", "image": None, "score": 0.3}, [user("q"), assistant("a")]),
    "turns in cells": (
        {"prompt": json.dumps([system("s"), user("q")]), "completion": json.dumps([assistant("a")])},
        [system("s"), user("q"), assistant("a")],
    ),
    "a completion that repeats its prompt": (
        {"prompt": "q", "completion": json.dumps([user("q"), assistant("a")])},
        [user("q"), assistant("a")],
    ),
    "other JSON in cells": (
        {"prompt": '[{"role": "admin"}]', "completion": json.dumps([user("x"), assistant("y")])},
        [user('[{"role": "admin"}]'), assistant(json.dumps([user("x"), assistant("y")]))],
    ),
}


@pytest.mark.parametrize("name", READ_AS)
def test_columns_become_turns(name):
    record, expected = READ_AS[name]
    assert turns(record) == expected


def test_a_row_gives_its_template_variables():
    chat = ColumnMapping({}).read(PAIR | {"chat_template_kwargs": '{"enable_thinking": false}'}, ReadNotes())[1]
    assert chat.template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("column", "bad", "good"),
    [("label", False, True), ("Label", "FALSE", "TRUE"), ("kto_tag", False, True), ("weight", 0, 1.0)],
)
def test_a_bad_answer_is_never_trained_on(tmp_path, column, bad, good):
    records = [
        {"prompt": "q", "completion": "bad", column: bad},
        {"messages": [user("q"), assistant("bad")], column: bad},
        {"prompt": "q", "completion": "good", column: good},
    ]
    corpus = load(tmp_path / "a.jsonl", records)
    assert answers_of(corpus) == ["good"]
    assert corpus.stats.rows_unscored == 2


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": EARLIER,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"conversations": json.dumps(EARLIER), "chosen": '{"from": "gpt", "value": "good"}', "rejected": "bad"},
        {"conversations": EARLIER, "chosen": "good", "rejected": "bad"},
        {"messages": [user("q"), assistant("bad")], "chosen": "good", "rejected": "bad"},
        {"messages": [user("q"), assistant("bad")], "chosen": "good", "rejected": " bad\n"},
        {
            "messages": [user("q"), assistant("good")],
            "chosen": [user("q"), assistant("good")],
            "rejected": [user("q"), assistant("bad")],
        },
    ],
)
def test_of_a_preference_pair_only_the_chosen_answer_is_trained_on(tmp_path, record):
    assert answers_of(load(tmp_path / "a.jsonl", [record])) == ["good"]


@pytest.mark.parametrize(
    ("record", "column", "results"),
    [
        (PAIR | {"label": 0}, "label", [[user("q"), assistant("a", weight=0)], [user("q"), assistant("a")]]),
        (PAIR | {"label": "bad"}, "label", [[user("q"), assistant("a", weight=0)], [user("q"), assistant("a")]]),
        (PAIR | {"weight": 0.5}, "weight", [[user("q"), assistant("a")]]),
        (PAIR | {"Images": ["cat.png"]}, "Images", [[user("q"), assistant("a")]]),
        (PAIR | {"choices": ["x", "y"]}, "choices", [[user("q\n\nx\ny"), assistant("a")], [user("q"), assistant("a")]]),
        (
            {"instruction": "i", "question": "q", "answer": "a"},
            "instruction",
            [[user("q\n\ni"), assistant("a")], [user("q"), assistant("a")]],
        ),
        (PAIR | {"label": "FALSCH"}, "label", [[user("q"), assistant("a", weight=0)], [user("q"), assistant("a")]]),
        ({"query": "q r", "chosen_response": "a b"}, "query", [[user("q r"), assistant("a b")]]),
    ],
)
def test_other_columns_are_refused_by_name_and_each_advice_works(record, column, results):
    with pytest.raises(UserError, match=repr(column)) as caught:
        turns(record)
    advice = [shlex.split(text.split()[0].rstrip("."))[0] for text in str(caught.value).split("--columns ")[1:]]
    assert [turns(record, **dict(pair.split("=") for pair in text.split(","))) for text in advice] == results


def test_turns_in_the_notation_of_python_are_refused():
    with pytest.raises(UserError, match="'prompt', which holds turns, must be a list in JSON"):
        turns({"prompt": str([user("q")]), "completion": "a"})


def test_a_rejected_transcript_is_never_the_answer(tmp_path):
    record = {"rejected": "Human: q Assistant: bad", "chosen": "Human: q Assistant: good"}
    assert answers_of(load(tmp_path / "a.jsonl", [record])) == [" good"]


def test_a_label_that_the_user_names_must_say_good_or_bad():
    assert turns(PAIR | {"ok": "Yes"}, label="ok") == [user("q"), assistant("a")]
    with pytest.raises(UserError, match="'ok' is 'maybe', but a label must be true or false"):
        turns(PAIR | {"ok": "Maybe"}, label="ok")
