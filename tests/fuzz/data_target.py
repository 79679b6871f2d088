"""Fuzz target: data files of every format, through to the turns of training and `generate`, and traces.

An input's first byte picks the file's name and how the rest is packed, so that mutations also reach the content of
gzip and Parquet files.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from atoll.chat import rewrite
from atoll.chat.messages import Chat
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.data.readers.arrow import read_arrow, saved_shards
from atoll.data.readers.decoder import Decoder
from atoll.data.readers.excel import read_excel
from atoll.data.readers.parquet import read_parquet
from atoll.data.schemas import ColumnMapping
from atoll.data.sources import find_parts
from atoll.planning.traces import read_faults, read_requests
from atoll.serving.prompts import content_of

_FOLDER = tempfile.TemporaryDirectory()
_DECODER = Decoder()
_COLUMNS = ColumnMapping({})

_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi?", "name": "a"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL], "weight": 0},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
    {"role": "assistant", "content": "Café.", "reasoning_content": "Hm."},
]
_SHAREGPT = [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}]
_RECORDS = [
    {"messages": _TURNS, "tools": _TOOLS},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
    {"conversations": _SHAREGPT, "system": "s"},
    {"instruction": "a", "input": "b", "output": 1.5, "history": [["c", "d"]]},
    {"prompt": _TURNS[:2], "input": "b", "completion": _TURNS[4:]},
    {"text": 'a, "b"\nc', "id": 7},
    {"question": "a", "context": ["b", "c"], "system_prompt": "s", "answer": "d", "label": False, "weight": 1},
    {"conversations": _SHAREGPT[:1], "chosen": {"from": "gpt", "value": "b"}, "rejected": "c"},
]
_TRACES = [
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n2023-11-16 18:15:50+01:00,396,109\n",
    b"seconds,event_type,node_id\n0,fault_end,b\n1,fault_start,a\n9.5,fault_end,a\n",
    b"Timestamp,Model,Request tokens,Response tokens,Log Type\n5,a,300,20,API log\n7,a,40,0,API log\n",
    b"Arrival time (ms),input_length,output_length\n0,3,4\n1500,5,6\n",
    b"0,add,node1\n5000,add,node2\n9000,remove,node1\n",
]
_JSON_TRACES = [
    b'{"time": 1.5, "prompt_tokens": 3, "completion_tokens": 4}\n',
    b'{"timestamp": 0, "input_length": 3, "output_length": 4, "hash_ids": [0]}\n',
    b'[{"event_time": 1, "event": "add", "node": 1}, {"event_time": 2, "event": "remove", "node": 1}]',
]


def _table(record, separator):
    text = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(text, delimiter=separator).writerows([["Title"], list(record), cells, cells])
    return text.getvalue().encode()


def _parquet(records, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, **options)
    return file.getvalue()


def _json_as_parquet(content):
    try:
        return _parquet(json.loads(content))
    except Exception:  # Arrow cannot store it, so no user has such a file.
        return content


def _json_in_arrow(content):
    """As a cell, as a turn and as a turn's content, where `datasets` stores values of mixed types."""
    cells = pa.array([content.decode(errors="replace")], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["assistant"]), cells], ["role", "content"])
    in_lists = [pa.ListArray.from_arrays([0, 1], items) for items in (cells, turns)]
    return _arrow(pa.table([*in_lists, cells], ["prompt", "completion", "id"]))


def _arrow(table):
    file = io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def _zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def _zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def _workbook_members():
    book = openpyxl.Workbook()
    for row in (["Title"], ["prompt", "completion"], ["a", 2.5], ["b", True]):
        book.active.append(row)
    file = io.BytesIO()
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        # docProps/ holds the time of writing.
        return {
            name: archive.read(name) for name in archive.namelist() if not name.startswith(("docProps", "xl/theme"))
        }


_SHEET = "xl/worksheets/sheet1.xml"
_WORKBOOK = _workbook_members()
_KINDS = {
    "jsonl": ("a.jsonl", bytes),
    "csv": ("a.csv", bytes),
    "tsv": ("a.tsv", bytes),
    "text": ("a.txt", bytes),
    "jsonl inside gzip": ("a.jsonl.gz", gzip.compress),
    "csv gzip": ("a.csv.gz", bytes),
    "text gzip": ("a.txt.gz", bytes),
    "parquet": ("a.parquet", bytes),
    "json as parquet": ("a.parquet", _json_as_parquet),
    "csv trace": ("trace.csv", bytes),
    "json trace": ("trace.json", bytes),
    "jsonl zstd": ("a.jsonl.zst", bytes),
    "csv bz2": ("a.csv.bz2", bytes),
    "text xz": ("a.txt.xz", bytes),
    "arrow": ("a.arrow", bytes),
    "xlsx": ("a.xlsx", bytes),
    "sheet inside xlsx": ("a.xlsx", lambda sheet: _zip(_WORKBOOK | {_SHEET: sheet})),
    "json inside arrow": ("a.arrow", _json_in_arrow),
    "save_to_disk state": ("state.json", bytes),
}


