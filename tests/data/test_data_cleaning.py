"""`atoll data` with `--dedup`, `--filter`, `--eval-data` and `--out`."""

import csv
import datetime
import json
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.test_data_similarity import edited, words
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import atoll
from atoll.cli import run
from atoll.core.records import ReadNotes, Record
from atoll.data.cleaning.writers import write_records
from atoll.data.sources import find_parts

RNG = random.Random(0)
QUESTIONS = [words(RNG, 30) for _ in range(6)]
ANSWERS = [words(RNG, 30) for _ in range(6)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(capsys):
    """Runs `atoll data --json`. Returns its result, or the errors if it is to fail."""

    def data(arguments, code=0):
        assert run(["data", *arguments.split(), "--json"]) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out)

    return data


def save(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(name):
    return [record.fields for record in find_parts(str(name), lambda _: True, ReadNotes())[0].records()]


def removed(result):
    return {step: found["rows"] for step, found in result["cleaning"]["removed"].items()}


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def pair(index, **others):
    return {"prompt": QUESTIONS[index], "completion": ANSWERS[index], **others}


SHAPES = {
    "text": lambda question, answer: {"text": f"{question} {answer}"},
    "alpaca": lambda question, answer: {"instruction": "Answer.", "input": question, "output": answer},
    "messages": lambda question, answer: {"messages": turns("Hello", "Hi", question, answer)},
    "pairs": lambda question, answer: {"prompt": question, "chosen": "No.", "rejected": answer},
    "whole pairs": lambda question, answer: {"chosen": turns(question, answer), "rejected": turns(question, "No.")},
    "text pairs": lambda question, answer: {"chosen": f"{question} - {answer}", "rejected": f"{question} + No."},
    "labeled": lambda question, answer: {"prompt": question, "completion": answer, "label": False},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_loses_its_copies_and_keeps_its_columns(shape, data):
    question, answer = QUESTIONS[0], ANSWERS[0]
    texts = [(question, answer), (question, ANSWERS[1]), (QUESTIONS[1], answer), (question, answer)]
    texts.append((question.upper(), edited(RNG, answer, 2)))
    rows = [SHAPES[shape](*text) | {"id": number, "meta": {"tags": ["é"]}} for number, text in enumerate(texts)]
    save("a.jsonl", rows)
    assert removed(data("--data a.jsonl --dedup exact --out exact.jsonl")) == {"exact": 1}
    assert load("exact.jsonl") == [*rows[:3], rows[4]]
    result = data("--data a.jsonl --dedup near --out near.jsonl")
    assert removed(result) == {"exact": 1, "near": 1} and load("near.jsonl") == rows[:3]
    (example,) = result["cleaning"]["removed"]["near"]["examples"]
    assert (example["place"], example["matches"]["place"]) == ("a.jsonl, line 5", "a.jsonl, line 1")


def test_what_changes_training_makes_a_row_different(data):
    def calling(city):
        call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        return {"messages": [*turns(QUESTIONS[0]), {"role": "assistant", "tool_calls": [call]}]}

    rows = [pair(0, label=True), pair(0, label=False), pair(1, weight=0), pair(1), pair(1, system="Be brief.")]
    rows += [{"prompt": "Why?", "chosen": ANSWERS[first], "rejected": ANSWERS[1 - first]} for first in (0, 1)]
    save("a.jsonl", [*rows, calling("Paris"), calling("Rome")])
    assert removed(data("--data a.jsonl --dedup near")) == {"exact": 0, "near": 0}


def test_a_folder_of_documents(data):
    Path("notes").mkdir()
    for name, text in {"a.txt": ANSWERS[0], "b.md": f"{ANSWERS[0]} The end.", "c.txt": ANSWERS[1]}.items():
        Path("notes", name).write_text(text)
    result = data("--data notes --dedup near --out notes/all.jsonl")
    assert load("notes/all.jsonl") == [{"text": ANSWERS[0]}, {"text": ANSWERS[1]}]
    assert "reads its rows twice" in result["warnings"][0]
    assert "part of the input" in data("--data notes --dedup near --out notes/all.jsonl", code=2)


def test_the_filter_comes_first_and_cannot_change_a_row(data):
    Path("keep.py").write_text("def good(row):\n    print('seen')\n    return row.pop('score') > 1\n")
    rows = [{"score": 0, "broken": True}, pair(0, score=0), pair(0, score=2), pair(0, score=3)]
    save("a.jsonl", rows)
    result = data("--data a.jsonl --filter keep.py:good --dedup exact --out b.jsonl")
    assert removed(result) == {"filter": 2, "exact": 1} and load("b.jsonl") == [rows[2]]
    assert (result["cleaning"]["rows_read"], result["cleaning"]["rows_kept"]) == (4, 1)


def test_from_python():
    rows = [pair(0, score=0), pair(1, score=2), pair(1, score=3)]
    result = atoll.prepare_data(data=rows, filter=lambda row: row["score"], dedup="near", out=Path("b.jsonl"))
    assert removed(result) == {"filter": 1, "exact": 1, "near": 0} and load("b.jsonl") == [rows[1]]


def test_overlap_is_found_across_shapes_and_removed_on_request(data):
    rows = [pair(0, system="Be brief."), pair(1) | {"completion": "Another."}, pair(2), pair(3), pair(3)]
    save("a.jsonl", [*rows, pair(4) | {"prompt": edited(RNG, QUESTIONS[4], 5)}])
    save("held.jsonl", [{"messages": turns(edited(RNG, QUESTIONS[index], 1), ANSWERS[index])} for index in (0, 1, 4)])
    reported = data("--data a.jsonl --eval-data held.jsonl --out b.jsonl")
    assert reported["overlap"]["rows"] == 3 and "--drop-overlap" in reported["warnings"][0]
    assert [found["matches"]["place"][-6:] for found in reported["overlap"]["examples"]] == [
        "line 1",
        "line 2",
        "line 3",
    ]
    assert len(load("b.jsonl")) == 6
    dropped = data("--data a.jsonl --eval-data held.jsonl --drop-overlap --dedup exact --out b.jsonl")
    assert removed(dropped) == {"overlap": 3, "exact": 1} and not dropped["warnings"] and load("b.jsonl") == rows[2:4]


def test_overlap_is_found_in_rows_that_were_saved_as_one_text(data):
    save("a.jsonl", [{"text": f"Question: {QUESTIONS[index]}\nAnswer: {ANSWERS[index]}"} for index in range(3)])
    save("held.jsonl", [pair(1), pair(5)])
    assert removed(data("--data a.jsonl --eval-data held.jsonl --drop-overlap")) == {"overlap": 1}


def test_the_printed_options_read_a_test_file_that_is_trained_on(data):
    save("a.jsonl", [pair(0)])
    save("test.jsonl", [pair(1)])
    sources = data("--data a.jsonl test.jsonl::train --out clean/{name}.jsonl")["cleaning"]["train_options"]["data"]
    assert data(f"--data {' '.join(sources)} --dedup exact")["cleaning"]["rows_kept"] == 2


def test_a_mix_keeps_its_columns_and_weights(data):
    save("x/a.jsonl", [pair(0), pair(1)])
    save("y/a.jsonl", [pair(0)])
    Path("b.csv").write_text(f"mr,ref\n{QUESTIONS[1]},{ANSWERS[1]}\nOne,Two\n")
    mix = "--data x/a.jsonl y/a.jsonl b.csv::prompt=mr,completion=ref --dedup exact"
    assert "{name}" in data(f"{mix} --out all.jsonl", code=2)
    assert "lose their --data-weights" in data("--data x y --data-weights 1 2 --out all.jsonl", code=2)
    result = data(f"{mix} --data-weights 1 2 3 --out clean/{{name}}.jsonl")
    assert result["cleaning"]["train_options"] == {
        "data": ["clean/1-a.jsonl", "clean/3-b.jsonl::prompt=mr,completion=ref"],
        "data_weights": ["1", "3"],
    }
    assert load("clean/3-b.jsonl") == [{"mr": "One", "ref": "Two"}] and "No row of y/a.jsonl" in result["warnings"][0]


@pytest.mark.parametrize("suffix", ["json", "jsonl.gz", "jsonl.xz", "csv", "tsv.zst", "xlsx", "parquet"])
def test_each_format_reads_back(suffix, data):
    save(
        "a.jsonl", [{"messages": turns('a,"b"\n\tc', "日本"), "id": "007"}, {"messages": turns("d", "e"), "late": "x"}]
    )
    data(f"--data a.jsonl --out b.{suffix}")
    rows = load(f"b.{suffix}")
    assert (rows[0]["id"], rows[1]["late"]) == ("007", "x")
    assert removed(data(f"--data a.jsonl b.{suffix} --dedup exact")) == {"exact": 2}


_CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=8)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.fixed_dictionaries({"id": st.just("1"), "text": _CELLS}), min_size=1), st.sampled_from([1, 2, 3]))
def test_any_text_is_written_as_it_is(rows, number):
    path = Path(("", "a.csv", "a.tsv", "a.json")[number])
    write_records(path, lambda: (Record("", row) for row in rows), is_from_csv=True)
    assert load(path) == rows


