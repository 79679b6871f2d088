"""JSON Lines and JSON arrays. One reader takes both, so the file's suffix does not matter."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from atoll.core.errors import UserError
from atoll.core.records import MAX_NESTING, MAX_RECORD_CHARS, MAX_RECORD_VALUES, Record, too_large, too_many_values
from atoll.core.values import has_too_many_values, parse_json_float
from atoll.data.readers.files import BLOCK_CHARS, not_utf8, open_text

# Joining files with `cat` leaves each one's BOM between records.
_BLANK = re.compile(r"[\s\ufeff]*")
_LONGEST_LITERAL = 16
_DATA_FRAME_START = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')


def read_json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        cursor = _JsonCursor(path, file)
        while first := cursor.peek():
            if first == "[":
                yield from _array_records(cursor)
            else:
                yield cursor.record()


def read_json_rows(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Record]:
    """Like `read_json`, but a file whose only object holds a pandas DataFrame gives that frame's rows."""
    records = read_json(path)
    first = next(records, None)
    if first is None:
        return
    rows = _data_frame_rows(first.fields, is_header)
    second = None if rows is None else next(records, None)
    if rows is not None and second is None:
        yield from (Record(f"{first.place}, row {number}", row) for number, row in enumerate(rows, start=1))
        return
    yield first
    if second is not None:
        yield second
    yield from records


def _data_frame_rows(
    frame: dict[str, Any], is_header: Callable[[Sequence[str]], bool]
) -> Iterator[dict[str, Any]] | None:
    """The rows that `DataFrame.to_json` wrote, in any `orient`, or None if `frame` is an ordinary record.

    `pandas.read_json` would turn cells into numbers and dates.
    """
    if _is_list_of(list, frame.get("data")) and _is_list_of(str, frame.get("columns")):
        if all(len(row) == len(frame["columns"]) for row in frame["data"]):
            return (dict(zip(frame["columns"], row, strict=True)) for row in frame["data"])
        return None
    if frame.keys() == {"schema", "data"} and _is_list_of(dict, frame["data"]):
        return iter(frame["data"])
    inner = list(frame.values())
    if not _is_list_of(dict, inner) or not inner[0] or any(item.keys() != inner[0].keys() for item in inner):
        return None
    if _has_numeric_keys(frame) or (is_header(list(inner[0])) and not is_header(list(frame))):
        return iter(inner)
    if _has_numeric_keys(inner[0]) or (is_header(list(frame)) and not inner[0].keys() & {"role", "from"}):
        return ({name: column[index] for name, column in frame.items()} for index in inner[0])
    return None


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _has_numeric_keys(fields: dict[str, Any]) -> bool:
    return all(key.isdigit() for key in fields)


def _array_records(cursor: "_JsonCursor") -> Iterator[Record]:
    opened = cursor.line
    cursor.skip()
    while cursor.peek() != "]":
        if not cursor.peek():
            raise UserError(f"{cursor.place}: the file ends inside the list that opens on line {opened}.")
        yield cursor.record()
        after = cursor.peek()
        if after == ",":
            cursor.skip()
        elif after not in ("]", ""):
            raise UserError(f"{cursor.place}: this is not valid JSON: a comma is missing between two records.")
    cursor.skip()


def _object_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"the key {key!r} appears twice in one object")
    return fields


class _JsonCursor:
    """Moves through a file value by value, holding little more than the current one."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.line = 1
        self._path = path
        self._file = file
        self._text = ""
        self._position = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_object_without_duplicates, parse_float=parse_json_float)

    @property
    def place(self) -> str:
        return f"{self._path}, line {self.line}"

    def peek(self) -> str:
        """Move to the next character that is not blank and return it, or "" at the end of the file."""
        while True:
            blank = _BLANK.match(self._text, self._position)
            assert blank
            self._move_to(blank.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self) -> None:
        self._move_to(self._position + 1)

    def record(self) -> Record:
        if "\0" in self._text[self._position : self._position + 2]:
            raise not_utf8(self.place)
        if self.peek() != "{":
            found = self._text[self._position : self._position + 40].partition("\n")[0]
            raise UserError(f'{self.place}: expected a JSON object such as {{"text": "..."}}, but found {found!r}.')
        fields, end = self._decode()
        if end - self._position > MAX_RECORD_CHARS:
            raise self._with_pandas_hint(too_large(self.place))
        if end - self._position > MAX_RECORD_VALUES and has_too_many_values(self._text[self._position : end]):
            raise self._with_pandas_hint(too_many_values(self.place))
        record = Record(self.place, fields)
        self._move_to(end)
        return record

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # Only an error at the end of what has been read can be mended by reading on.
                at_end = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_LITERAL
                if at_end and len(self._text) - self._position > MAX_RECORD_CHARS:
                    raise self._with_pandas_hint(too_large(self.place)) from None
                if at_end and has_too_many_values(self._text[self._position : error.pos]):
                    raise self._with_pandas_hint(too_many_values(self.place)) from None
                if not (at_end and self._read_more()):
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise UserError(f"{self.place}: a record is nested more than {MAX_NESTING} levels deep.") from None
            except ValueError as error:
                raise UserError(f"{self.place}: {error}.") from None

    def _with_pandas_hint(self, error: UserError) -> UserError:
        if _DATA_FRAME_START.match(self._text, self._position):
            return UserError(f'{error} In pandas, write the file with to_json(orient="records", lines=True).')
        return error

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        line = self.line + self._text.count("\n", self._position, error.pos)
        where = "" if line == self.line else f" on line {line}"
        near = self._text[max(self._position, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return UserError(f"{self.place}: this record is not valid JSON. {cause}{where}, near {near!r}.")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the attempts at one long record few. The cap bounds what is parsed before the next check.
        more = self._file.read(min(max(BLOCK_CHARS, len(self._text) - self._position), MAX_RECORD_VALUES))
        if more:
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)