def seeds():
    text = "\ufeffSome text.\r\nCafé\tau lait\n".encode()
    contents = [("text", text), ("text gzip", gzip.compress(text, mtime=0))]
    for record in _RECORDS:
        contents += [
            ("jsonl", (json.dumps(record) + "\n").encode() * 2),
            ("jsonl inside gzip", json.dumps([record, record], indent=1).encode()),
            ("json as parquet", json.dumps([record]).encode()),
            ("csv", _table(record, ",")),
        ]
    contents += [
        ("tsv", _table(_RECORDS[3], "\t")),
        ("csv gzip", gzip.compress(_table(_RECORDS[5], ";"), mtime=0)),
        ("parquet", _parquet([_RECORDS[2]] * 3, compression="none", store_schema=False)),
        ("parquet", _parquet([_RECORDS[3]] * 3, compression="zstd", data_page_version="2.0", row_group_size=2)),
        ("parquet", _parquet([_RECORDS[5]] * 9, use_dictionary=False, column_encoding={"text": "DELTA_BYTE_ARRAY"})),
    ]
    contents += [
        ("jsonl zstd", _zstd(json.dumps(_RECORDS[3]).encode())),
        ("csv bz2", bz2.compress(_table(_RECORDS[5], ","))),
        ("text xz", lzma.compress(text, preset=0)),
        ("arrow", _arrow(pa.Table.from_pylist([_RECORDS[2]] * 3))),
        ("json inside arrow", json.dumps(_TURNS[2]).encode()),
        ("save_to_disk state", b'{"_data_files": [{"filename": "state.json"}], "_split": null}'),
        ("xlsx", _zip(_WORKBOOK)),
        ("sheet inside xlsx", _WORKBOOK[_SHEET]),
        ("jsonl", b'{"prompt": {"0": "a", "1": "b"}, "completion": {"0": 2.50, "1": 1e3}}'),
        ("jsonl", b'{"columns": ["prompt", "completion"], "index": [0], "data": [["a", "b"]]}'),
    ]
    contents += [("csv trace", trace) for trace in _TRACES]
    contents += [("json trace", trace) for trace in _JSON_TRACES]
    return [bytes([list(_KINDS).index(kind)]) + content for kind, content in contents]


def run(data):
    with suppress(UserError):
        read(data)


def read(data):
    """Raises `UserError` if training refuses the file, or if it is neither kind of trace."""
    if not data:
        return
    name, pack = list(_KINDS.values())[data[0] % len(_KINDS)]
    path = Path(_FOLDER.name, name)
    path.write_bytes(pack(data[1:]))
    if name == "state.json":
        saved_shards(path.parent)
        return
    if name.startswith("trace"):
        try:
            read_requests(str(path))
        except UserError:
            read_faults(str(path), None)
        return
    (part,) = find_parts(str(path), _COLUMNS.is_header, ReadNotes())
    if part.text:
        "".join(part.text()).encode()
        return
    # One decoder for all inputs, since starting one takes far longer than reading a file.
    decoded = {
        ".parquet": lambda: read_parquet(path, _DECODER),
        ".arrow": lambda: read_arrow(path, _DECODER),
        ".xlsx": lambda: read_excel(path, _DECODER, _COLUMNS.is_header, ReadNotes()),
    }
    records = decoded.get(path.suffix, part.records)()
    for record in list(records):
        with suppress(UserError):
            _check(content_of(record.fields, as_chat=False)[0])
        _check(_COLUMNS.read(record.fields, ReadNotes())[1])


def _check(content):
    """What is accepted must be text that a template can render and a tokenizer can take."""
    if not isinstance(content, Chat):
        content.encode()
        return
    for chat in (
        content,
        rewrite.inline_tools(content),
        rewrite.arguments_as_text(content),
        rewrite.fold_system(content),
    ):
        assert all(isinstance(turn["role"], str) and isinstance(turn["content"], str) for turn in chat.messages)
        json.dumps(chat, ensure_ascii=False).encode()