def test_numbers_keep_their_spelling_and_parquet_its_types(data):
    line = '{"question":"How much?","answer":2.50,"id":123456789012345678901234567890}\n'
    Path("a.jsonl").write_text(line)
    data("--data a.jsonl --out b.jsonl")
    assert Path("b.jsonl").read_text() == line
    table = pa.table({"text": ["a", "a"], "day": [datetime.date(2020, 1, 2)] * 2, "raw": [b"\xff"] * 2})
    pq.write_table(table, "a.parquet")
    data("--data a.parquet --dedup exact --out b.parquet")
    assert pq.read_table("b.parquet") == table.slice(0, 1)


def test_text_never_becomes_a_formula(data):
    save("a.jsonl", [{"prompt": "=1+1", "completion": "-5", "=note": "#N/A"}])
    data("--data a.jsonl --out b.xlsx")
    cells = [cell for row in openpyxl.load_workbook("b.xlsx").active for cell in row]
    assert {cell.data_type for cell in cells} == {"s"} and [cell.value for cell in cells[3:]] == ["=1+1", "-5", "#N/A"]
    assert "for a formula" in data("--data a.jsonl --out b.csv", code=2) and not Path("b.csv").exists()
    Path("own.csv").write_text("prompt,completion\n=1+1,- a list\n")
    data("--data own.csv --out b.csv")
    assert list(csv.reader(Path("b.csv").read_text().splitlines()))[1] == ["=1+1", "- a list"]


