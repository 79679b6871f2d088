import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.look_alikes import BYTES, answers_of, assistant, jsonl, load, user
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.data.prepare import ReadOptions, prepare
from atoll.data.readers import json_stream, table
from atoll.data.schemas import ColumnMapping

PAIRS = [("Why, then?", 'Say "café";\nnow'), ("And?", "007")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
GOOD = '{"prompt": "a", "completion": "b"}\n'


def as_table(rows, separator=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def as_parquet(records):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), data)
    return data.getvalue()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n") + "\r\n"


def chat(*messages):
    return [{"messages": list(messages)}]


SAME = {
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": RECORDS,
    "windows.JSONL": windows(jsonl(RECORDS)),
    "zipped.jsonl.gz": gzip.compress(jsonl(RECORDS).encode(), mtime=0),
    "extra-keys.jsonl": [{"id": 1, "a": [], **RECORDS[0]}, {}, {"id": "x", "b": {"c": None}, **RECORDS[1]}],
    "plain.csv": as_table(PAIRS),
    "windows.CSV": windows(as_table(PAIRS)),
    "semicolons.csv": "sep=;\n" + as_table(PAIRS, ";", (" Prompt", "COMPLETION ")),
    "title.csv": "My data, 2024\n,\n" + as_table([PAIRS[0], ("", ""), (), PAIRS[1]]),
    "joined.csv": as_table(PAIRS[:1]) + as_table(PAIRS[1:]),
    "padded.csv": 'prompt, completion\n"Why, then?", "Say ""café"";\nnow"\nAnd?, 007\n',
    "tabs.tsv": as_table(PAIRS, "\t"),
    "tabs.csv": as_table(PAIRS, "\t"),
    "table.parquet": as_parquet(RECORDS),
    "alpaca.jsonl": [{"Instruction": p, "input": "", "Output": c, "text": "a copy"} for p, c in PAIRS],
    "response.jsonl": [{"instruction": p, "input": None, "response": c} for p, c in PAIRS],
    "question.jsonl": [{"QUESTION": p, "answer": c} for p, c in PAIRS],
    "openai.jsonl": [{"messages": [user(p), assistant(c)]} for p, c in PAIRS],
    "parts.jsonl": [{"messages": [user([{"type": "text", "text": p}]), assistant(c)]} for p, c in PAIRS],
    "turn-lists.jsonl": [{"prompt": [user(p)], "completion": [assistant(c)]} for p, c in PAIRS],
    "cells.csv": as_table([[json.dumps([user(p), assistant(c)])] for p, c in PAIRS], header=["messages"]),
    "sharegpt.jsonl": [
        {"conversations": [{"from": "human", "value": p}, {"From": "GPT", "Value": c}]} for p, c in PAIRS
    ],
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_in_any_form_have_one_fingerprint(tmp_path, name):
    corpus = load(tmp_path / name, SAME[name])
    assert answers_of(corpus) == [completion for _, completion in PAIRS]
    assert corpus.fingerprint == load(tmp_path / "clean.jsonl", RECORDS).fingerprint


BAD = {
    "broken.jsonl": (GOOD + '\n{"prompt": "a", "completion": \n' + GOOD, "line 3: this record is not valid JSON"),
    "object.jsonl": (GOOD + '{"prompt": "a", "completion": {}}', "line 2: 'completion' must be text, but it is an obj"),
    "prose.jsonl": (GOOD + "hello", "line 2: expected a JSON object"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
    "cases.jsonl": ('{"text": "a", "Text": "b"}', "line 1: the columns 'text', 'Text' both"),
    "half.jsonl": ('{"text": "a\\ud83d"}', "line 1: 'text' holds half of a character"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "line 1: a record is nested more than 100"),
    "deep-tools.jsonl": (GOOD[:-2] + ', "tools": [{"a": ' + "[" * 101 + "]" * 101 + "}]}", "more than 100 levels"),
    "mixed.jsonl": (GOOD + '{"prompt": "a", "text": "b"}', "line 2: the file mixes"),
    "cut.json": ("[\n" + GOOD, "line 3: the file ends inside the list"),
    "commas.json": ("[\n" + GOOD + GOOD + "]", "line 3: this is not valid JSON: a comma"),
    "wrapped.json": (json.dumps({"data": RECORDS}), "the records are inside 'data'"),
    "null.jsonl": (GOOD + jsonl(chat(user(None), assistant("b"))), "line 2: the content of turn 1 .* null"),
    "role.jsonl": (GOOD + '{"conversations": [{"from": "elf", "value": "a"}]}', "line 2: .*unknown role 'elf'"),
    "image.jsonl": (chat(user([{"type": "image_url"}])), "line 1: .*'image_url'. atoll reads only text"),
    "weight.jsonl": (chat(user("a"), assistant("b", weight=0.5)), "line 1: the weight .* 0 or 1"),
    "unclosed.csv": ('prompt,completion\na,"b\nb"\nc,"d\ne,f\n', "line 4: a quote in this row is unclosed"),
    "swallowed.csv": ('prompt,completion\nc,"d\ne,"f"\n', "line 2: a quote in this row is unclosed"),
    "wide.csv": ("prompt,completion\na,b\na,b,c\n", "line 3: this row has 3 cells"),
    "narrow.csv": ("prompt,completion\na,b\nc\n", "line 3: this row has 1 cells"),
    "twice.csv": ("text,text\na,b\n", "line 1: two columns are named 'text'"),
    "unknown.csv": ("id,mr,ref\n1,a b,c d\n", "line 2: .*--columns prompt=mr,completion=ref$"),
    "kinds.csv": ("kind,body\ntext,a b\ntext,c d\n", "the columns 'kind', 'body' are not"),
    "spaces.csv": ("my body\na\n", "--columns 'text=my body'$"),
    "latin.csv": ("text\nab\ncafé\n".encode("latin-1"), "line 3: this is not UTF-8"),
    "wide.txt": ("hello".encode("utf-16-le"), "line 1: a NUL character .* UTF-8"),
    "records.txt": (GOOD, "Rename it to end in .jsonl"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode(), mtime=0)[:-9], "not a whole gzip file"),
    "cut.parquet": (as_parquet(RECORDS)[:-9], "cannot be read as Parquet"),
    "null.parquet": (as_parquet([{"text": "ab", "id": 1}, {"text": None, "id": 2}]), "row 2: 'text' must be text"),
    "book.xlsx": (b"PK", "cannot be read as an Excel workbook"),
    "book.zip": (b"PK", "format of .* is unknown"),
    "empty.txt": ("\n", "no loss token. It is empty"),
    "questions.jsonl": (chat(user("a")), "no loss token. Only the assistant's responses"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_reported_by_file_and_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=message) as caught:
        load(tmp_path / name, content)
    assert name in str(caught.value)


def test_cells_stay_exactly_as_written(tmp_path):
    cells = ["NA", "None", "null", "007", "2024-01-02", " a, b ", '"q"', "x\n\ny", "z" * 200_000]
    assert answers_of(load(tmp_path / "a.csv", as_table([("q", cell) for cell in cells]), seq_len=300_000)) == cells


def test_columns_maps_other_names_and_wins_over_known_ones(tmp_path):
    content = as_table([(*pair, "x", "y") for pair in PAIRS], header=("MR", "ref", "prompt", "answer"))
    corpus = load(tmp_path / "a.csv", content, columns={"prompt": "mr", "completion": "Ref"})
    assert corpus.fingerprint == load(tmp_path / "clean.jsonl", RECORDS).fingerprint
    assert corpus.stats.notes == ["Columns that are not read: answer, prompt."]
    with pytest.raises(UserError, match="--columns names 'rfe', but the columns are 'MR', 'ref'"):
        load(tmp_path / "a.csv", content, columns={"prompt": "mr", "completion": "rfe"})
    with pytest.raises(UserError, match="atoll's name first"):
        load(tmp_path / "a.csv", content, columns={"mr": "prompt"})


def test_alpaca_extras_become_turns(tmp_path):
    record = {"instruction": "Add.", "input": "1 2", "output": 3, "system": "Count.", "history": [["Hi", "Yo"]]}
    turns = chat(
        {"role": "system", "content": "Count."}, user("Hi"), assistant("Yo"), user("Add.\n\n1 2"), assistant("3")
    )
    assert load(tmp_path / "a.jsonl", [record]).fingerprint == load(tmp_path / "b.jsonl", turns).fingerprint


def test_parquet_adds_no_nulls_to_arguments_whose_keys_vary(tmp_path):
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ({"a": 1}, {"b": "x"})]
    records = [{"messages": [user("?"), assistant(None, tool_calls=call)]} for call in calls]
    corpus = load(tmp_path / "a.parquet", as_parquet(records))
    assert corpus.fingerprint == load(tmp_path / "a.jsonl", records).fingerprint
    assert '"arguments": {"b": "x"}}' in answers_of(corpus)[1]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n")])
def test_a_record_beyond_the_limit_is_refused(tmp_path, name, start):
    with pytest.raises(UserError, match="longer than 32,000,000 characters"):
        load(tmp_path / name, start + "a" * 33_000_000)


def test_folders_and_globs_read_their_data_files_in_order(tmp_path):
    folder = tmp_path / "set[1]"
    (folder / "more").mkdir(parents=True)
    (folder / "a.jsonl").write_text(jsonl(RECORDS[:1]))
    (folder / "more" / "b.CSV").write_text(as_table(PAIRS[1:]))
    for name in ("README.md", "LICENSE.txt", "._a.jsonl", "logo.png", "dataset_info.json"):
        (folder / name).write_text("not data")
    clean = load(tmp_path / "clean.jsonl", RECORDS).fingerprint
    for source in (folder, tmp_path / "set*" / "**" / "*"):
        corpus = prepare(str(source), BYTES, ReadOptions(2048))
        assert corpus.fingerprint == clean
        assert "Files read: 2." in corpus.stats.notes
    with pytest.raises(UserError, match="has no data files"):
        prepare(str(folder / "*.tsv"), BYTES, ReadOptions(2048))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "file"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@settings(max_examples=30)
@given(
    records=st.lists(st.dictionaries(st.text(max_size=4), VALUES, max_size=3), max_size=4),
    as_array=st.booleans(),
    indent=st.sampled_from([None, 1]),
    block_chars=st.integers(1, 40),
)
def test_json_reads_back_wherever_the_blocks_end(scratch, records, as_array, indent, block_chars):
    texts = [json.dumps(record, indent=indent) for record in records]
    scratch.write_text("[" + ",\n".join(texts) + "]" if as_array else "\n".join(texts))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "BLOCK_CHARS", block_chars)
        found = list(json_stream.read_json(scratch))
    assert [record.fields for record in found] == records
    lines = [1 + sum(text.count("\n") + 1 for text in texts[:index]) for index in range(len(texts))]
    assert [record.place for record in found] == [f"{scratch}, line {line}" for line in lines]


