"""CSV and TSV. Every cell stays the string that it is."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from atoll.core.errors import UserError
from atoll.core.records import MAX_RECORD_CHARS, MAX_RECORD_VALUES, ReadNotes, Record, too_large
from atoll.data.readers.files import not_utf8, open_text

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 30
_HEADER_SEARCH_CHARS = 1_000_000


class _Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]
    padded: bool
    """The header has a space after each separator, so the cells are taken to have one too."""


def read_table(
    path: Path, separator: str, is_header: Callable[[Sequence[str]], bool], notes: ReadNotes
) -> Iterator[Record]:
    """`separator` is the one that the file's name suggests. The header may show another."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_text(path) as file:
        lines = table_lines(path, file)
        top, first_below = top_lines(lines)
        if top and "\0" in top[0]:
            raise not_utf8(f"{path}, line 1")
        header = _find_header(top, separator, is_header)
        if header is None and first_below:
            raise UserError(
                f"{path} has no header within its first {_HEADER_SEARCH_CHARS:,} characters. "
                "Put the names of the columns in the first line."
            )
        if header is None:
            return
        titles = [line for line in top[: header.lines_above] if line.strip(f"{SEPARATORS} \n")]
        notes.count("Lines skipped above a table's header", len(titles))
        names = header.names
        check_unique(f"{path}, line {header.lines_above + 1}", names)

        for place, cells in _rows(path, chain(top[header.lines_above + 1 :], first_below, lines), header):
            stripped = trimmed(cells)
            if not stripped:
                continue
            if stripped == header.names:
                notes.count("Repeated headers skipped")
            elif len(cells) < len(names) or len(stripped) > len(names):
                raise UserError(
                    f"{place}: this row has {len(cells)} cells, but the header has {len(names)}. "
                    f"Put double quotes around any cell that holds {header.separator!r} or a line break."
                )
            else:
                yield Record(place, dict(zip(names, cells, strict=False)))


def table_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{path}, line {number}")
        yield line


def top_lines(lines: Iterator[str]) -> tuple[list[str], list[str]]:
    """The lines that may hold the header, and the next one if it was taken from `lines` but is too long for that."""
    top: list[str] = []
    chars = 0
    for line in islice(lines, HEADER_SEARCH_LINES):
        chars += len(line)
        if chars > _HEADER_SEARCH_CHARS:
            return top, [line]
        top.append(line)
    return top, []


def _rows(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[str, list[str]]]:
    row_chars = 0
    row_separators = 0

    def bounded_lines() -> Iterator[str]:
        """The csv module limits each cell, but collects any number of cells and lines into one row."""
        nonlocal row_chars, row_separators
        for line in lines:
            row_chars += len(line)
            row_separators += line.count(header.separator)
            if row_chars > MAX_RECORD_CHARS:
                raise UserError(f"{too_large(place)} If it is not that long, a quote is unclosed.")
            if row_separators > MAX_RECORD_VALUES:
                raise UserError(
                    f"{place}: a record has more than {MAX_RECORD_VALUES:,} separators. "
                    "Split it into smaller ones. If it is not that long, a quote is unclosed."
                )
            yield line

    reader = csv.reader(bounded_lines(), delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    while True:
        place = f"{path}, line {header.lines_above + reader.line_num + 2}"
        row_chars = 0
        row_separators = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise UserError(
                f"{place}: a quote in this row is unclosed, or has text after it. "
                'Put double quotes around the whole cell, and write each quote inside it as "".'
            ) from None
        yield place, cells


def _find_header(top: list[str], usual_separator: str, is_header: Callable[[Sequence[str]], bool]) -> _Header | None:
    """The first line whose cells name known columns. Failing that, the likeliest one, for the error to show."""
    likeliest: list[_Header] = []
    for number, line in enumerate(top):
        candidates = [
            _parse_header(number, line, separator) for separator in dict.fromkeys(usual_separator + SEPARATORS)
        ]
        if not all(candidate.names for candidate in candidates):
            continue
        candidates.sort(key=lambda candidate: -len(candidate.names))
        widest_above = max((len(earlier.names) for earlier in likeliest), default=0)
        for candidate in candidates:
            if _is_header_row(candidate.names, widest_above, is_header):
                return candidate
        likeliest.append(candidates[0])
    if not likeliest:
        return None
    return next((header for header in likeliest if len(header.names) > 1), likeliest[0])


def find_header_row(top: list[list[str]], is_header: Callable[[Sequence[str]], bool]) -> int:
    """Like `_find_header`, for rows that are already divided into cells."""
    for index, names in enumerate(top):
        if _is_header_row(names, max(map(len, top[:index]), default=0), is_header):
            return index
    return next((index for index, names in enumerate(top) if len(names) > 1), 0)


def _is_header_row(names: list[str], widest_above: int, is_header: Callable[[Sequence[str]], bool]) -> bool:
    # Below a line that is as wide, one word such as "text" is likelier to be a cell than a column's name.
    in_table = widest_above >= max(2, len(names))
    return is_header(names) and not (in_table and any(is_header([name]) for name in names))


def _parse_header(number: int, line: str, separator: str) -> _Header:
    padded = 0 < line.count(f"{separator} ") == line.count(separator)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return _Header(number, separator, trimmed(cells), padded)


def trimmed(cells: list[str]) -> list[str]:
    """The cells without surrounding blanks, and without the empty cells that spreadsheets add on the right."""
    stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def check_unique(place: str, names: list[str]) -> None:
    seen: set[str] = set()
    for name in filter(None, names):
        if name in seen:
            raise UserError(f"{place}: two columns are named {name[:40]!r}. Rename one.")
        seen.add(name)
