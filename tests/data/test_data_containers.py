"""The same records give the same tokens in every container."""

import bz2
import gzip
import json
import lzma
import pickle
import zipfile
from types import SimpleNamespace

import datasets
import huggingface_hub
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from data.look_alikes import BYTES, answers_of, assistant, jsonl, load, user

from atoll.core.errors import UserError
from atoll.core.values import parse_json_float
from atoll.data.prepare import ReadOptions, prepare
from atoll.data.readers.hub import HubDataset, read_hub
from atoll.data.rules_v1 import fingerprint_v1

CALL = {"type": "function", "function": {"name": "f", "arguments": {"city": "Rome"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "required": ["city"]}}}]
TABLES = {
    "pairs": [
        {"id": 1, "system_prompt": "Be brief.", "question": 'Why, "then"?', "context": "", "response": "007"},
        {"id": 2, "system_prompt": None, "question": "Café\n\tNA", "context": "A; b", "response": " 2.50 "},
    ],
    "labelled-turns": [
        {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("good")], "label": True},
        {"prompt": [user("d")], "completion": [assistant("bad")], "label": False},
    ],
    "calls": [
        {"messages": [user("a"), assistant(None, tool_calls=[CALL])], "tools": TOOLS},
        {"messages": [user("b"), assistant("c", weight=0), user("d"), assistant("e")], "tools": None},
    ],
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def read(path, **reading):
    return prepare(str(path), BYTES, ReadOptions(2048, **reading))


def flat(records):
    """As a table holds them."""
    return pd.DataFrame(records).map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)


def write_all(folder, records):
    frame = pd.DataFrame(records)
    frame.to_json(folder / "default.json")
    for orient in ("records", "split", "index", "table"):
        frame.to_json(folder / f"{orient}.json", orient=orient)
    flat(records).to_csv(folder / "a.csv")
    flat(records).to_csv(folder / "a.tsv", sep="\t", index=False)
    flat(records).to_excel(folder / "a.xlsx")
    pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(records), folder / "a.arrow")
    datasets.Dataset(pa.Table.from_pylist(records)).save_to_disk(folder / "saved")
    for suffix, compress in COMPRESSORS.items():
        # One member for each record, as parallel compressors and `cat` give.
        members = [compress(jsonl([record]).encode()) for record in records]
        (folder / f"a.jsonl.{suffix}").write_bytes(b"".join(members))
        (folder / f"a.csv.{suffix}").write_bytes(compress((folder / "a.csv").read_bytes()))


@pytest.mark.parametrize("name", TABLES)
def test_the_same_records_give_the_same_tokens_in_every_container(tmp_path, name):
    write_all(tmp_path, TABLES[name])
    found = {path.name: read(path).fingerprint for path in tmp_path.iterdir()}
    assert len(found) == 19
    assert found == dict.fromkeys(found, load(tmp_path / "clean.jsonl", TABLES[name]).fingerprint)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_compressed_file_is_refused(tmp_path, suffix):
    whole = COMPRESSORS[suffix](jsonl(TABLES["pairs"]).encode())
    for content in (whole[:-9], b"not compressed at all" * 9):
        with pytest.raises(UserError, match=rf"a\.jsonl\.{suffix} is not a whole"):
            load(tmp_path / f"a.jsonl.{suffix}", content)


@pytest.mark.parametrize("suffix", ["bz2", "xz", "zst"])
def test_a_gigabyte_record_is_refused_at_the_limit(tmp_path, suffix):
    compress = COMPRESSORS[suffix]
    with pytest.raises(UserError, match="longer than 32,000,000"):
        load(tmp_path / f"a.jsonl.{suffix}", compress(b'{"text": "') + compress(b"a" * 10**6) * 1000)


def test_json_numbers_keep_their_spelling(tmp_path):
    numbers = ["2.50", "1e3", "1E-2", "3", "0.1", "12345678901234567890.5"]
    lines = "".join(f'{{"prompt": "a", "completion": {number}}}\n' for number in numbers)
    assert answers_of(load(tmp_path / "a.jsonl", lines)) == numbers
    sent_to_a_reward = pickle.loads(pickle.dumps(parse_json_float("2.50")))
    assert type(sent_to_a_reward) is float and sent_to_a_reward == 2.5


def test_parquet_keeps_a_null_argument_that_was_written(tmp_path):
    def calling(tools, **arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [user("?"), assistant(None, tool_calls=[call])], "tools": tools}

    required = [calling(TOOLS, city=None), calling(TOOLS, city="Rome", days=2)]
    always_null = [calling(None, city="Rome", days=None)]
    for records in (required, always_null):
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
        corpus = read(tmp_path / "a.parquet")
        assert corpus.fingerprint == load(tmp_path / "a.jsonl", records).fingerprint
        assert ": null}" in answers_of(corpus)[0]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This release of datasets refuses mixed types.")
@pytest.mark.parametrize("name", ["mixed content", "differing keys", "mixed answers"])
def test_values_that_datasets_stores_as_json_are_decoded(tmp_path, name):
    call = {"function": {"name": "f", "arguments": {"city": None}}}
    records = {
        "mixed content": [
            {"messages": [user("a\n"), assistant("b"), {"role": "tool", "content": '{"c":1}'}, assistant("3")]},
            {"messages": [user([{"type": "text", "text": "d"}]), assistant("é")]},
        ],
        "differing keys": [{"prompt": [user("a")], "completion": [assistant(None, tool_calls=[call]), assistant("b")]}],
        "mixed answers": [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": 3}],
    }[name]
    expected = load(tmp_path / "a.jsonl", records).fingerprint
    loaded = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "cache"))
    assert "arrow.json" in str(loaded.data.schema)
    loaded.save_to_disk(tmp_path / "saved")
    loaded.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "saved").fingerprint == read(tmp_path / "a.parquet").fingerprint == expected