CELLS = st.text('ab ,;\t|"\né', max_size=8)


@given(rows=st.lists(st.tuples(CELLS, CELLS.filter(str.strip)), max_size=5), separator=st.sampled_from(",;\t|"))
def test_tables_read_back_with_any_separator(scratch, rows, separator):
    scratch.write_bytes(windows(as_table(rows, separator)).encode())
    found = table.read_table(scratch, ",", ColumnMapping({}).is_header, ReadNotes())
    assert [tuple(record.fields.values()) for record in found] == rows


KEYS = st.sampled_from(["role", "content", "tool_calls", "function", "name", "arguments", "weight", "type", "text"])
LEAVES = SCALARS | st.sampled_from(["assistant", "user", "function_call", "{}", "[]"])
SHAPES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=8)


@given(turn=st.dictionaries(KEYS, SHAPES, max_size=3), tools=st.none() | SHAPES)
def test_any_turn_loads_or_is_refused_with_its_place(scratch, turn, tools):
    messages = [user("a"), assistant("b"), user("c"), assistant("d") | turn]
    try:
        corpus = load(scratch.with_suffix(".jsonl"), [{"messages": messages, "tools": tools}])
    except UserError as error:
        assert "file.jsonl, line 1: " in str(error)
    else:
        assert answers_of(corpus)[0] == "b"