def test_only_our_own_unedited_file_is_replaced(data):
    save("a.jsonl", [pair(0), pair(0)])
    data("--data a.jsonl --out b.jsonl")
    data("--data a.jsonl --dedup exact --out b.jsonl")
    assert load("b.jsonl") == [pair(0)]
    Path("link.jsonl").hardlink_to("b.jsonl")
    for arguments in (
        "b.jsonl --out ./b.jsonl",
        "link.jsonl --out b.jsonl",
        "a.jsonl --eval-data b.jsonl --out b.jsonl",
    ):
        assert "part of the input" in data(f"--data {arguments}", code=2)
    save("b.jsonl", [pair(1)])
    assert "no record of writing it" in data("--data a.jsonl --out b.jsonl", code=2)
    assert load("b.jsonl") == [pair(1)]


FILTERS = """
def broken(row): return row["absent"]
def silent(row): row["prompt"] == ""
def mapping(row): return row
async def later(row): return False
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dedup near", "Give --data"),
        ("--data a.jsonl --drop-overlap", "Give --eval-data"),
        ("--data a.jsonl --dedup near --out cleaned", "not a data file's name"),
        ("--data a.jsonl --out b.txt", "must name a file that ends in"),
        ("--data a.jsonl --out a.jsonl/b.jsonl", "Cannot clean"),
        ("--data a.jsonl --dedup near --similarity 70", "--similarity"),
        ("--data a.jsonl --filter f.py:broken --out b.jsonl", "a.jsonl, line 1: --filter f.py:broken raised KeyError"),
        ("--data a.jsonl --filter f.py:silent --out b.jsonl", "keeps none of the 2 rows"),
        ("--data a.jsonl --filter f.py:mapping --out b.jsonl", "returned a dict"),
        ("--data a.jsonl --filter f.py:later --out b.jsonl", "returned a coroutine"),
        ("--data a.jsonl --eval-data a.jsonl --drop-overlap --out b.jsonl", "none is left"),
        ("--data a.jsonl text.jsonl --out b.jsonl", "both documents and conversations"),
        ("--data a.jsonl chat.jsonl --out b.csv", "b.csv would not give the same samples"),
        ("--data a.jsonl --out b.parquet", "one type for each column"),
        ("--data text.jsonl --out b.xlsx", "control characters"),
        ("--data a.jsonl odd.jsonl --out b.jsonl", "odd.jsonl, line 1: the columns"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_no_file(arguments, message, data):
    save("a.jsonl", [pair(0, id=1), pair(1, id="two")])
    save("text.jsonl", [{"text": "a\x01b"}])
    save("chat.jsonl", [{"messages": turns("a", "b")}])
    save("odd.jsonl", [{"x": "y"}])
    Path("f.py").write_text(FILTERS)
    before = set(Path().iterdir())
    assert message in data(arguments, code=2)
    assert set(Path().iterdir()) == before


@pytest.mark.slow
def test_the_rows_text_is_not_kept_in_memory(data):
    def peak_bytes(count):
        rng = random.Random(count)
        save("a.jsonl", [{"text": rng.randbytes(5000).hex()} for _ in range(count)])
        tracemalloc.start()
        try:
            data("--data a.jsonl --dedup near --out b.jsonl")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)
    assert peak_bytes(420) - peak_bytes(20) < 0.4 * 400 * 10_000


@pytest.mark.slow
def test_cleaning_needs_no_torch_and_says_what_it_did():
    save("a.jsonl", [pair(0), pair(0), pair(1)])
    program = "import sys; from atoll.cli import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "data", "--data", "a.jsonl", "--dedup", "near", "--out", "b c.jsonl"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for words_shown in ("Kept 2 of 3 rows.", "Exact duplicates removed: 1.\n  a.jsonl, line 2", "--data 'b c.jsonl'"):
        assert words_shown in printed


@pytest.mark.slow
def test_with_a_model_the_needs_are_those_of_the_cleaned_rows(data, monkeypatch, tmp_path):
    save("a.jsonl", [pair(0), pair(0), pair(1)])
    save("held.jsonl", [pair(1)])
    cleaned = data("--model tiny --data a.jsonl --dedup exact")
    assert (cleaned["rows"], cleaned["warnings"], cleaned["cleaning"]["files"]) == (2, [], [])

    Path("small").mkdir()
    usage = shutil.disk_usage(".")
    small = usage._replace(free=cleaned["disk_bytes"] - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: small if Path(path) == tmp_path / "small" else usage)
    plain = data("--model tiny --data a.jsonl --eval-data held.jsonl --out small/runs/first")
    assert (plain["rows"], plain["overlap"]["rows"], plain["free_disk_bytes"]) == (3, 1, small.free)
    assert "The disk is too small" in plain["warnings"][1]
    assert sorted(path.name for path in Path().rglob("*")) == ["a.jsonl", "held.jsonl", "small"]
