"""Excel workbooks. Each visible sheet is a table, whose cells become the text that a CSV file would hold."""

import datetime
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import ReadNotes, Record
from atoll.data.readers.decoder import Decoder, DecodeRequest, memory_allowed
from atoll.data.readers.table import HEADER_SEARCH_LINES, check_unique, find_header_row, trimmed
from atoll.data.splits import Purpose, unwanted_sheets

_MAX_EXPANSION = 128
"""Memory for each byte of the file. All the text of a workbook is loaded at once."""
_MAX_ROWS = 1_048_576
"""Excel's own limit for a sheet."""


def read_excel(
    path: Path, decoder: Decoder, is_header: Callable[[Sequence[str]], bool], notes: ReadNotes, purpose: Purpose = "all"
) -> Iterator[Record]:
    memory_bytes = memory_allowed(path.stat().st_size, _MAX_EXPANSION)
    rows = decoder.records(DecodeRequest(str(path), "openpyxl", partial(_decode, path, purpose), memory_bytes))
    skipped: list[Record] = []
    has_table = False
    for _, sheet in groupby(rows, key=lambda row: row.fields["sheet"]):
        top = list(islice(sheet, HEADER_SEARCH_LINES))
        if not top[0].fields["cells"]:
            notes.count("Sheets skipped since they are named for another split")
            continue
        index = find_header_row([trimmed(row.fields["cells"]) for row in top], is_header)
        is_known = is_header(trimmed(top[index].fields["cells"]))
        records = _records(top[index], chain(top[index + 1 :], sheet), notes)  # noqa: B031
        if is_known:
            has_table = True
            notes.count("Lines skipped above a table's header", index)
            yield from records
        else:
            notes.count("Sheets skipped since they have no known columns")
            skipped = skipped or list(islice(records, 1))
    if not has_table:
        yield from skipped  # For the error that lists its columns.


def _records(header: Record, rows: Iterator[Record], notes: ReadNotes) -> Iterator[Record]:
    names = trimmed(header.fields["cells"])
    check_unique(header.place, names)
    for place, fields in rows:
        cells = fields["cells"]
        if trimmed(cells) == names:
            notes.count("Repeated headers skipped")
        else:
            # Cells under no name are remarks beside the table.
            yield Record(place, dict(zip(names, chain(cells, [""] * len(names)), strict=False)))


def _decode(path: Path, purpose: Purpose) -> Iterator[Record]:
    """Runs in the decoder's process. It gives the `sheet` and the `cells` of each row that is not empty.

    A sheet of another split gives one row with no cells.
    """
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions that it drops.
    load = partial(openpyxl.load_workbook, read_only=True, keep_links=False)
    try:
        with path.open("rb") as file, closing(load(file, data_only=True)) as values, closing(load(file)) as formulas:
            visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            unwanted = unwanted_sheets(purpose, visible)
            for sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True):
                if sheet.title in unwanted:
                    yield Record(str(path), {"sheet": sheet.title, "cells": []})
                elif sheet.sheet_state == "visible":
                    yield from _sheet_rows(f"{path}, sheet {sheet.title!r}", sheet, formula_sheet)
    except (MemoryError, UserError):
        raise
    except Exception as error:  # openpyxl lets the errors of zipfile, zlib and the XML parser through.
        raise UserError(
            f"{path} cannot be read as an Excel workbook: {str(error)[:200]}. Save it again as .xlsx, with no password."
        ) from None


def _sheet_rows(place: str, sheet: Any, formula_sheet: Any) -> Iterator[Record]:
    # Some programs record a wrong size, and openpyxl would stop there.
    sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    for number, (row, formula_row) in enumerate(zip(sheet.rows, formula_sheet.rows, strict=True), start=1):
        if number > _MAX_ROWS:
            raise UserError(f"{place} has more than {_MAX_ROWS:,} rows. Save it as CSV.")
        for cell, formula in zip(row, formula_row, strict=True):
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UserError(
                    f"{place}, row {number}: {formula.coordinate} is a formula that was never calculated. "
                    "Open and save the file in a spreadsheet program, or store the cell as text."
                )
        cells = [_cell_text(cell.value) for cell in row]
        if trimmed(cells):
            yield Record(f"{place}, row {number}", {"sheet": sheet.title, "cells": cells})


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        # Excel writes a carriage return as _x000D_.
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # The digits that Excel shows.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
