"""Writes records in the format that a file's name asks for, with all their columns."""

import csv
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from atoll.core.errors import UserError
from atoll.core.records import Record
from atoll.core.values import is_null
from atoll.data.readers.files import compression_of, content_suffix, format_of

Records = Callable[[], Iterator[Record]]
"""A table needs its columns first, so it goes through the records twice."""

_ADVICE = "Give --out a .jsonl file."
_FORMULA = re.compile(r"\s*[=+\-@](?![0-9.,]*\s*\Z)")
_EXCEL_CELL_CHARS = 32_767
_EXCEL_ROWS = 1_048_575
_PARQUET_BATCH_ROWS = 1024


def check_writable(path: Path) -> None:
    format = format_of(path)
    is_text = format in ("json", "csv", "tsv")
    if not (is_text or (format in ("xlsx", "parquet") and not compression_of(path))):
        raise UserError(
            f"--out {path} must name a file that ends in .jsonl, .json, .csv, .tsv, .xlsx or .parquet. "
            "The first four may have .gz, .bz2, .xz or .zst after that."
        )


def write_records(path: Path, records: Records, is_from_csv: bool) -> None:
    """`is_from_csv` says that every cell was in a CSV or TSV file, so that writing it there makes no new formula."""
    format = format_of(path)
    if format == "json":
        _write_json(path, records)
    elif format == "xlsx":
        _write_excel(path, records)
    elif format == "parquet":
        _write_parquet(path, records)
    else:
        _write_table(path, records, "\t" if format == "tsv" else ",", allows_formulas=is_from_csv)


def _write_json(path: Path, records: Records) -> None:
    is_array = content_suffix(path) == ".json"
    with _open_for_text(path) as file:
        separator = "[\n" if is_array else ""
        for place, fields in records():
            file.write(separator + _as_json(fields, place))
            separator = ",\n" if is_array else "\n"
        file.write("\n]\n" if is_array else "\n")


def _write_table(path: Path, records: Records, separator: str, allows_formulas: bool) -> None:
    with _open_for_text(path) as file:
        writer = csv.writer(file, delimiter=separator)
        for place, cells in _table_rows(records):
            formula = None if allows_formulas else next(filter(_FORMULA.match, cells), None)
            if formula:
                # The usual escape, a leading apostrophe, would become part of the training data.
                raise UserError(
                    f"{place}: in a {content_suffix(path)} file, a spreadsheet would take {formula[:40]!r} for a "
                    "formula. Give --out an .xlsx or a .jsonl file, in which it stays text."
                )
            writer.writerow(cells)


def _write_excel(path: Path, records: Records) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("data")

    def text_cell(text: str, place: str) -> Any:
        if len(text) > _EXCEL_CELL_CHARS or ILLEGAL_CHARACTERS_RE.search(text):
            raise UserError(
                f"{place}: an Excel cell cannot hold control characters, or more than {_EXCEL_CELL_CHARS:,} "
                f"characters. {_ADVICE}"
            )
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl would store =1+1 as a formula, and #N/A as an error.
        cell.number_format = "@"
        return cell

    try:
        for number, (place, cells) in enumerate(_table_rows(records)):
            if number > _EXCEL_ROWS:
                raise UserError(f"An Excel sheet cannot hold more than {_EXCEL_ROWS:,} rows. {_ADVICE}")
            sheet.append([text_cell(text, place) if text else None for text in cells])
    finally:
        workbook.save(path)  # Only this removes openpyxl's temporary file.


def _write_parquet(path: Path, records: Records) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def batches() -> Iterator[list[dict[str, Any]]]:
        rows = (record.fields for record in records())
        return iter(lambda: list(islice(rows, _PARQUET_BATCH_ROWS)), [])

    try:
        schema = pa.schema([])
        for batch in batches():
            schema = pa.unify_schemas([schema, pa.schema(pa.infer_type(batch))], promote_options="permissive")
        with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            for batch in batches():
                writer.write_table(pa.Table.from_pylist(batch, schema))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(f"Parquet needs one type for each column: {str(error)[:200]}. {_ADVICE}") from None


def _table_rows(records: Records) -> Iterator[tuple[str, list[str]]]:
    """The header and then each row, as text. A list or an object becomes JSON, which the readers take."""
    names = list(dict.fromkeys(name for record in records() for name in record.fields))
    yield "The header", [_as_cell(name, "The header") for name in names]
    for place, fields in records():
        yield place, [_as_cell(fields.get(name), place) for name in names]


def _as_cell(value: Any, place: str) -> str:
    if is_null(value):
        return ""
    encoded = _as_json(value, place)
    return msgspec.json.decode(encoded, type=str) if encoded.startswith('"') else encoded


def _as_json(value: Any, place: str) -> str:
    try:
        return _ENCODER.encode(value).decode()
    except UnicodeError:
        raise UserError(f"{place}: a column holds half of a character, which cannot be written. Remove it.") from None
    except TypeError:
        raise UserError(f"{place}: a column holds an image, a sound or the like, which cannot be written.") from None


def _as_written(value: Any) -> msgspec.Raw:
    """A JSON number such as 2.50 keeps its spelling."""
    if not isinstance(value, float):
        raise TypeError
    return msgspec.Raw(str(value))


_ENCODER = msgspec.json.Encoder(enc_hook=_as_written, decimal_format="number")


@contextmanager
def _open_for_text(path: Path) -> Iterator[io.TextIOWrapper]:
    with path.open("wb") as raw, io.TextIOWrapper(_compressed(raw, path), encoding="utf-8", newline="") as file:
        yield file


def _compressed(raw: Any, path: Path) -> Any:
    compression = compression_of(path)
    if compression is None:
        return raw
    if compression == "xz":
        return lzma.LZMAFile(raw, "w")
    import pyarrow as pa

    return pa.CompressedOutputStream(raw, compression)