def test_a_hub_data_set_keeps_a_null_argument_that_its_tool_requires(tmp_path, monkeypatch):
    call = {"function": {"name": "f", "arguments": {"city": None}}}
    records = [{"messages": [user("?"), assistant(None, tool_calls=[call])], "tools": TOOLS}]
    expected = load(tmp_path / "a.jsonl", records).fingerprint
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, **options: SimpleNamespace(sha="1", siblings=[]))
    (tmp_path / "me/nulls").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "me/nulls/train.parquet")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    rows = [record.fields for record in read_hub(HubDataset(str(tmp_path / "me/nulls"), None, "train", "1"))]
    assert load(tmp_path / "b.jsonl", rows).fingerprint == expected


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_the_tables_of_its_visible_sheets(tmp_path):
    header = ["Prompt", "Completion"]
    path = workbook(
        tmp_path / "a.xlsx",
        about=[["Made in", "Rome"], ["on", "Monday"]],
        first=[["My data"], [], header, ["a", 3], [], ["b", 0.1 + 0.2], ["c", "x_x000D_\ny", "a remark"]],
        hidden=[header, ["d", "old"]],
        second=[header, ["e", True], ["f", pd.Timestamp("2024-01-02").to_pydatetime()]],
    )
    corpus = read(path)
    assert answers_of(corpus) == ["3", "0.3", "x\ny", "TRUE", "2024-01-02"]
    assert "Sheets skipped since they have no known columns: 1." in corpus.stats.notes


def test_a_sheet_that_is_named_as_a_test_split_is_not_trained_on(tmp_path):
    sheets = {name: [["prompt", "completion"], ["a", name]] for name in ("Train", "Test")}
    path = workbook(tmp_path / "a.xlsx", **sheets)
    assert answers_of(read(path)) == ["Train"]
    assert answers_of(prepare(str(path), BYTES, ReadOptions(2048), "eval")) == ["Test"]
    assert answers_of(read(workbook(path, about=[["Made in Rome"]], Test=sheets["Test"]))) == ["Test"]


def test_the_data_of_a_run_of_the_first_release_is_still_recognised(tmp_path):
    """That release skipped workbooks, read no label, and trained on the quotes of a JSON column."""

    def as_first_read(source, **columns):
        return fingerprint_v1([str(source)], BYTES, ReadOptions(2048, columns), uses_default_template=False)

    expected = load(tmp_path / "a.jsonl", [{"prompt": "a", "completion": '"b"'}]).fingerprint
    (tmp_path / "set").mkdir()
    table = pa.table({"prompt": ["a"], "completion": pa.array(['"b"'], pa.json_()), "label": [0]})
    pq.write_table(table, tmp_path / "set/a.pq")
    workbook(tmp_path / "set/b.xlsx", only=[["prompt", "completion"], ["c", "d"]])
    assert as_first_read(tmp_path / "set", label="-") == as_first_read(tmp_path / "set", label="label") == expected


def test_a_workbook_is_refused_with_the_place_and_the_cause(tmp_path):
    path = workbook(tmp_path / "a.xlsx", only=[["mr", "ref"], ["a b", "c d"]])
    with pytest.raises(UserError, match=r"sheet 'only', row 2: .*--columns prompt=mr,completion=ref"):
        read(path)
    assert answers_of(read(path, columns={"prompt": "mr", "completion": "ref"})) == ["c d"]
    with pytest.raises(UserError, match="B2 is a formula that was never calculated"):
        read(workbook(path, only=[["prompt", "completion"], ["a", "=1+1"]]))


@pytest.mark.slow
def test_a_workbook_that_expands_to_a_huge_cell_is_refused(tmp_path):
    small = workbook(tmp_path / "small.xlsx", only=[["text"]])
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            before, marker, after = source.read(name).partition(b">text<")
            target.writestr(name, before + (b">" + b"a" * 40_000_000 + b"<" if marker else b"") + after)
    with pytest.raises(UserError, match="longer than 32,000,000"):
        read(tmp_path / "a.xlsx")


def test_a_saved_data_set_is_read_without_its_caches_and_its_test_split(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"prompt": "a", "completion": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"completion": "cached"})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert answers_of(read(tmp_path / "saved")) == ["train"]
    assert answers_of(read(f"{tmp_path}/saved::test")) == ["test"]


@pytest.mark.parametrize(
    "table",
    ['prompt,completion\n"Why, then?",Because\n', "Question;Answer\na;b\n", "mr,ref\na b,c d\ne f,g h\n"],
)
def test_a_table_that_is_named_as_text_is_refused(tmp_path, table):
    with pytest.raises(UserError, match=r"holds records\. Rename it to end in \.csv"):
        load(tmp_path / "a.txt", table)


@pytest.mark.parametrize(
    "prose", ["Well, yes\nOh, no\nAh, so\n", "They read the old letter, text, and all\nThen they left.\n", 'a,"b\n']
)
def test_prose_with_commas_stays_text(tmp_path, prose):
    assert BYTES.decode(load(tmp_path / "a.txt", prose)[0].ids) == prose
