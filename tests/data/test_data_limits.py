"""Small files that expand to huge records. Each is read in a process that has far less memory than the record."""

import datetime
import decimal
import gzip
import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core import values
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes
from atoll.data.readers import decoder
from atoll.data.readers.decoder import Decoder
from atoll.data.readers.hub import HubDataset, read_hub
from atoll.data.readers.parquet import read_parquet
from atoll.data.sources import find_parts
from atoll.serving.prompts import read_records

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")

MB = 10**6
READ = """
import resource, sys
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.data.sources import find_parts
from atoll.planning.traces import read_faults, read_requests

def data(name):
    for record in find_parts(name, lambda names: "text" in names, ReadNotes())[0].records():
        pass

readers = {"data": data, "faults": lambda name: read_faults(name, None), "requests": read_requests}
resource.setrlimit(resource.RLIMIT_DATA, (450_000_000, resource.RLIM_INFINITY))
try:
    readers[sys.argv[1]](sys.argv[2])
except UserError as error:
    print(error)
"""


def write_gzip(path, start, repeated, total_bytes=1000 * MB):
    """gzip members can be concatenated, so only one block is ever compressed."""
    block = (repeated * max(1, MB // len(repeated))).encode()
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(block) * (total_bytes // len(block)))
    return path


def refusal(reader, path):
    done = subprocess.run([sys.executable, "-c", READ, reader, path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fields_of(path):
    return [record.fields for record in find_parts(str(path), lambda names: "text" in names, ReadNotes())[0].records()]


TEXT_FILES = {
    "quoted-lines.csv.gz": ("data", 'text\n"', 'ab\n","', "line 2: a record has more than 2,000,000 separators"),
    "long-cells.tsv.gz": ("data", 'text\n"', "a" * 999 + '\n"\t"', "line 2: a record is longer than 32,000,000"),
    "one-cell.csv.gz": ("data", 'text\n"', "a" * 99 + "\n", "line 2: a record is longer than 32,000,000"),
    "wide-row.csv.gz": ("data", "text\n", "ab," * 10 * MB + "\n", "line 2: a record has more than 2,000,000"),
    "wide-titles.csv.gz": ("data", "", "ab," * 10 * MB + "\n", "no header within its first 1,000,000 characters"),
    "string.jsonl.gz": ("data", '{"text": "', "a", "line 1: a record is longer than 32,000,000"),
    "objects.json.gz": ("data", '[\n{"text": [', "{},", "line 2: a record has more than 2,000,000 values"),
    "nested.jsonl.gz": ("data", '{"text": [', "[" * 50 + "]" * 50 + ",", "a record has more than 2,000,000 values"),
    "requests.csv.gz": ("requests", 'time,input_tokens,output_tokens\n"', "a" * 99 + '\n","', "longer than 32,000,000"),
    "titles.csv.gz": ("faults", "", "a" * 30 * MB + "\n", "no header within"),
    "spot.csv.gz": ("faults", "0,add,a\n", "1,add," + "b" * 30 * MB + "\n", "line 2 is longer than 2,000"),
    "names.csv.gz": ("faults", "seconds,event,node\n", "1,add," + "b" * MB + "\n", "name is longer than 1,000"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_gigabyte_of_text_is_refused_before_it_is_expanded(tmp_path, name):
    reader, start, repeated, message = TEXT_FILES[name]
    assert message in refusal(reader, write_gzip(tmp_path / name, start, repeated))


def test_a_gigabyte_line_of_prompts_is_refused(tmp_path):
    records = read_records(str(write_gzip(tmp_path / "a.txt.gz", "Hi\n\n" + "b" * MB + "\n", "a")), ReadNotes())
    assert next(records) == (f"{tmp_path}/a.txt.gz, line 1", {"prompt": "Hi"})
    assert next(records) == (f"{tmp_path}/a.txt.gz, line 3", {"prompt": "b" * MB})
    with pytest.raises(UserError, match="line 4: a record is longer than 32,000,000"):
        next(records)


@pytest.mark.slow
def test_records_near_the_limits_are_read(tmp_path):
    text = "a, [{\n" * MB + "b" * 18 * MB
    (tmp_path / "a.jsonl").write_text(2 * json.dumps({"text": text, "ids": [0] * 1_900_000}))
    assert [(fields["text"], len(fields["ids"])) for fields in fields_of(tmp_path / "a.jsonl")] == [
        (text, 1_900_000)
    ] * 2
    (tmp_path / "a.csv").write_text("text\n" + f'"{text}"\n' * 2)
    assert fields_of(tmp_path / "a.csv") == [{"text": text}] * 2
    pq.write_table(pa.table({"text": [text] * 2}), tmp_path / "a.parquet", compression="zstd")
    assert fields_of(tmp_path / "a.parquet") == [{"text": text}] * 2


def test_json_inside_a_cell_has_the_limit_on_values():
    with pytest.raises(BadRecord, match="'messages' has more than 2,000,000 values"):
        values.as_structure("[" + "{}," * 10 * MB + "{}]", list, "'messages'")


@given(st.lists(st.text('a,[{"\\'), min_size=1, max_size=12), st.integers(0, 100))
def test_only_marks_outside_strings_count_as_values(strings, length):
    text = json.dumps(strings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "MAX_RECORD_VALUES", len(strings))
        assert not values.has_too_many_values(text)
        assert not values.has_too_many_values(text[:length])
        assert values.has_too_many_values(json.dumps([*strings, ""]))


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [value])


# The limit is lowered, so that the files are quick to write.
PARQUET_COLUMNS = {
    "compressed page": (lambda: pa.array(["a" * 100 * MB]), {"use_dictionary": False}),
    "dictionary": (lambda: one_list(repeated("a" * MB, 1000)), {}),
    "run lengths": (lambda: one_list(pa.nulls(12 * MB, pa.int64())), {}),
    "shared prefixes": (
        lambda: one_list(pa.array(["a" * MB] * 100)),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
}


def write_parquet(path, column, **options):
    pq.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False, **options)
    return path


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(decoder, "BASE_MEMORY_BYTES", 64 * MB)


@pytest.mark.parametrize("kind", PARQUET_COLUMNS)
def test_parquet_is_refused_before_it_is_expanded(tmp_path, small_limit, kind):
    column, options = PARQUET_COLUMNS[kind]
    shared = Decoder()
    with pytest.raises(UserError, match=r"a\.parquet expands to more than 6\d MB at once"):
        list(read_parquet(write_parquet(tmp_path / "a.parquet", column(), **options), shared))
    assert len(list(read_parquet(write_parquet(tmp_path / "b.parquet", ["a", "b"]), shared))) == 2


def test_a_parquet_row_group_may_be_larger_than_the_memory_limit(tmp_path, small_limit):
    column = pa.DictionaryArray.from_arrays(np.int8([0] * 200 + [1] * 200 + [0]), ["short", "a" * MB])
    records = read_parquet(write_parquet(tmp_path / "a.parquet", column), Decoder())
    assert [len(record.fields["text"]) for record in records] == [5] * 200 + [MB] * 200 + [5]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda: pa.array([["a"], ["a" * MB] * 33]), "row 2: a record is longer than 32,000,000"),
        (lambda: one_list(pa.nulls(3 * MB, pa.int64())), "row 1: a record has more than 2,000,000 values"),
    ],
)
def test_parquet_rows_have_the_limits_of_other_records(tmp_path, column, message):
    with pytest.raises(UserError, match=message):
        fields_of(write_parquet(tmp_path / "a.parquet", column()))


def test_parquet_values_keep_their_types(tmp_path):
    row = {"text": None, "a": decimal.Decimal("2.50"), "b": datetime.date(2024, 1, 2), "c": b"\xff", "d": [True, None]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert repr(fields_of(tmp_path / "a.parquet")) == repr([row])


def test_a_decoder_that_dies_is_a_refusal_and_none_is_left_behind(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", repeated("a" * 1000, 50_000))
    before = set(psutil.Process().children())
    shared = Decoder()
    records = read_parquet(path, shared)
    next(records)
    (child,) = set(psutil.Process().children()) - before
    child.kill()
    with pytest.raises(UserError, match=r"a\.parquet cannot be read after row \d+"):
        list(records)
    assert len(list(read_parquet(path, shared))) == 50_000
    del shared
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def hub_set(tmp_path, monkeypatch):
    """`datasets` streams a local folder as it does a repository."""

    def dataset_info(name, revision, files_metadata):
        return SimpleNamespace(siblings=[SimpleNamespace(size=file.stat().st_size) for file in folder.iterdir()])

    folder = tmp_path / "set"
    folder.mkdir()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    return folder, HubDataset(str(folder), None, "train", "main")


def test_a_hub_data_set_is_read_by_the_real_library(hub_set):
    folder, hub = hub_set
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "name": "b"}]}] * 1000
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")
    assert [record.fields for record in read_hub(hub)] == rows


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_gzip(folder / "train.jsonl.gz", '{"text": "', "a"),
        lambda folder: write_gzip(folder / "train.csv.gz", 'text\n"', "a" * 99 + "\n"),
        lambda folder: write_parquet(folder / "train.parquet", one_list(repeated("a" * MB, 1000))),
    ],
    ids=["json", "csv", "parquet"],
)
def test_a_gigabyte_record_on_the_hub_is_refused(hub_set, write):
    folder, hub = hub_set
    write(folder)
    with pytest.raises(UserError, match=r"expands to more than \d{3} MB"):
        list(read_hub(hub))
