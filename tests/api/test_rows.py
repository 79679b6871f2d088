"""Data in memory gives what a file with the same rows gives."""

import json
import sys
from stat import S_IMODE

import datasets
import numpy as np
import pandas as pd
import pytest
from rollouts import write_rows
from served import PROMPTS, assert_greedy, stock_model

import atoll
from atoll.api.arguments import configured
from atoll.config.train import TrainConfig


def loss_of(model, data, **options):
    result = atoll.evaluate(model=model, data=data, dtype="float32", **options)
    return result["rows"], result["tokens"], result["loss"]


def as_conversation(row):
    return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]


def selected_from_more(rows):
    return datasets.Dataset.from_list([{"prompt": "no", "completion": "no"}, *rows]).select(range(len(rows), 0, -1))


def transformed(rows):
    table = datasets.Dataset.from_list([{"both": json.dumps(row)} for row in rows])
    return table.with_transform(lambda batch: pd.DataFrame(map(json.loads, batch["both"])).to_dict("list"))


def with_odd_columns(rows):
    frame = pd.DataFrame(rows, index=range(100, 100 + len(rows)))
    return frame.assign(day=pd.Timestamp("2026-01-31"), score=np.nan, count=pd.NA, vector=[np.ones(2)] * len(rows))


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "conversations": lambda rows: list(map(as_conversation, rows)),
    "Dataset": datasets.Dataset.from_list,
    "selected Dataset": selected_from_more,
    "formatted Dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "transformed Dataset": transformed,
    "DatasetDict": lambda rows: datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows[:1]), test=datasets.Dataset.from_list(rows)
    ),
    "DataFrame": with_odd_columns,
    "mix": lambda rows: [rows[:2], pd.DataFrame(rows[2:5]), datasets.Dataset.from_list(rows[5:])],
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_container_gives_the_loss_of_the_file(kind, model, rows, tmp_path):
    expected = loss_of(model, write_rows(tmp_path / "rows.jsonl", rows))
    assert expected[0] == len(rows)
    assert loss_of(model, CONTAINERS[kind](rows)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no permission bits.")
def test_rows_are_private_and_only_a_run_keeps_them(recipe, rows, monkeypatch, tmp_path):
    cache = tmp_path / "cache"
    monkeypatch.setenv("ATOLL_CACHE", str(cache))
    atoll.prepare_data(data=rows, dedup="exact")
    assert not list((cache / "rows").iterdir())
    with configured(TrainConfig, None, recipe) as config:
        pass
    (kept,) = (cache / "rows").iterdir()
    assert str(kept) in config.data
    assert (S_IMODE(cache.stat().st_mode), S_IMODE(kept.stat().st_mode)) == (0o700, 0o600)


def test_strings_are_texts_unless_they_name_files(model, tmp_path):
    texts = ["One and one make two.", "Two and two make four."]
    files = [str(write_rows(tmp_path / f"{index}.jsonl", [{"text": text}])) for index, text in enumerate(texts)]
    assert loss_of(model, texts) == pytest.approx(loss_of(model, files))
    assert loss_of(model, pd.Series(texts)) == pytest.approx(loss_of(model, files))
    with pytest.raises(atoll.UserError, match=r"gone\.jsonl"):
        loss_of(model, [files[0], "gone.jsonl"])


def test_a_missing_value_of_a_data_frame_is_no_text(model, rows, tmp_path):
    rows[0]["system"] = "Be brief."
    expected = loss_of(model, write_rows(tmp_path / "rows.jsonl", rows))
    assert loss_of(model, pd.DataFrame(rows)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"text": "a b"}, {"text": b"bytes"}], r"data\[1\] cannot be read: it holds a bytes"),
        ([{"text": "a b"}, 7], r"data\[1\] cannot be read: a row is a dict"),
        ([{"messages": as_conversation({"prompt": "a", "completion": "b"})}, {"messages": 3}], r"data\[1\]"),
        ({"text": ["a"]}, "cannot be a dict"),
        (iter(["a b"]), "Make a list of what is streamed"),
        (pd.DataFrame({"text": []}), "data has no rows"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
    ],
    ids=["bytes", "number", "messages", "dict", "iterator", "empty", "repeated column"],
)
def test_bad_data_is_named_as_the_caller_knows_it(data, message, model):
    with pytest.raises(atoll.UserError, match=message) as raised:
        atoll.prepare_data(model=model, data=data)
    assert "python-" not in str(raised.value)


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list, pd.DataFrame])
def test_removed_rows_are_named_by_their_index(container, rows):
    data = container([*rows, rows[1]])
    result = atoll.prepare_data(data=data, dedup="exact", filter=lambda row: row != rows[4])
    (filtered,) = result["cleaning"]["removed"]["filter"]["examples"]
    (repeated,) = result["cleaning"]["removed"]["exact"]["examples"]
    assert (filtered["place"], repeated["place"], repeated["matches"]["place"]) == ("data[4]", "data[9]", "data[1]")


@pytest.mark.slow
def test_a_run_resumes_with_equal_rows_and_refuses_others(recipe, rows):
    options = recipe | {"eval_data": pd.DataFrame(rows[:3])}
    atoll.train(**options | {"steps": 2})
    steps = []
    result = atoll.train(**options | {"data": datasets.Dataset.from_list(rows), "steps": 3}, on_step=steps.append)
    assert [line["step"] for line in steps] == [3]
    assert result.eval_loss == pytest.approx(loss_of(recipe["out"] / "model", rows[:3])[2], rel=1e-4)
    with pytest.raises(atoll.UserError, match="data"):
        atoll.train(**options | {"data": rows[1:]})


@pytest.mark.slow
def test_strings_are_prompts(model):
    options = {"model": model, "max_tokens": 4, "dtype": "float32"}
    outputs = atoll.generate(prompts=PROMPTS, **options)["outputs"]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert_greedy(stock_model(model), prompt, output["token_ids"])
    (as_turn,) = atoll.generate(prompts="Who is there?", chat=True, **options)["outputs"]
    (as_messages,) = atoll.generate(prompts=[{"role": "user", "content": "Who is there?"}], **options)["outputs"]
    assert as_turn == as_messages
    with pytest.raises(atoll.UserError, match=r"gone\.jsonl"):
        atoll.generate(prompts="gone.jsonl", **options)
